"""The generator of solved Connect Four positions, against a minimax search of OpenSpiel's game."""

import collections
import csv
import math

import pytest

pytest.importorskip("bitbully")
pyspiel = pytest.importorskip("pyspiel")

from benchmarks import solved_positions  # noqa: E402
from jmcts import envs  # noqa: E402
from jmcts.cli.positions import read_positions  # noqa: E402


def replay_game(actions):
    state = pyspiel.load_game("connect_four").new_initial_state()
    for action in actions:
        state.apply_action(action)
    return state


def solve_outcome(state):
    """Returns the outcome for the player who made the last move."""
    if state.is_terminal():
        return max(state.returns())
    return -max(solve_outcome(state.child(action)) for action in state.legal_actions())


def test_the_written_scores_agree_with_minimax(tmp_path):
    path = tmp_path / "positions.csv"
    generated = solved_positions.generate_positions(20, played_ranges=[range(34, 38)])
    solved_positions.write_positions(path, generated)
    positions = list(read_positions(envs.ConnectFour(), path))
    assert [position.set_name for position in positions] == ["L3_R1"] * 20
    for position in positions:
        state = replay_game(position.actions)
        outcomes = {
            action: (score > 0) - (score < 0)
            for action, score in enumerate(position.scores)
            if not math.isnan(score)
        }
        children = {action: state.child(action) for action in state.legal_actions()}
        assert outcomes == {action: solve_outcome(child) for action, child in children.items()}
        assert not any(child.is_terminal() for child in children.values())


def test_excluded_positions_and_mirror_images_are_left_out(monkeypatch):
    monkeypatch.setattr(solved_positions, "_MAX_CONSECUTIVE_REJECTIONS", 200)
    positions = solved_positions.generate_positions(
        10, excluded_games=[[0], [5]], played_ranges=[range(1, 2)]
    )
    assert sorted(abs(position.actions[0] - 3) for position in positions) == [0, 1]


@pytest.mark.slow
def test_the_command_fills_each_set_and_excludes_a_file(tmp_path):
    first_path = tmp_path / "first.csv"
    second_path = tmp_path / "second.csv"
    solved_positions.main(["--count", "2", "--out", str(first_path)])
    solved_positions.main(["--count", "2", "--out", str(second_path), "--exclude", str(first_path)])
    rows = [
        row
        for path in (first_path, second_path)
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    set_names = ["L1_R1", "L1_R2", "L1_R3", "L2_R1", "L2_R2", "L3_R1"]
    assert collections.Counter(row["set"] for row in rows) == dict.fromkeys(set_names, 4)
    assert len({row["moves"] for row in rows}) == 24
    for row in rows:
        played_count = len(row["moves"])
        score = int(row["score"])
        # A score of 1 is a win with the winner's 21st stone, and each stone earlier adds 1.
        is_first_player_winner = (score > 0) == (played_count % 2 == 0)
        game_length = 2 * (22 - abs(score)) - is_first_player_winner if score else 42
        played_level, remaining_level = (
            1 + (count >= 14) + (count > 28) for count in (played_count, game_length - played_count)
        )
        assert row["set"] == f"L{played_level}_R{remaining_level}"


def test_the_command_does_not_overwrite_a_file(tmp_path, capsys):
    path = tmp_path / "positions.csv"
    path.write_text("content")
    with pytest.raises(SystemExit):
        solved_positions.main(["--out", str(path)])
    assert "already exists" in capsys.readouterr().err
    assert path.read_text() == "content"
