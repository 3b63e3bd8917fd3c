"""`jmcts play`."""

import io
import re
from unittest import mock

import numpy as np
import pytest

from jmcts import Step
from jmcts.cli import play
from tests.games import KEY, make_corridor

pytestmark = pytest.mark.compile_bound


def test_user_loses_a_whole_game(run_command, monkeypatch):
    # After 1, the only reply that does not lose is 5. The user then fills cells in order.
    monkeypatch.setattr("sys.stdin", io.StringIO("x\nhint\n1\n1\n" + "\n".join("23456789")))
    exit_status, stdout, _ = run_command("play", "tic-tac-toe")
    assert exit_status == 0
    for text in ("the move is 'x'", "The search would play", "not a legal move", "You lose."):
        assert text in stdout


@pytest.mark.parametrize("user_input", ["quit\n", ""])
def test_second_player_quits_after_the_first_move(run_command, monkeypatch, user_input):
    monkeypatch.setattr("sys.stdin", io.StringIO(user_input))
    exit_status, stdout, _ = run_command("play", "tic-tac-toe", "--seat", 2)
    assert exit_status == 0
    assert stdout.startswith("Player 1 plays")
    assert stdout.endswith("): ")


@pytest.mark.parametrize("seat", [1, 2, 3])
def test_seats_count_from_the_first_player_to_move(monkeypatch, capsys, seat):
    def reward_player_0(self, key, state, action):
        return Step({"position": state["position"] + 1}, np.array([1.0, 0, 0]), 1)

    env = make_corridor(
        num_players=3,
        action_names=("Hint", "Pass"),
        player=lambda self, state: (int(state["position"]) + 2) % 3,
        step=reward_player_0,
    )
    search = mock.Mock()
    search.search.return_value.action = 1
    monkeypatch.setattr(play, "advance", mock.Mock())
    monkeypatch.setattr("sys.stdin", io.StringIO("hint\n"))  # This is a move, not the command.
    assert play._play_game(KEY, env, search, None, seat).tolist() == [0, 3, 0]
    printed_seats = re.findall(r"Player (\d) plays Pass", capsys.readouterr().out)
    assert list(map(int, printed_seats)) == [other for other in (1, 2, 3) if other != seat]
