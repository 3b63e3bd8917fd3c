"""Whole episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts import MCTS, Reusing, Status, envs, run_episodes
from tests.games import KEY, Corridor


@pytest.mark.compile_bound
def test_episodes_record_states_actions_and_rewards():
    env = Corridor(length=4, reward=2.0)
    states = {"position": np.int32([0, 2, 4])}
    episodes = run_episodes(KEY, env, MCTS(env, num_simulations=30), states=states, max_steps=3)
    episodes = jax.device_get(episodes)
    assert_array_equal(episodes.states["position"], [[0, 1, 2, 3], [2, 3, 4, 4], [4, 4, 4, 4]])
    assert_array_equal(episodes.actions, [[1, 1, 1], [1, 1, -1], [-1, -1, -1]])
    assert_array_equal(episodes.rewards.sum(1), episodes.returns)
    assert_array_equal(episodes.returns[:, 0], [6, 4, 0])
    assert_array_equal(episodes.lengths, [3, 2, 0])
    assert_array_equal(episodes.finished, [False, True, True])
    assert not episodes.status.any()


@pytest.mark.compile_bound
def test_an_illegal_action_makes_the_return_nan():
    class FixedAgent:
        def act(self, keys, env, states):
            return jnp.array([0, 7])

    episodes = jax.device_get(run_episodes(KEY, Corridor(), FixedAgent(), num_episodes=2))
    assert_array_equal(episodes.returns[:, 0], [0, np.nan])
    assert_array_equal(episodes.status, [0, Status.NOT_FINITE])


def test_uct_with_reuse_is_near_optimal_in_the_grid_world():
    """The optimal value is 0.49."""
    env = envs.GridWorld(slip=0.1)
    agent = Reusing(MCTS(env, num_simulations=1000))
    returns = np.array(run_episodes(KEY, env, agent, num_episodes=300, max_steps=50).returns)
    assert returns.mean() >= 0.44
    assert (returns > 0).mean() >= 0.95
