import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcts import MCTS, Network, Rollout, Step, backend, envs, training
from jmcts.training import self_play
from tests.games import KEY, make_corridor

pytestmark = pytest.mark.compile_bound


def test_openings_have_every_length_and_are_never_terminal():
    states = jax.jit(lambda key: training.openings(envs.TicTacToe(), key, 2000, 9))(KEY)
    states = jax.device_get(states)
    assert not states.over.any()
    assert set(np.bitwise_count(states.mine | states.theirs).tolist()) == set(range(9))


def test_both_backends_play_the_same_games():
    env = envs.ConnectFour()
    config = training.preset(env, num_simulations=12, num_moves=6)
    weights = np.random.default_rng(0).normal(size=(84, 8)).astype(np.float32) / 4

    def apply(weights, observation):
        heads = observation.ravel() @ weights
        return heads[:7], jnp.tanh(heads[7])

    @jax.jit
    def play(states):
        search = self_play.build_self_play_search(env, config, Network(apply, weights))
        games = self_play.SelfPlayState(states, jnp.zeros(4, jnp.int32))
        return self_play.generate_trajectory(KEY, search, config, games)[1]

    states = jax.device_get(jax.jit(lambda: training.openings(env, KEY, 4, 20))())
    with jax.default_device(jax.devices("cpu")[0]), backend.override("cpu"):
        expected = jax.device_get(play(states))
    with backend.override("lockstep"):
        actual = jax.device_get(play(states))
    assert expected.ended.any()
    np.testing.assert_array_equal(actual.action, expected.action)
    np.testing.assert_allclose(actual.policy, expected.policy, atol=1e-4)
    np.testing.assert_allclose(actual.search_value, expected.search_value, atol=1e-4)

    # The value and the regret are those of the player to move, and zero-sum.
    signs = 1 - 2 * (np.asarray(jax.vmap(jax.vmap(env.player))(expected.state)))
    best_q = np.where(expected.visited, expected.q, -np.inf).max(-1)
    played_q = np.take_along_axis(expected.q, expected.action[..., None], -1)[..., 0]
    assert (best_q > played_q + 0.01).any()
    for values, own_values in (
        (expected.search_value, best_q),
        (expected.regret, best_q - played_q),
    ):
        np.testing.assert_allclose(values, (signs * own_values)[..., None] * [1, -1], atol=1e-5)


def test_an_opening_is_reused_only_after_all_others():
    env = make_corridor(
        init=lambda self, key: -jax.random.randint(key, (), 100, 2**30),
        step=lambda self, key, state, action: Step(state, jnp.zeros(1), 1.0),
        is_terminal=lambda self, state: jnp.bool_(False),
    )
    config = training.Config(num_moves=8, max_opening_moves=8, max_episode_steps=2)

    @jax.jit
    def play():
        search = MCTS(env, evaluator=Rollout(max_steps=1), num_simulations=1)
        games = self_play.SelfPlayState(jnp.zeros(4, jnp.int32), jnp.zeros(4, jnp.int32))
        return self_play.generate_trajectory(KEY, search, config, games)[1].state

    start_states = np.asarray(play())[:, 2::2]
    assert len(np.unique(start_states[:, :2])) == 8
    np.testing.assert_array_equal(start_states[:, 2], start_states[:, 0])
