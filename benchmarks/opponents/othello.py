"""Othello's actions as pgx numbers them, and the interface of an opponent."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

BOARD_SIZE = 8
PASS_ACTION = BOARD_SIZE**2
_COLUMN_LETTERS = "abcdefgh"


class OpponentError(Exception):
    """An opponent is not installed, or disagrees with pgx about a game."""


class TimedAction(NamedTuple):
    """An opponent's move, with the duration of its search alone."""

    action: int
    seconds: float


class Opponent(Protocol):
    """Another program with its own implementation of the rules.

    `history` is the actions from the initial position, with every pass. Black plays the even ones.
    An instance serves any number of games, but only one thread at a time.
    """

    name: str

    def get_legal_squares(self, history: Sequence[int]) -> set[int]:
        """Returns the current player's legal actions other than the pass."""

    def select_action(self, history: Sequence[int], seed: int) -> TimedAction:
        """Searches a position that has a legal square."""

    def get_outcome(self, history: Sequence[int]) -> int | None:
        """Returns 1, 0 or -1 if Black won, drew or lost, and None if the game has not ended."""

    def close(self) -> None:
        """Releases the opponent's resources."""


def format_action(action: int) -> str:
    """Returns the standard notation of `action`: `a1` for 0, `h1` for 7, `h8` for 63, or `pass`."""
    if action == PASS_ACTION:
        return "pass"
    row_index, column_index = divmod(action, BOARD_SIZE)
    return f"{_COLUMN_LETTERS[column_index]}{row_index + 1}"


def parse_action(text: str) -> int:
    """Inverts `format_action`, in either letter case.

    Raises:
        OpponentError: If `text` is neither a square nor `pass`.
    """
    name = text.lower()
    if name == "pass":
        return PASS_ACTION
    if not re.fullmatch("[a-h][1-8]", name):
        raise OpponentError(f"expected a square from a1 to h8, or pass, got {text!r}")
    return BOARD_SIZE * (int(name[1]) - 1) + _COLUMN_LETTERS.index(name[0])
