"""Plays a run trained on pgx:othello against other programs, and prints a Markdown table.

Each random opening is played with both colours. Intervals have 95% confidence.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array

from benchmarks.markdown import print_row, print_table_header
from benchmarks.opponents import grhino
from benchmarks.opponents.gtp import GtpError
from benchmarks.opponents.match import MatchResult, SelectActions, play_match
from benchmarks.opponents.open_spiel import OpenSpielOpponent
from benchmarks.opponents.othello import PASS_ACTION, Opponent, OpponentError
from jmcts import Env, Status, envs, training
from jmcts.cli.output import NON_FINITE_MESSAGE, make_progress_bar
from jmcts.cli.search_options import SearchOptions
from jmcts.core.env import State
from jmcts.planning.ensemble import Search

_OPPONENT_NAMES = ("openspiel", "grhino")
_EMPTY_SQUARE_COUNT = PASS_ACTION - 4


def parse_arguments(command_line: Sequence[str] | None) -> argparse.Namespace:
    """Parses and validates the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.opponents", description=__doc__)
    parser.add_argument(
        "--run", type=Path, required=True, help="a run directory, or DIRECTORY@ITERATION"
    )
    parser.add_argument(
        "--opponents",
        nargs="+",
        choices=_OPPONENT_NAMES,
        default=_OPPONENT_NAMES,
        help="(default: both)",
    )
    parser.add_argument(
        "--grhino-levels",
        type=int,
        nargs="+",
        choices=grhino.LEVELS,
        default=[3],
        help="one match for each; level 5 takes many seconds a move (default: 3, as in GRhino)",
    )
    count_options = {  # The default, the minimum and the description of each.
        "--games": (20, 2, "the even number of games in each match"),
        "--simulations": (1000, 1, "the run's simulations for each move, with PUCT"),
        "--openspiel-simulations": (10_000, 2, "OpenSpiel's simulations for each move"),
        "--opening-moves": (4, 0, "the number of random moves in each opening"),
        "--workers": (os.cpu_count() or 1, 1, "the opponent's searches that run at once"),
        "--seed": (0, 0, "the seed of the openings and the searches"),
    }
    for option, (default, _, description) in count_options.items():
        parser.add_argument(
            option, type=int, default=default, metavar="N", help=f"{description} ({default:,})"
        )
    arguments = parser.parse_args(command_line)
    for option, (_, minimum, _) in count_options.items():
        value = getattr(arguments, option.removeprefix("--").replace("-", "_"))
        if value < minimum:
            parser.error(f"{option} must be at least {minimum}, got {value}")
    if arguments.games % 2:
        parser.error(f"--games must be even, for both colours, got {arguments.games}")
    if arguments.opening_moves >= _EMPTY_SQUARE_COUNT:
        parser.error(
            f"--opening-moves must be below {_EMPTY_SQUARE_COUNT}, got {arguments.opening_moves}"
        )
    return arguments


def create_agent(search: Search) -> SelectActions:
    """Wraps `search` for `play_match`. The agent raises ValueError on NaN or infinity."""

    def select_actions(key: Array, states: State) -> np.ndarray:
        actions, statuses = jax.device_get(_search_batch(search, key, states))
        if (statuses & Status.NOT_FINITE).any():
            raise ValueError(NON_FINITE_MESSAGE)
        return actions

    return select_actions


@jax.jit
def _search_batch(search: Search, key: Array, states: State) -> tuple[Array, Array]:
    result = search.search_batch(key, states)
    return result.action, result.status


def _start_opponents(
    arguments: argparse.Namespace, stack: contextlib.ExitStack
) -> list[list[Opponent]]:
    """Returns each match's instances, so that a missing program is reported before any game."""
    specifications: list[tuple[type, int]] = []
    for name in dict.fromkeys(arguments.opponents):
        if name == "openspiel":
            specifications.append((OpenSpielOpponent, arguments.openspiel_simulations))
        else:
            specifications += [(grhino.GRhinoOpponent, level) for level in arguments.grhino_levels]
    # At each move, the opponent searches one game of every opening.
    instance_count = min(arguments.workers, arguments.games // 2)
    return [
        [
            stack.enter_context(contextlib.closing(opponent_class(setting)))
            for _ in range(instance_count)
        ]
        for opponent_class, setting in specifications
    ]


def _play_with_progress_bar(
    env: Env,
    select_actions: SelectActions,
    opponents: list[Opponent],
    arguments: argparse.Namespace,
) -> MatchResult:
    with make_progress_bar() as progress_bar:
        task = progress_bar.add_task(opponents[0].name, total=_EMPTY_SQUARE_COUNT)
        return play_match(
            env,
            select_actions,
            opponents,
            num_openings=arguments.games // 2,
            num_opening_moves=arguments.opening_moves,
            seed=arguments.seed,
            on_move=lambda disc_count: progress_bar.update(task, completed=disc_count),
        )


def _print_result(opponent_name: str, result: MatchResult) -> None:
    match = result.match
    score_low, score_high = match.score_interval
    elo_low, elo_high = match.elo_interval
    print_row(
        opponent_name,
        f"{match.wins}, {match.draws}, {match.losses}",
        f"{match.score:.1%} [{score_low:.1%}, {score_high:.1%}]",
        f"{match.elo:+.0f} [{elo_low:+.0f}, {elo_high:+.0f}]",
        f"{result.agent_seconds:.3g}",
        f"{result.opponent_seconds:.3g}",
    )


def report_matches(arguments: argparse.Namespace) -> None:
    """Plays the matches that `arguments` describe, and prints each result when it is known."""
    with contextlib.ExitStack() as stack:
        opponent_groups = _start_opponents(arguments, stack)
        env = envs.from_pgx("othello")
        options = SearchOptions(run=arguments.run, simulations=arguments.simulations)
        select_actions = create_agent(options.build_search(env))
        print_table_header(
            f"Othello: {arguments.run}, PUCT with {arguments.simulations:,} simulations, "
            f"after {arguments.opening_moves} random moves",
            "Opponent",
            "Won, drawn, lost",
            "Score",
            "Elo",
            f"Seconds a move, in a batch of {arguments.games // 2}",
            "Opponent's seconds a move",
        )
        for opponents in opponent_groups:
            result = _play_with_progress_bar(env, select_actions, opponents, arguments)
            _print_result(opponents[0].name, result)


def main(command_line: Sequence[str] | None = None) -> None:
    """Runs the command. The exit status is 1 if a run or an opponent is missing or invalid."""
    try:
        report_matches(parse_arguments(command_line))
    except (OpponentError, GtpError, training.RunError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
