import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import MCTS, Network, envs, run_episodes
from jmcts.core.env import remove_time_limit
from jmcts.planning.agents import RandomAgent
from tests.games import KEY, play_actions

pytestmark = pytest.mark.compile_bound


@pytest.mark.jax_versions
def test_random_episode_matches_gymnax():
    task, params = pytest.importorskip("gymnax").make("CartPole-v1")
    episodes = run_episodes(KEY, envs.CartPole(), RandomAgent(), num_episodes=1, max_steps=200)
    episode = jax.tree.map(lambda leaf: np.asarray(leaf)[0], episodes)
    motions = episode.states.motion
    length = int(episode.lengths)

    _, state = jax.jit(task.reset)(KEY, params)
    state = state.replace(
        **dict(zip(["x", "x_dot", "theta", "theta_dot"], motions[0], strict=True))
    )
    step_task = jax.jit(lambda state, action: task.step_env(KEY, state, action, params))
    for step_index in range(length):
        observation, state, _, is_terminal, *_ = step_task(state, episode.actions[step_index])
        assert_allclose(motions[step_index + 1], observation, atol=1e-4)
        assert bool(is_terminal) == (step_index == length - 1)
    assert length > 5
    assert episode.returns[0] == pytest.approx((1 - 0.99**length) / 0.01, rel=1e-4)


def test_episode_ends_at_max_steps():
    env = envs.CartPole(max_steps=3)
    assert not play_actions(env, 0, 1).over
    assert play_actions(env, 0, 1, 0).over


def test_search_bootstraps_at_max_steps():
    env = envs.CartPole(max_steps=3)
    network = Network(lambda params, observation: np.full(2, 100, np.float32))
    mcts = MCTS(env, evaluator=network, num_simulations=6)
    assert_allclose(mcts.search(KEY, play_actions(env, 0, 1)).q, 1 + 0.99 * 100, rtol=1e-6)
    assert mcts.search(KEY, play_actions(env, 0, 1, 0)).action == -1


def test_forwarding_wrapper_is_not_replaced_by_the_env_inside():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(envs.CartPole(), name)

    wrapper = Wrapper()
    assert remove_time_limit(wrapper) is wrapper
