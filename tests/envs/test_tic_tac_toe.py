import numpy as np
from numpy.testing import assert_array_equal

from jmcts import envs
from tests.envs.helpers import (
    assert_random_games_match_open_spiel,
    enumerate_plies,
    sample_symmetries,
)
from tests.oracles import LINES

ENV = envs.TicTacToe()


def test_position_and_path_counts_match_the_known_values():
    plies = enumerate_plies(ENV, 9)
    assert 1 + sum(len(ply.path_counts) for ply in plies) == 5478
    path_totals = [ply.path_counts.sum() for ply in plies]
    assert path_totals == [9, 72, 504, 3024, 15120, 54720, 148176, 200448, 127872]
    path_counts, rewards, is_terminal = map(np.concatenate, zip(*plies, strict=True))
    game_counts = [path_counts[is_terminal & (rewards == reward)].sum() for reward in (1, -1, 0)]
    assert game_counts == [131184, 77904, 46080]


def test_random_games_match_open_spiel():
    assert_random_games_match_open_spiel(ENV, "tic_tac_toe", num_games=100)


def test_symmetric_applies_the_eight_permutations_that_preserve_lines():
    observation = np.arange(18, dtype=np.float32).reshape(3, 3, 2)
    symmetries = sample_symmetries(ENV, observation)
    assert len(symmetries) == 8
    lines = set(map(frozenset, LINES))
    for permutation, transformed in symmetries.items():
        assert {frozenset(permutation[cell] for cell in line) for line in lines} == lines
        assert_array_equal(transformed.reshape(9, 2), observation.reshape(9, 2)[list(permutation)])
