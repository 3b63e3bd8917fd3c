"""The Othello engine GRhino, an alpha-beta search with pattern evaluation, as an `Opponent`."""

import os
import re
import shutil
import time
from collections.abc import Sequence

from benchmarks.opponents.gtp import GtpClient, GtpRejectionError
from benchmarks.opponents.othello import (
    BOARD_SIZE,
    PASS_ACTION,
    OpponentError,
    TimedAction,
    format_action,
    parse_action,
)

LEVELS = range(1, 6)
_EXECUTABLE_NAME = "gtp-rhino"
_DEBIAN_DIRECTORY = "/usr/games"  # It is often not in PATH.
_COLORS = ("black", "white")


def find_executable() -> str | None:
    """Returns the path of GRhino's GTP program, or None if it is not installed."""
    search_path = os.pathsep.join([*os.get_exec_path(), _DEBIAN_DIRECTORY])
    return shutil.which(_EXECUTABLE_NAME, path=search_path)


class GRhinoOpponent:
    """One GRhino process.

    Args:
        level: One of `LEVELS`, which sets the search depths.

    Raises:
        OpponentError: If GRhino is not installed.
    """

    def __init__(self, level: int) -> None:
        executable = find_executable()
        if executable is None:
            raise OpponentError(
                f"GRhino is not installed: {_EXECUTABLE_NAME} is in neither PATH nor "
                f"{_DEBIAN_DIRECTORY}; on Debian, run `apt-get install grhino`"
            )
        self.name = f"GRhino, level {level}"
        # With `--book=0` the opening book has no random variation, so a match is reproducible.
        self._client = GtpClient([executable, f"--level={level}", "--book=0"])
        self._client.send_command(f"boardsize {BOARD_SIZE}")

    def get_legal_squares(self, history: Sequence[int]) -> set[int]:
        """See `Opponent`. GRhino has no command that lists moves, so each square is tried."""
        self._replay_game(history)
        squares = set()
        for square in range(PASS_ACTION):
            try:
                self._play_square(len(history), square)
            except GtpRejectionError:
                continue
            squares.add(square)
            self._client.send_command("undo")
        return squares

    def select_action(self, history: Sequence[int], seed: int) -> TimedAction:
        """See `Opponent`. The search is deterministic, and ignores `seed`."""
        self._replay_game(history)
        start_time = time.perf_counter()
        response = self._client.send_command(f"genmove {_COLORS[len(history) % 2]}")
        return TimedAction(parse_action(response), time.perf_counter() - start_time)

    def get_outcome(self, history: Sequence[int]) -> int | None:
        """See `Opponent`."""
        self._replay_game(history)
        try:
            score = self._client.send_command("final_score")
        except GtpRejectionError:
            return None
        if not re.fullmatch(r"[BW]\+\d+|0", score):
            raise OpponentError(f"expected a final score such as B+4, W+4 or 0, got {score!r}")
        return {"B": 1, "0": 0, "W": -1}[score[0]]

    def close(self) -> None:
        """See `Opponent`."""
        self._client.close()

    def _replay_game(self, history: Sequence[int]) -> None:
        self._client.send_command("clear_board")
        for move_index, action in enumerate(history):
            if action != PASS_ACTION:  # GRhino passes by itself, and rejects `play COLOR pass`.
                self._play_square(move_index, action)

    def _play_square(self, move_index: int, square: int) -> None:
        self._client.send_command(f"play {_COLORS[move_index % 2]} {format_action(square)}")
