"""Searches of fixed sizes, which many tests share so that each is compiled only once.

A game's tables, a rule's floats, the roots and the budget are all run-time arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcts
from tests import oracles
from tests.games import KEY, RULES, TableGame, get_type_name

BATCH_SIZE = 8
NUM_SIMULATIONS = 90

for_each_rule = pytest.mark.parametrize("rule", RULES, ids=get_type_name)
# Only the CPU backend depends on the internals of JAX.
for_each_backend_and_jax_version = pytest.mark.parametrize(
    "backend_name", [pytest.param("cpu", marks=pytest.mark.jax_versions), "lockstep"], indirect=True
)


def index_pytree(pytree, index):
    return jax.tree.map(lambda leaf: leaf[index], pytree)


def get_used_nodes(tree):
    """Returns the first `tree.size` rows of one tree's tables, as NumPy arrays."""
    return index_pytree(jax.device_get(tree.nodes), slice(int(tree.size)))


def make_deterministic_game(seed):
    """Returns a game for `search_deterministic_game`, with 48 layers of 5 states."""
    return TableGame.generate(seed, num_players=3, num_actions=5, num_layers=48)


def make_deep_game(seed):
    """Returns a deterministic game that branches rarely, so that its trees are deep."""
    game = make_deterministic_game(seed)
    layer = np.arange(len(game.legal)) // 5
    first_legal = np.arange(game.num_actions) == game.legal.argmax(1)[:, None]
    first_two_legal = game.legal & (game.legal.cumsum(1) <= 2)
    legal = np.where((layer % 17 == 0)[:, None], first_two_legal, first_legal)
    return game.replace(legal=legal, terminal=layer == layer.max())


def search_deterministic_game(
    game, rule, *, roots=0, num_simulations=NUM_SIMULATIONS, tree=None, key=KEY
):
    """Searches `BATCH_SIZE` roots with the game as the evaluator, and returns NumPy arrays."""
    mcts = jmcts.MCTS(game, rule=rule, evaluator=game, num_simulations=NUM_SIMULATIONS)
    if tree is None:
        tree = jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (BATCH_SIZE, *leaf.shape)),
            mcts.empty_tree(np.int32(0)),
        )
    roots = np.broadcast_to(np.int32(roots), BATCH_SIZE)
    budgets = np.broadcast_to(num_simulations, BATCH_SIZE)
    return jax.device_get(mcts.search_batch(key, roots, tree=tree, num_simulations=budgets))


def make_stochastic_game(seed):
    """Returns a game for `search_stochastic_game`, with 6 layers of 5 states."""
    return TableGame.generate(seed, num_players=3, num_outcomes=6)


def search_stochastic_game(game, rule, *, num_simulations, root=0, tree=None, key=KEY):
    """Searches one root with random rollouts, and returns NumPy arrays."""
    mcts = jmcts.MCTS(game, rule=rule, num_simulations=60_000, capacity=400)
    root = np.int32(root)
    tree = mcts.empty_tree(root) if tree is None else tree
    return jax.device_get(mcts.search(key, root, tree=tree, num_simulations=num_simulations))


@jmcts.part
class TieFreeUCT:
    """UCT plus a small multiple of the prior.

    In UCT, actions with only pending simulations tie, and the reference breaks no ties at random.
    """

    def score(self, edges):
        return jmcts.UCT().score(edges) + 1e-2 * edges.prior


def make_schemes(num_workers, window):
    """Returns each parallel scheme under its name in `oracles.ReferenceSearch`."""
    loss = oracles.VIRTUAL_LOSS
    return {
        "TreeP": jmcts.TreeParallel(num_workers, window=window),
        "hard": jmcts.VirtualLoss(num_workers, window=window, hard=True, loss=loss),
        "soft": jmcts.VirtualLoss(num_workers, window=window, loss=loss),
        "WU-UCT": jmcts.WUUCT(num_workers, window=window),
        "BU-UCT": jmcts.BUUCT(num_workers, window=window, threshold=oracles.BU_UCT_THRESHOLD),
    }


@jmcts.part
class SwitchedScheme:
    """Acts as `schemes[index]`. The index is a leaf, so one compiled search serves every scheme."""

    schemes: tuple
    index: int

    @property
    def num_workers(self):
        return self.schemes[0].num_workers

    @property
    def window(self):
        return self.schemes[0].window

    @property
    def averages_pending(self):
        return any(isinstance(scheme, jmcts.BUUCT) for scheme in self.schemes)

    def view(self, edges):
        def select_field(*candidates):
            if all(candidate is candidates[0] for candidate in candidates):
                return candidates[0]
            return jax.lax.select_n(jnp.int32(self.index), *candidates)

        return jax.tree.map(select_field, *(scheme.view(edges) for scheme in self.schemes))


@jax.jit
def _search_without_trees(search, key, states, num_simulations):
    return search.search_batch(key, states, num_simulations=num_simulations)._replace(tree=None)


def search_without_trees(search, states, num_simulations=None):
    """Returns `search_batch`'s result as NumPy arrays, without the memory that its trees take."""
    return jax.device_get(_search_without_trees(search, KEY, states, num_simulations))
