"""Backpropagation: from a leaf of one tree to its root."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts.backend.base import Backend, Node, NodeUpdate, PathStep, PathUpdate, Recurrence
from jmcts.backend.reductions import take_entry
from jmcts.backend.tables import NONE
from jmcts.core.result import Status
from jmcts.core.tree import get_return_range
from jmcts.search import solver
from jmcts.search.expansion import is_leaf_added, write_leaf
from jmcts.search.spec import Leaf, LeafEvaluation, SearchContext, SearchSpec, Transition
from jmcts.search.tree_policy import create_tree_policy
from jmcts.search.tree_view import TreeView
from jmcts.utils import running_means
from jmcts.utils.pytrees import select_pytree


class _AffineMap(NamedTuple):
    """Maps the return that a node receives to that of the edge above it: `offset + scale * x`."""

    offset: Array  # [P]
    scale: Array  # []


def backpropagate(
    backend: Backend,
    spec: SearchSpec,
    tree: TreeView,
    context: SearchContext,
    leaf: Leaf,
    transition: Transition,
    evaluation: LeafEvaluation,
) -> TreeView:
    """Stores a leaf if it is new, and adds its return to every node and edge above it.

    Args:
        backend: Executes the update.
        spec: The search.
        tree: One tree.
        context: That tree's context.
        leaf: From selection.
        transition: From expansion.
        evaluation: From evaluation.

    Returns:
        The updated tree.
    """
    tables, leaf_value = write_leaf(backend, spec, tree.tables, leaf, transition, evaluation)
    updates: list[PathUpdate] = []
    if spec.max_return is not None:
        is_proof = is_leaf_added(tables, leaf) & evaluation.terminal
        updates.append(solver.propagate_proof(is_proof, len(leaf_value), spec.max_return))
    updates.append(_propagate_return(spec, tree, leaf_value))
    tables, (negated_low, high) = backend.update_path(
        tables,
        create_tree_policy(spec, tree, context),
        jnp.where(leaf.is_active, leaf.node, NONE),
        NONE,
        updates,
        follows_descent=spec.workers.count == 1,
    )
    low = jnp.minimum(tree.low, -negated_low)
    tree = tree._replace(tables=tables, low=low, high=jnp.maximum(tree.high, high))
    return tree.set_status_flag(Status.ROLLOUT_CUT, evaluation.truncated & leaf.is_active)


def _propagate_return(spec: SearchSpec, tree: TreeView, leaf_value: Array) -> PathUpdate:
    recurrence = Recurrence(
        message=leaf_value,
        read_link=_read_return_map,
        propagate=_apply_map,
        compose=lambda lower, upper: _AffineMap(
            _apply_map(upper, lower.offset), upper.scale * lower.scale
        ),
        identity=_AffineMap(jnp.float32(0), jnp.float32(1)),
    )
    return PathUpdate(functools.partial(_add_return, spec, tree), recurrence)


def _apply_map(affine_map: _AffineMap, value: Array) -> Array:
    return affine_map.offset + affine_map.scale * value


def _read_return_map(node: Node) -> _AffineMap:
    edge_map = _AffineMap(node.read("reward"), node.read("discount"))
    is_solved = node.read("solved")
    if is_solved is None:
        return edge_map
    # An exact value replaces the return. With a scale of 0, a NaN still reaches the root.
    exact_map = _AffineMap(_apply_map(edge_map, node.read("value")), jnp.float32(0))
    return select_pytree(is_solved, exact_map, edge_map)


def _add_return(spec: SearchSpec, tree: TreeView, step: PathStep, edge_return: Array) -> NodeUpdate:
    """Adds `edge_return` [P], which at the leaf is its evaluation, to one node and its edge."""
    can_drift = spec.resumes or spec.num_simulations > running_means.MAX_PLAIN_COUNT
    update_mean = running_means.update_mean_dithered if can_drift else running_means.update_mean
    node = step.node
    player = node.read("player")

    visits = step.read_edge("visits") + 1
    weight = visits if tree.seed_visits is None else visits + tree.seed_visits.astype(np.int32)
    q = update_mean(step.read_edge("q"), take_entry(edge_return, player), weight)

    value = node.read("value")
    node_return = edge_return
    if spec.max_return is not None:
        node_return = jnp.where(node.read("solved"), value + 0 * edge_return, edge_return)
    samples = node.read("samples") + 1
    node_values = {"value": update_mean(value, node_return, samples), "samples": samples}

    # The returns of the path's other edges are left out, so that the levels stay independent.
    has_edge = step.action != NONE
    low = jnp.where(has_edge, jnp.minimum(tree.low, edge_return), tree.low)
    high = jnp.where(has_edge, jnp.maximum(tree.high, edge_return), tree.high)
    for name, entry in get_return_range(low, high, player)._asdict().items():
        if node.tables.has_table(name):
            node_values[name] = entry
    summary = jnp.stack([-edge_return, edge_return])
    return NodeUpdate(node_values, {"q": q, "visits": visits}, summary)
