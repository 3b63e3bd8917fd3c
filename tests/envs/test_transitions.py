"""The behavior that all built-in envs share."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts import envs
from tests.games import KEY, get_type_name, play_actions

pytestmark = pytest.mark.compile_bound

# Each env, with moves after which these actions are illegal although they are in range.
CASES = [
    (envs.Bandit(), [], []),
    (envs.CartPole(), [], []),
    (envs.GridWorld(), [], [4]),
    (envs.TicTacToe(), [0], [0]),
    (envs.ConnectFour(), [0] * 6, [0]),
    (envs.Pig(3, 20), [], [1]),
]
ENVS = [env for env, _, _ in CASES]


@pytest.mark.parametrize("env", ENVS, ids=get_type_name)
def test_env_implements_the_protocol(env):
    envs.check_env(env)


@pytest.mark.parametrize(("env", "moves", "illegal_actions"), CASES, ids=map(get_type_name, ENVS))
def test_illegal_action_ends_the_episode_with_nan(env, moves, illegal_actions):
    @jax.jit
    def step_twice(state, action):
        step = env.step(KEY, state, action)
        observations = (env.observe(state), env.observe(step.state))
        masks = (env.legal_actions(state), env.legal_actions(step.state))
        return step, env.step(KEY, step.state, 1), env.is_terminal(step.state), observations, masks

    state = play_actions(env, *moves)
    for action in [-1, env.num_actions, 32, *illegal_actions]:
        step, next_step, is_terminal, observations, masks = jax.device_get(
            step_twice(state, action)
        )
        assert np.flatnonzero(~masks[0]).tolist() == illegal_actions
        assert np.isnan(step.reward).all()
        assert step.discount == 0
        assert is_terminal
        assert not masks[1].any()
        assert_array_equal(*observations)
        # A step from the terminal state has no effect.
        assert not next_step.reward.any()
        jax.tree.map(assert_array_equal, next_step.state, step.state)
