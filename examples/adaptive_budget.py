"""Continues a search only in the positions where an ensemble's trees disagree."""

import jax
import jax.numpy as jnp

import jmcts
from jmcts import envs, training

NUM_POSITIONS = 64

env = envs.ConnectFour()
key = jax.random.key(0)
states = training.openings(env, key, NUM_POSITIONS, 12)
ensemble = jmcts.Ensemble(jmcts.MCTS(env, num_simulations=1000), num_trees=4)

trees = jax.vmap(ensemble.empty_tree)(states)
budgets = jnp.full(NUM_POSITIONS, 100)
for search_number in (1, 2):
    key, search_key = jax.random.split(key)
    result = ensemble.search_batch(search_key, states, tree=trees, num_simulations=budgets)
    has_disagreement = result.disagreement > 0
    trees = result.tree
    budgets = 1000 * has_disagreement
    print(
        f"After search {search_number}, the trees disagree in "
        f"{has_disagreement.sum()} of {NUM_POSITIONS} positions."
    )
