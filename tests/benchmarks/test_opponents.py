"""Othello matches against other programs, with OpenSpiel as the reference for the rules."""

import contextlib

import pytest

from benchmarks.opponents import __main__ as command
from benchmarks.opponents import grhino
from benchmarks.opponents.match import play_match
from benchmarks.opponents.open_spiel import OpenSpielOpponent
from benchmarks.opponents.othello import (
    PASS_ACTION,
    OpponentError,
    TimedAction,
    format_action,
    parse_action,
)
from jmcts import envs, training

pytest.importorskip("pgx")
pyspiel = pytest.importorskip("pyspiel")

pytestmark = pytest.mark.compile_bound
requires_grhino = pytest.mark.skipif(not grhino.find_executable(), reason="requires GRhino")


class LastSquareOpponent(OpenSpielOpponent):
    """Plays its highest legal action in 2 s, and records the finished games."""

    def __init__(self):
        super().__init__(num_simulations=2)
        self.histories = []

    def select_action(self, history, seed):
        return TimedAction(max(self.get_legal_squares(history)), 2.0)

    def get_outcome(self, history):
        self.histories.append(history)
        return super().get_outcome(history)


def select_first_actions(key, states):
    return states.legal_action_mask.argmax(axis=1)


def play_openings(opponents, seed=0):
    env = envs.from_pgx("othello")
    return play_match(
        env,
        select_first_actions,
        opponents,
        num_openings=4,
        num_opening_moves=4,
        seed=seed,
    )


def test_action_names_are_those_of_openspiel():
    state = pyspiel.load_game("othello").new_initial_state()
    for action in range(PASS_ACTION + 1):
        name = state.action_to_string(0, action)
        assert format_action(action) == name
        assert parse_action(name) == parse_action(name.upper()) == action


@pytest.mark.parametrize("text", ["resign", "i1", "a9", "a10", ""])
def test_an_invalid_action_name_is_rejected(text):
    with pytest.raises(OpponentError, match="expected a square"):
        parse_action(text)


@pytest.mark.parametrize("seed", [0, 1])  # Black is pgx's player 0, and then its player 1.
def test_a_match_equals_the_same_games_in_openspiel(seed):
    opponent = LastSquareOpponent()
    result = play_openings([opponent], seed=seed)
    openings = [tuple(history[:4]) for history in opponent.histories]
    assert openings[::2] == openings[1::2]
    assert len(set(openings)) > 1
    assert any(PASS_ACTION in history for history in opponent.histories)

    outcomes = []
    for opening in openings[::2]:
        for agent_color in (0, 1):
            state = pyspiel.load_game("othello").new_initial_state()
            for action in opening:
                state.apply_action(action)
            while not state.is_terminal():
                select = min if state.current_player() == agent_color else max
                state.apply_action(select(state.legal_actions()))
            outcomes.append(state.returns()[agent_color])
    match = result.match
    assert [match.wins, match.draws, match.losses] == [outcomes.count(x) for x in (1, 0, -1)]
    assert result.opponent_seconds == 2.0


@pytest.mark.parametrize(
    ("method_name", "return_value", "message"),
    [
        ("get_legal_squares", {19}, r"legal moves are \[d3\] in .*, but \[d3 c4 f5 e6\] in pgx"),
        ("select_action", TimedAction(27, 0), "d4 is illegal after"),
        ("get_outcome", None, "Black's outcome is None"),
    ],
)
def test_a_disagreement_is_an_error(method_name, return_value, message):
    opponent = LastSquareOpponent()
    setattr(opponent, method_name, lambda *arguments: return_value)
    with pytest.raises(OpponentError, match=message):
        play_openings([opponent])


def test_openspiel_ends_a_game_in_which_neither_player_can_move():
    # The shortest game of Othello, in which Black takes every disc.
    history = [
        parse_action(name) for name in ["e6", "f4", "e3", "f6", "g5", "d6", "e7", "f5", "c5"]
    ]
    opponent = OpenSpielOpponent(num_simulations=50)
    assert opponent.get_outcome(history[:-1]) is None
    assert opponent.select_action(history[:-1], seed=0).action == history[-1]
    assert opponent.get_outcome(history) == opponent.get_outcome([*history, PASS_ACTION]) == 1


@requires_grhino
def test_grhino_agrees_with_pgx_and_beats_a_fixed_policy():
    with contextlib.ExitStack() as stack:
        opponents = [
            stack.enter_context(contextlib.closing(grhino.GRhinoOpponent(1))) for _ in range(2)
        ]
        assert play_openings(opponents).match.score < 0.25


def test_a_missing_grhino_is_reported_before_the_run_is_loaded(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(grhino, "_DEBIAN_DIRECTORY", str(tmp_path))
    with pytest.raises(SystemExit, match=r"GRhino is not installed.*apt-get install grhino"):
        command.main(["--run", str(tmp_path)])


@pytest.mark.parametrize(
    ("option", "message"),
    [("--games=3", "must be even"), ("--workers=0", "at least 1"), ("--opening-moves=60", "below")],
)
def test_an_invalid_count_is_rejected(option, message, capsys):
    with pytest.raises(SystemExit):
        command.main(["--run", "run", option])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_plays_a_trained_run(tmp_path, capsys):
    env = envs.from_pgx("othello")
    config = training.preset(
        env, width=8, num_blocks=1, num_games=4, num_simulations=2, target="search"
    )
    training.train(env, tmp_path / "run", config, iterations=1, opponents=())
    options = "--opponents openspiel --openspiel-simulations 20 --simulations 4 --games 4"
    command.main(["--run", str(tmp_path / "run"), *options.split()])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[0] == "| OpenSpiel MCTS, 20 simulations"
    assert sum(map(int, cells[1].split(", "))) == 4
