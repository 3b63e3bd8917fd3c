"""Parsing moves."""

import types

import numpy as np
import pytest

from jmcts.cli.moves import parse_move, parse_moves


def make_env(action_names):
    """Returns the attributes that the parser reads, for a list of names or a number of actions."""
    if isinstance(action_names, int):
        return types.SimpleNamespace(num_actions=action_names)
    return types.SimpleNamespace(num_actions=len(action_names), action_names=action_names)


@pytest.mark.parametrize(
    ("action_names", "text", "expected"),
    [
        (["Buy", "SELL"], "Buy,sell; BUY 2", [0, 1, 0, 1]),
        (["b3", "B3"], "B3 b3", [1, 0]),
        (["Go", "Left", "Go Left"], "go  left,Go,Left", [2, 0, 1]),
        (["(0, 1)", "(1, 0)"], "(1, 0), (0, 1)", [1, 0]),
        (["Straße", "Café"], "STRASSE cafe\N{COMBINING ACUTE ACCENT}", [0, 1]),
        ([10, 20, 50], "50,10", [2, 0]),
        (np.array(["0", "1", "2"]), "021", [0, 2, 1]),
        (9, "19 2", [0, 8, 1]),
        (20, "19 2", [18, 1]),
    ],
)
def test_parses_names_and_numbers(action_names, text, expected):
    assert parse_moves(make_env(action_names), text) == expected


@pytest.mark.parametrize(
    ("action_names", "text", "message"),
    [
        (["Bb3", "bb3"], "BB3", "move 1 is 'BB3', which is ambiguous; write Bb3 or bb3"),
        (["1", "5"], "1 x", "move 2 is 'x', expected one of 1, 5$"),
        (20, "3 567", "move 2 is '567', .* separate the moves by commas or spaces"),
    ],
)
def test_error_names_the_move_and_the_cause(action_names, text, message):
    with pytest.raises(ValueError, match=message):
        parse_moves(make_env(action_names), text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("8", "^the move is '8', expected one of 1 to 7$"), ("12", "one move"), ("", "one move")],
)
def test_single_move_error_has_no_move_number(text, message):
    with pytest.raises(ValueError, match=message):
        parse_move(make_env(7), text)
