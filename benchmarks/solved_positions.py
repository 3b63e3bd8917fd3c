"""Generates solved Connect Four positions for tuning, in the format that `jmcts eval` reads.

The positions come from random play, and the perfect solver bitbully scores every move. The six
sets are named as in Pascal Pons's benchmark: L1, L2 and L3 have under 14, 14 to 28 and over 28
moves played, and R1, R2 and R3 have that many moves remaining under perfect play.
"""

import argparse
import csv
import math
import random
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bitbully import BitBully, Board

from jmcts import envs
from jmcts.cli.positions import read_positions

_COLUMN_COUNT = 7
_CELL_COUNT = 42
_MOVE_COUNT_RANGES = (range(1, 14), range(14, 29), range(29, _CELL_COUNT))
# Ends a set whose distinct positions are exhausted.
_MAX_CONSECUTIVE_REJECTIONS = 100_000


class SolvedPosition(NamedTuple):
    """A position with the exact score of each move.

    Attributes:
        set_name: Its set, such as `L1_R2`.
        actions: The columns played, from 0.
        scores: The current player's score for each column that is not full. A positive score
            wins, and a larger one wins sooner.
    """

    set_name: str
    actions: list[int]
    scores: dict[int, int]


def generate_positions(
    position_count: int,
    *,
    seed: int = 0,
    excluded_games: Iterable[Sequence[int]] = (),
    timeout_seconds: float = math.inf,
    played_ranges: Sequence[range] = _MOVE_COUNT_RANGES,
) -> list[SolvedPosition]:
    """Samples and solves distinct positions. A mirror image counts as the same position.

    Args:
        position_count: The number of positions in each set.
        seed: Determines the random play.
        excluded_games: The action sequences of positions to leave out.
        timeout_seconds: The time for each set. The sets with the same range of moves played share
            their candidates and their time, and are smaller than `position_count` if it runs out.
        played_ranges: The ranges of moves played to generate, each within one of L1, L2 and L3.

    Returns:
        The positions, sorted by set.
    """
    solver = BitBully()
    seen_ids = {_compute_position_id(Board(list(actions))) for actions in excluded_games}
    positions = []
    for played_range in played_ranges:
        rng = random.Random(f"{seed}/{played_range.start}")
        missing_counts = {
            _get_set_name(played_range.start, remaining_range.start): position_count
            for remaining_range in _MOVE_COUNT_RANGES
            if played_range.start + remaining_range.start <= _CELL_COUNT
        }
        deadline = time.monotonic() + timeout_seconds * len(missing_counts)
        rejection_count = 0
        while (
            any(missing_counts.values())
            and time.monotonic() < deadline
            and rejection_count < _MAX_CONSECUTIVE_REJECTIONS
        ):
            rejection_count += 1
            actions = _sample_game(rng, rng.choice(played_range))
            if actions is None:
                continue
            board = Board(actions)
            position_id = _compute_position_id(board)
            if position_id in seen_ids:
                continue
            seen_ids.add(position_id)
            remaining_count = solver.score_to_moves_left(solver.mtdf(board), board)
            set_name = _get_set_name(len(actions), remaining_count)
            if missing_counts[set_name]:
                missing_counts[set_name] -= 1
                rejection_count = 0
                positions.append(SolvedPosition(set_name, actions, solver.score_all_moves(board)))
    return sorted(positions, key=lambda position: position.set_name)


def write_positions(path: Path, positions: Iterable[SolvedPosition]) -> None:
    """Writes `positions` as CSV. Columns are numbered from 1, and a full one has no score."""
    columns = range(_COLUMN_COUNT)
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["set", "moves", "score", *(f"c{column + 1}" for column in columns)])
        for set_name, actions, scores in positions:
            moves = "".join(str(action + 1) for action in actions)
            writer.writerow([set_name, moves, max(scores.values()), *map(scores.get, columns)])


def _sample_game(rng: random.Random, move_count: int) -> list[int] | None:
    """Plays random moves that do not lose at once, so that neither player can win at once.

    Returns None if the current player has no such move, at the end or earlier.
    """
    board = Board()
    actions: list[int] = []
    while candidate_actions := board.legal_moves(non_losing=True):
        if len(actions) == move_count:
            return actions
        actions.append(rng.choice(candidate_actions))
        board.play(actions[-1])
    return None


def _compute_position_id(board: Board) -> int:
    return min(board.uid(), board.mirror().uid())


def _get_set_name(played_count: int, remaining_count: int) -> str:
    played_level, remaining_level = (
        sum(move_count >= move_range.start for move_range in _MOVE_COUNT_RANGES)
        for move_count in (played_count, remaining_count)
    )
    return f"L{played_level}_R{remaining_level}"


def main(command_line: Sequence[str] | None = None) -> None:
    """Writes the positions that the command line describes, and prints the size of each set."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.solved_positions", description=__doc__
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new CSV file")
    parser.add_argument(
        "--count", type=int, default=1000, help="positions in each set (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument(
        "--exclude",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="leave out this table's positions and their mirror images; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="the mean time for a set, after which it is written with fewer positions",
    )
    arguments = parser.parse_args(command_line)
    if arguments.count < 1:
        parser.error(f"--count must be at least 1, got {arguments.count}")
    if not arguments.timeout > 0:
        parser.error(f"--timeout must be positive, got {arguments.timeout}")
    if arguments.out.exists():
        parser.error(f"--out {arguments.out} already exists")
    if not arguments.out.parent.is_dir():
        parser.error(f"--out {arguments.out} is not in an existing directory")
    try:
        excluded_games = [
            position.actions
            for path in arguments.exclude
            for position in read_positions(envs.ConnectFour(), path)
        ]
    except (OSError, ValueError) as error:
        sys.exit(f"error: --exclude: {error}")

    positions = generate_positions(
        arguments.count,
        seed=arguments.seed,
        excluded_games=excluded_games,
        timeout_seconds=arguments.timeout,
    )
    write_positions(arguments.out, positions)
    set_names = [position.set_name for position in positions]
    for set_name in dict.fromkeys(set_names):
        print(f"{set_name}: {set_names.count(set_name):,} positions")


if __name__ == "__main__":
    main()
