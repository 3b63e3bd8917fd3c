import numpy as np
from numpy.testing import assert_array_equal

from jmcts import envs
from tests.envs.helpers import (
    assert_random_games_match_open_spiel,
    enumerate_plies,
    sample_symmetries,
)
from tests.games import play_actions

ENV = envs.ConnectFour()


def test_position_and_path_counts_match_the_known_values():
    plies = enumerate_plies(ENV, 8)
    position_counts = [len(ply.path_counts) for ply in plies]
    path_counts = [ply.path_counts.sum() for ply in plies]
    assert position_counts == [7, 49, 238, 1120, 4263, 16422, 54859, 184275]
    assert path_counts == [7, 49, 343, 2401, 16807, 117649, 823536, 5673234]


def test_random_games_match_open_spiel():
    # About one random game in 400 is a draw.
    assert_random_games_match_open_spiel(ENV, "connect_four", num_games=2000)


def test_symmetric_mirrors_the_columns_and_the_actions_together():
    observation = np.arange(6 * 7 * 2, dtype=np.float32).reshape(6, 7, 2)
    symmetries = sample_symmetries(ENV, observation)
    assert set(symmetries) == {(0, 1, 2, 3, 4, 5, 6), (6, 5, 4, 3, 2, 1, 0)}
    for permutation, transformed in symmetries.items():
        assert_array_equal(transformed, observation[:, permutation])


def test_render_shows_player_0_as_x():
    lines = ENV.render(play_actions(ENV, 3, 3, 6)).splitlines()
    assert lines == [". . . . . . ."] * 4 + [". . . O . . .", ". . . X . . X", "1 2 3 4 5 6 7"]
