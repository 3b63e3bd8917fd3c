"""`MCTS` under JAX's transformations, with run-time budgets, and what it compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, envs, mctx_compat
from tests.compilation import record_compilations
from tests.games import KEY, Corridor, make_corridor, make_keys, play_actions, repeat_state
from tests.processes import run_in_subprocess

pytestmark = pytest.mark.compile_bound

WEIGHTS = np.random.default_rng(0).normal(size=(3, 18, 10)).astype(np.float32)


def apply_linear_network(weights, observation):
    heads = observation.ravel() @ weights
    return heads[:-1], jnp.tanh(heads[-1])


def search_with_network(weights, c=1.0, noise=0.0):
    """Searches two tic-tac-toe positions."""
    env = envs.TicTacToe()
    network = jmcts.Network(apply_linear_network, weights)
    rule = jmcts.PUCT(c, noise=noise)
    mcts = MCTS(env, rule=rule, evaluator=network, num_simulations=30, solver=False)
    return mcts.search_batch(KEY, repeat_state(play_actions(env, 4), 2))


def test_new_weights_and_floats_compile_nothing():
    first = search_with_network(WEIGHTS[0])
    with record_compilations() as compilations:
        second = search_with_network(WEIGHTS[1], c=2, noise=0.25)
    assert not compilations
    assert not np.array_equal(first.visits, second.visits)


def test_vmap_sweeps_weights_and_floats_around_a_batch():
    constants = np.float32([0.5, 1, 4])
    sweep = jax.jit(jax.vmap(lambda weights, c: search_with_network(weights, c).q))
    for weights, c, q in zip(WEIGHTS, constants, np.array(sweep(WEIGHTS, constants)), strict=True):
        assert_allclose(search_with_network(weights, float(c)).q, q, atol=1e-5)


def test_no_gradient_flows_through_a_search():
    def compute_loss(weights):
        return search_with_network(weights).value[0, 0] + weights.sum()

    assert_array_equal(jax.jit(jax.grad(compute_loss))(WEIGHTS[0]), 1)


def test_equal_plain_envs_compile_once_and_a_mutation_compiles_again():
    env = Corridor()
    state = play_actions(env)
    mcts = MCTS(env, num_simulations=50)
    assert mcts.search(KEY, state).action == 1
    with record_compilations() as compilations:
        MCTS(Corridor(), num_simulations=50).search(KEY, state)
    assert not compilations
    env.reward = -1.0
    with record_compilations() as compilations:
        result = mcts.search(KEY, state)
    assert compilations
    assert result.action == 0


def test_an_env_may_close_over_batched_tracers():
    def select_action(reward):
        step = Corridor(reward=reward).step
        env = make_corridor(step=lambda self, *arguments: step(*arguments))
        return MCTS(env, num_simulations=50).search(KEY, play_actions(env)).action

    assert_array_equal(jax.vmap(jax.jit(select_action))(np.float32([1, -1])), [1, 0])


def test_whole_games_run_under_scan_and_vmap():
    env = envs.TicTacToe()
    mcts = MCTS(env, num_simulations=3000)

    def play_move(state, key):
        step = env.step(key, state, mcts.search(key, state).action)
        return step.state, step.reward

    def play_game(key):
        return jax.lax.scan(play_move, env.init(key), jax.random.split(key, 10))

    final_states, rewards = jax.device_get(jax.jit(jax.vmap(play_game))(make_keys(4)))
    assert final_states.over.all()
    assert not rewards.any()


PIG = envs.Pig(3, target=15)


def search_pig_batch(keys, budgets):
    states = repeat_state(play_actions(PIG, 0), 4)
    mcts = MCTS(PIG, num_simulations=100)
    return jax.device_get(mcts.search_batch(keys, states, num_simulations=np.array(budgets)))


def test_one_key_per_state_makes_a_result_independent_of_its_batch():
    keys = make_keys(6)
    first = search_pig_batch(keys[:4], [100] * 4)
    second = search_pig_batch(keys[:1:-1], [100] * 4)
    assert len(np.unique(first.q, axis=0)) == 4
    assert_array_equal(second.q[:1:-1], first.q[2:])


def test_a_budget_for_each_state_equals_that_static_budget_and_compiles_nothing():
    keys = make_keys(4)
    budgets = [40, 0, 27, 100]
    result = search_pig_batch(keys, budgets)
    assert_array_equal(result.visits.sum(1), budgets)
    assert_allclose(result.policy.sum(1), 1, atol=1e-6)
    expected = MCTS(PIG, num_simulations=27).search(keys[2], play_actions(PIG, 0))
    assert_array_equal(result.visits[2], expected.visits)
    assert_allclose(result.q[2], expected.q, atol=1e-6)
    with record_compilations() as compilations:
        search_pig_batch(keys, budgets[::-1])
    assert not compilations


def check_x64():
    """A wrong dtype fails in tracing or lowering, so only one of these searches is also run."""
    assert jax.config.jax_enable_x64
    key = jax.random.PRNGKey(0)
    for env, rule in [
        (envs.ConnectFour(), jmcts.UCT()),
        (envs.Pig(), jmcts.PUCT(noise=0.2)),
        (envs.GridWorld(), jmcts.Gumbel()),
        (envs.Bandit(), jmcts.PUCT()),
        (envs.TicTacToe(), jmcts.UCT()),
    ]:
        state = play_actions(env)
        lowered = jax.jit(MCTS(env, rule=rule, num_simulations=20).search).lower(key, state)
    result = jax.device_get(lowered.compile()(key, state))
    assert (result.status, result.visits.sum()) == (0, 20)

    envs.check_env(envs.Pig(), num_episodes=2, max_steps=12)

    logits = np.zeros((2, 40))
    root = mctx_compat.RootFnOutput(prior_logits=logits, value=np.zeros(2), embedding=np.zeros(2))

    def recurrent_fn(params, key, action, embedding):
        output = mctx_compat.RecurrentFnOutput(
            reward=embedding, discount=embedding, prior_logits=logits, value=embedding
        )
        return output, embedding + action

    for policy in mctx_compat.muzero_policy, mctx_compat.gumbel_muzero_policy:
        jax.jit(policy, static_argnums=(3, 4)).lower(None, key, root, recurrent_fn, 5)


def test_works_with_x64():
    run_in_subprocess(check_x64, JAX_ENABLE_X64="1")
