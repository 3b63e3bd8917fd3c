import math

import jax.numpy as jnp
import numpy as np
import pytest

from jmcts import envs, training
from jmcts.training import RandomAgent
from jmcts.training.evaluation import compute_elo, estimate_score
from tests.games import KEY, Corridor

pytestmark = pytest.mark.compile_bound


class ConstantAgent:
    def __init__(self, action):
        self.action = action

    def act(self, keys, env, states):
        return jnp.full(len(keys), self.action)


@pytest.mark.parametrize(
    ("env", "draws_per_game"),
    [(envs.TicTacToe(), 8 / 63), (envs.Pig(3, 10), 2 / 3)],
    ids=["two_players", "three_players"],
)
def test_equal_agents_score_one_half(env, draws_per_game):
    """The first player has an advantage in both games, which rotating the players cancels."""
    num_games = 12_000
    result = training.match(
        KEY,
        env,
        RandomAgent(),
        RandomAgent(),
        num_games=num_games,
        max_opening_moves=0,
        max_steps=100,
    )
    assert result.wins + result.draws + result.losses == num_games * (env.num_players - 1)
    assert result.score == pytest.approx(0.5, abs=0.015)
    assert result.draws / num_games == pytest.approx(draws_per_game, abs=0.02)


def test_one_player_agents_are_compared_by_their_returns():
    result = training.match(
        KEY, Corridor(), ConstantAgent(1), ConstantAgent(0), num_games=20, max_opening_moves=0
    )
    assert (result.wins, result.returns, result.elo) == (10, (3, 0), math.inf)
    assert 0 < result.elo_interval[0] < math.inf


def test_an_illegal_action_raises():
    with pytest.raises(ValueError, match="no legal move"):
        training.match(KEY, envs.TicTacToe(), ConstantAgent(0), RandomAgent(), max_opening_moves=0)


@pytest.mark.parametrize("probabilities", [[0.25, 0.5, 0.25], [0.5, 0, 0.5], [0.01, 0.09, 0.9]])
def test_the_interval_covers_the_true_score(probabilities):
    samples = np.random.default_rng(0).choice([0, 0.5, 1], (2000, 100), p=probabilities)
    true_score = np.dot(probabilities, [0, 0.5, 1])
    estimates = map(estimate_score, samples)
    coverage = np.mean([estimate.lower <= true_score <= estimate.upper for estimate in estimates])
    assert 0.93 < coverage < 0.995


def test_odds_of_ten_to_one_are_400_elo():
    assert compute_elo(10 / 11) == pytest.approx(400)
    assert compute_elo(0) == -math.inf
