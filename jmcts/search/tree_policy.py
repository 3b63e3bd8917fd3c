"""What a descent does at one node: which action it takes, where that leads, and whether it ends.

Random draws are keyed by the node and its visit count, not by the simulation. A node's choice
then depends on that node alone, which lets a backend compute it ahead of the descent.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts.backend.base import Choice, Node, TreePolicy
from jmcts.backend.reductions import masked_argmax, reduce_sum
from jmcts.backend.tables import NONE
from jmcts.core.tree import Edges
from jmcts.search import chance, solver
from jmcts.search.spec import SearchContext, SearchSpec
from jmcts.search.tree_view import TreeView, read_edges

# Odd and large, so that the draws of different nodes seldom coincide.
_NODE_STRIDE = np.uint32(0x61C88647)


def create_tree_policy(spec: SearchSpec, tree: TreeView, context: SearchContext) -> TreePolicy:
    """Combines the rule, chance and the conditions that end a descent.

    Args:
        spec: The search.
        tree: One tree. The policy reads its tables from the arguments of each call.
        context: That tree's context.

    Returns:
        The policy at every node, the root included unless the rule has `score_root`.
    """
    return TreePolicy(
        choose=functools.partial(_choose_step, spec, context, tree.seed_visits, spec.rule.score),
        is_leaf=functools.partial(_is_leaf, spec),
        placeholder_choice=create_placeholder_choice(spec, len(tree.low)),
    )


def create_placeholder_choice(spec: SearchSpec, num_players: int) -> Choice:
    """Creates a placeholder for the choices of a search.

    Args:
        spec: The search.
        num_players: P.

    Returns:
        A choice of the same shapes and dtypes.
    """
    if spec.model.has_chance:
        return chance.create_placeholder_choice(num_players)
    return Choice(jnp.int32(0), jnp.int32(NONE), {}, None)


def create_root_chooser(
    spec: SearchSpec, tree: TreeView, context: SearchContext, simulation_index: Array
) -> Callable[[Node], Choice] | None:
    """Binds the rule's `score_root` to one simulation.

    Args:
        spec: The search.
        tree: One tree.
        context: That tree's context.
        simulation_index: Which simulation of the search this is, shape [].

    Returns:
        The function that makes the root's choice, or None if the rule has no `score_root`.
    """
    score_root = spec.rule.score_root
    if score_root is None:
        return None
    if spec.workers.shares_leaf:
        simulation_index //= spec.workers.count

    def score(edges: Edges) -> Array:
        return score_root(context.rule_state, edges, simulation_index)

    return functools.partial(_choose_step, spec, context, tree.seed_visits, score)


def _choose_step(
    spec: SearchSpec,
    context: SearchContext,
    seed_visits: Array | None,
    score: Callable[[Edges], Array],
    node: Node,
) -> Choice:
    edges = read_edges(node, seed_visits)
    backup_count = node.read("samples")
    descent_count = backup_count if spec.workers.count == 1 else reduce_sum(edges.started)

    action = masked_argmax(
        score(_get_selection_edges(spec, context, node, edges)),
        edges.legal,
        context.tie_break_rng if spec.rule.random_ties else None,
        _get_draw_index(node, backup_count if spec.workers.shares_leaf else descent_count),
    )
    action = jnp.maximum(action, 0)
    if spec.model.sample is None:
        return Choice(action, node.read("child", action), {}, None)
    rng = context.chance_rng.fold(_get_draw_index(node, descent_count))
    sample = spec.model.sample(rng, node.read("state"), action)
    return chance.select_outcome(node, action, rng, sample)


def _get_draw_index(node: Node, count: Array) -> Array:
    return jnp.asarray(node.node_index).astype(np.uint32) * _NODE_STRIDE + count.astype(np.uint32)


def _get_selection_edges(
    spec: SearchSpec, context: SearchContext, node: Node, edges: Edges
) -> Edges:
    """Returns the edges that the rule scores. The tree keeps the true statistics."""
    if spec.model.is_noisy:
        if spec.max_return is None:
            return edges
        return solver.smooth_proven_q(edges, node.read("proof_length"))
    if context.diversity is None:
        return edges
    # The noise is the same at each visit, and its effect on Q decays as a mean's error would.
    uniform = context.diversity_rng.uniform(edges.q.shape, node.node_index)
    noise = context.diversity * (2 * uniform - 1)
    q = edges.q + noise * edges.spread * lax.rsqrt(edges.visits.astype(jnp.float32) + 1)
    return edges._replace(q=q, prior=edges.prior * (1 + noise))


def _is_leaf(spec: SearchSpec, node: Node) -> Array:
    is_leaf = node.read("terminal" if spec.max_return is None else "solved")
    if spec.limits_depth:
        is_leaf |= node.read("depth") >= (spec.max_depth or spec.traced_max_depth)
    if spec.workers.count > 1:
        # Another worker is still evaluating this node. Backups keep the order of selections, so
        # the simulation that added it is the one that fills it.
        is_leaf |= node.read("samples") == 0
    return is_leaf
