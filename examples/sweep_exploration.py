"""Measures how often each UCT constant finds Connect Four's winning first move.

The constant is a pytree leaf, so the whole sweep is one `vmap` and one compilation.
"""

import jax
import jax.numpy as jnp

import jmcts
from jmcts import envs

CENTER_COLUMN = 3

env = envs.ConnectFour()
key = jax.random.key(0)
states = jax.vmap(env.init)(jax.random.split(key, 100))


def measure_center_rate(c):
    mcts = jmcts.MCTS(env, rule=jmcts.UCT(c), num_simulations=500)
    return (mcts.search_batch(key, states).action == CENTER_COLUMN).mean()


constants = jnp.array([0.1, 0.3, 0.5, 1, 2])
center_rates = jax.jit(jax.vmap(measure_center_rate))(constants)
for c, center_rate in zip(constants, center_rates, strict=True):
    print(f"c = {c:.1f}: {center_rate:.0%}")
