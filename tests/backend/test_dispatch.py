"""A search compiles and runs whatever its env computes, and whatever its sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS, envs
from tests.games import KEY, make_corridor, play_actions

pytestmark = [pytest.mark.jax_versions, pytest.mark.compile_bound]

OPERATIONS = {
    "sort": lambda x: jnp.sort(jnp.arange(5.0) * x)[0],
    "scatter": lambda x: jnp.zeros(9).at[jnp.arange(3) + x].add(1)[0],
    "scalar update": lambda x: (
        jnp.zeros(9).at[x].set(1)[0] + jnp.zeros((3, 3)).at[x, 1].add(1)[0, 0]
    ),
    "large sum": lambda x: jnp.sin(jnp.arange(5000.0) + x).sum(),
    "callback": lambda x: jax.pure_callback(lambda x: x, x, x, vmap_method="sequential"),
    "effect": lambda x: jax.debug.callback(lambda x: None, x) or x,
    "random": lambda x: jax.random.uniform(jax.random.key(x)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_any_operation_works_in_an_env(name):
    def step(self, key, state, action):
        perturbation = OPERATIONS[name](state["position"]) + jmcts.Stream.of(key).uniform()
        reward = action + 1e-6 * perturbation
        return jmcts.Step({"position": state["position"] + 1}, reward[None], 1)

    mcts = MCTS(make_corridor(step=step), num_simulations=30)
    assert_array_equal(mcts.search_batch(KEY, {"position": np.zeros(2, np.int32)}).action, 1)


@pytest.mark.parametrize(("num_actions", "num_simulations"), [(1, 1), (2, 1), (4672, 8)])
def test_extreme_sizes_compile(num_actions, num_simulations):
    env = envs.Bandit(np.arange(num_actions), noise=0)
    mcts = MCTS(env, rule=jmcts.Gumbel(), num_simulations=num_simulations)
    assert jax.jit(lambda: mcts.search(KEY, play_actions(env)).visits.sum())() == num_simulations
