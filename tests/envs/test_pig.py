import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import envs
from jmcts.envs.pig import HOLD, ROLL, PigState
from tests.games import make_keys

pytestmark = pytest.mark.compile_bound

ENV = envs.Pig(num_players=3, target=20)
STATE = PigState(np.int32([1, 2, 10]), at_risk=np.int32(5), player=np.int32(2), over=np.False_)
NUM_SAMPLES = 30_000

_step_with_each_key = jax.jit(jax.vmap(ENV.step, (0, None, None)))


def sample_steps(action):
    return jax.device_get(_step_with_each_key(make_keys(NUM_SAMPLES), STATE, action))


def test_roll_adds_a_fair_die_and_a_one_ends_the_turn():
    states, rewards, _ = sample_steps(ROLL)
    frequencies = np.bincount(states.at_risk) / NUM_SAMPLES
    assert_allclose(frequencies[[0, 7, 8, 9, 10, 11]], 1 / 6, atol=0.01)
    assert_array_equal(states.player, np.where(states.at_risk == 0, 0, 2))
    has_won = states.at_risk >= 10
    assert_array_equal(states.over, has_won)
    assert_array_equal(rewards, has_won[:, None] * np.array([-0.5, -0.5, 1]))


def test_hold_scores_the_turn_total_and_ends_the_turn():
    states, rewards, _ = sample_steps(HOLD)
    assert (states.scores == [1, 2, 15]).all()
    assert_array_equal(states.at_risk, 0)
    assert_array_equal(states.player, 0)
    assert_array_equal(rewards, 0)


def test_observation_starts_with_the_current_players_score():
    assert_allclose(jax.jit(ENV.observe)(STATE), np.array([10, 1, 2, 5]) / 20, rtol=1e-6)
