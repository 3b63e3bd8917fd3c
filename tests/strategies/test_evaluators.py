"""Rollouts and networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, Network, Rollout, Status, envs
from tests import oracles
from tests.games import KEY, Corridor, TableGame, make_corridor, make_keys, play_actions
from tests.searches import for_each_rule

pytestmark = pytest.mark.compile_bound


def evaluate_state(evaluator, env, state):
    return jax.device_get(jax.jit(lambda state: evaluator.evaluate(KEY, env, state))(state))


def compute_mean_value(evaluator, env):
    """Returns the mean of 40,000 evaluations of the initial state, shape [P]."""
    evaluate = jax.vmap(lambda key: evaluator.evaluate(key, env, env.init(key)).value)
    return np.mean(jax.device_get(jax.jit(evaluate)(make_keys(40_000))), axis=0, dtype=float)


def test_random_rollouts_match_exact_values():
    first_player_value = 737 / 1260 - 121 / 420
    expected = [first_player_value, -first_player_value]
    assert_allclose(compute_mean_value(Rollout(), envs.TicTacToe()), expected, atol=0.018)
    assert_allclose(compute_mean_value(Rollout(), envs.GridWorld()), [-0.059437], atol=0.005)


@pytest.mark.parametrize(("position", "value"), [(0, 1.5 + 0.25 * 200), (7, 1.5)])
def test_a_bootstrap_value_is_discounted_and_added_unless_the_episode_ended(position, value):
    def step(self, key, state, action):
        return jmcts.Step({"position": state["position"] + 1}, jnp.ones(1), 0.5)

    network = Network(lambda _, observation: (jnp.zeros(2), 100 * observation[0]))
    rollout = Rollout(max_steps=2, bootstrap=network)
    estimate = evaluate_state(
        rollout, make_corridor(9, step=step), {"position": np.int32(position)}
    )
    assert (estimate.value[0], estimate.cut) == (value, False)


@pytest.mark.parametrize(
    ("output", "value"),
    [((np.log(np.float32([0.2, 0.8])), 0.0), 8), (np.float32([-2, -1]), 9.5)],
    ids=["logits", "q"],
)
def test_a_policy_selects_the_actions_of_a_rollout(output, value):
    rollout = Rollout(policy=Network(lambda _, observation: output))
    assert compute_mean_value(rollout, make_corridor(10)) == pytest.approx(value, abs=0.03)


def test_an_endless_rollout_is_truncated_and_sets_rollout_cut():
    env = make_corridor(is_terminal=lambda self, state: False)
    result = jax.device_get(MCTS(env, num_simulations=10).search(KEY, play_actions(env)))
    assert result.status == Status.ROLLOUT_CUT
    assert result.action >= 0


@pytest.mark.parametrize(
    ("num_players", "output", "expected"),
    [(2, 0.5, [-0.5, 0.5]), (2, [1, 2], [2, 1]), (3, [1, 2, 3], [3, 1, 2])],
)
def test_a_networks_value_is_relative_to_the_current_player(num_players, output, expected):
    env = envs.Pig(num_players)
    state = play_actions(env)._replace(player=np.int32(1))
    network = Network(lambda _, observation: (jnp.zeros(2), jnp.array(output)))
    assert_array_equal(evaluate_state(network, env, state).value, expected)


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_value_network_evaluates_leaves_and_bootstraps_rollouts(is_batched):
    def apply(factor, observation):
        return factor * (observation[:, 0] if is_batched else observation[0]), {"unused": factor}

    env = Corridor(9, reward=0.0)
    network = jmcts.ValueNetwork(apply, 10.0)
    state = {"position": np.int32(3)}
    estimate = evaluate_state(network, env, state)
    assert (estimate.value[0], estimate.logits, estimate.q) == (30, None, None)
    assert evaluate_state(Rollout(max_steps=2, bootstrap=network), env, state).value[0] == 50


@pytest.mark.parametrize(
    "output",
    [
        (np.zeros(2), 4.0, np.ones(5)),
        ((np.zeros(2), 4.0), np.ones(5)),
        (np.float32([4, 1]), {"extra": np.ones(5)}),
    ],
)
def test_a_networks_auxiliary_outputs_are_ignored(output):
    network = Network(lambda _, observation: output)
    assert evaluate_state(network, make_corridor(), {"position": np.int32(0)}).value[0] == 4


def test_a_network_may_expect_a_batch_axis():
    env = envs.TicTacToe()
    weights = np.random.default_rng(0).normal(size=(18, 10)).astype(np.float32)

    def apply(weights, boards):
        heads = boards.reshape(len(boards), -1) @ weights
        return heads[:, :9], heads[:, 9]

    estimate = evaluate_state(Network(apply, weights), env, play_actions(env, 4))
    assert_allclose(estimate.logits, weights[9, :9])


@for_each_rule
def test_an_exact_q_network_needs_one_simulation(rule):
    game = TableGame.generate(3, num_players=1, num_actions=6)
    q = oracles.compute_exact_q(game)[..., 0].astype(np.float32)
    network = Network(lambda q, state: q[state], np.where(game.legal, q, np.nan))
    mcts = MCTS(game, rule=rule, evaluator=network, num_simulations=1)
    result = jax.device_get(mcts.search(KEY, 0))
    assert result.action == np.where(game.legal[0], q[0], -np.inf).argmax()
    assert_allclose(result.q, q[0] * game.legal[0], atol=1e-5)
    assert result.value[0] == pytest.approx(q[0, result.action], abs=1e-5)


@pytest.mark.parametrize(("dtype", "value"), [(jnp.bfloat16, 0.87890625), (jnp.int32, 1)])
def test_statistics_are_exact_for_any_network_dtype(dtype, value):
    env = make_corridor(step=lambda _, key, state, action: jmcts.Step(state, jnp.zeros(1, int), 1))
    network = Network(lambda _, observation: (jnp.zeros(2, dtype), jnp.array(value, dtype)))
    mcts = MCTS(env, rule=jmcts.PUCT(), evaluator=network, num_simulations=1000)
    result = jax.device_get(mcts.search(KEY, play_actions(env)))
    assert (result.value[0], result.visits.sum()) == (value, 1000)
    assert result.q.dtype == np.float32
