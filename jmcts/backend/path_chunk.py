"""Consecutive levels of a path, which the lockstep backend reads, updates and writes at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.base import Choice, Node, NodeUpdate, PathStep, PathUpdate, TreePolicy
from jmcts.backend.packed_tables import PackedTables
from jmcts.backend.packing import materialize
from jmcts.backend.recurrence import compute_messages
from jmcts.backend.scalarization import join_arrays, scalarize, split_arrays
from jmcts.backend.tables import NONE, Columns, Tables
from jmcts.utils.pytrees import PyTree, select_pytree

# With at most this many actions, a rule as scalar code is one kernel, and compiles faster.
_MAX_SPLIT_ACTIONS = 9


class UpdateProgress(NamedTuple):
    """The state of a `PathUpdate` on arrival at a node."""

    message: PyTree
    is_running: Array  # []


class PathChunk(NamedTuple):
    """K levels of one path, from the lowest. Levels above the root are padding.

    Attributes:
        tables: The tables, as they were when the chunk was read.
        nodes: The node at each level, or `NONE` for padding, shape [K].
        actions: The path's action at each level, or `NONE` at its leaf, shape [K].
        rows: The nodes' current rows, split as by `split_arrays`. Padding repeats the root.
        changed_names: The tables in which those differ from `tables`.
    """

    tables: PackedTables
    nodes: Array
    actions: Array
    rows: Columns
    changed_names: frozenset[str] = frozenset()

    def replay_descent(self) -> "PathChunk":
        """Returns the chunk with the `child_values` that a descent writes on its way down."""
        parents = self.rows["parent"]

        def read_choice(node: Array) -> Choice:
            return split_arrays(self.tables.read("choice", jnp.maximum(node, 0)))

        choices = jax.vmap(read_choice)(parents)
        was_entered = (parents != NONE) & (choices.child == self.nodes)
        return self._merge_update(NodeUpdate(choices.child_values, {}), was_entered)

    def apply_update(
        self, update: PathUpdate, progress: UpdateProgress
    ) -> tuple["PathChunk", UpdateProgress, PyTree]:
        """Updates all levels.

        Args:
            update: The update.
            progress: Its state at the lowest level.

        Returns:
            The updated chunk, the state for the next chunk, and the maxima of the summaries.
        """
        recurrence = update.recurrence
        indices = jnp.maximum(self.nodes, 0)

        def read_link(index: Array, row: Columns) -> PyTree:
            return recurrence.read_link(Node(self.tables, index, row))

        def apply(index: Array, row: Columns, action: Array, message: PyTree) -> NodeUpdate:
            node = Node(self.tables, index, row)
            return update.apply(PathStep(node, action, read_edge=node.read), message)

        links = jax.vmap(scalarize(read_link))(indices, self.rows)
        messages = compute_messages(recurrence, links, progress.message)
        received = jax.tree.map(lambda x: x[:-1], messages)
        node_updates = jax.vmap(scalarize(apply))(indices, self.rows, self.actions, received)

        is_active = self.nodes != NONE
        is_running = progress.is_running
        if node_updates.is_continuing is not None:
            levels = lax.iota(np.int32, len(indices))
            last_level = jnp.where(node_updates.is_continuing, len(levels), levels).min()
            is_active &= is_running & (levels <= last_level)
            is_running &= last_level == len(levels)

        has_edge = is_active & (self.actions != NONE)
        summary = jax.tree.map(
            lambda x: select_pytree(has_edge, x, -np.inf).max(0), node_updates.summary
        )
        progress = UpdateProgress(jax.tree.map(lambda x: x[-1], messages), is_running)
        return self._merge_update(node_updates, is_active), progress, summary

    def refresh_caches(self, policy: TreePolicy) -> "PathChunk":
        """Recomputes `choice` and `frontier` at each level.

        Args:
            policy: The tree policy.

        Returns:
            The updated chunk.
        """
        nodes = self.nodes
        # Without the barrier, XLA spends seconds on fusing the updates into the rule's reductions.
        changed = {name: self.rows[name] for name in sorted(self.changed_names)}
        rows = self.rows | lax.optimization_barrier(changed)
        evaluate = jax.vmap(functools.partial(evaluate_policy, policy, self.tables))
        choices, is_leaf = evaluate(jnp.maximum(nodes, 0), rows)
        stored = jax.vmap(functools.partial(read_frontier, self.tables))(choices.child)
        choices, is_leaf, stored = jax.vmap(materialize)((choices, is_leaf, stored))

        # Where the chosen child is the level below, its stored frontier is out of date. A run of
        # such levels shares the frontier of the level below the run.
        stays_on_path = (choices.child == shift_up(nodes, NONE)) & (choices.child != NONE)
        inherits = stays_on_path & ~shift_up(is_leaf, False) & ~is_leaf
        frontiers = jnp.where(stays_on_path | (stored == NONE), nodes, stored)
        frontiers = jnp.where(is_leaf, NONE, frontiers)
        frontiers = _fill_forward(frontiers, inherits)
        rows |= {"choice": choices, "frontier": frontiers}
        return self._replace(rows=rows, changed_names=self.changed_names | {"choice", "frontier"})

    def write_back(self) -> PackedTables:
        """Returns the tables with the chunk's changes."""
        return self.tables.write_rows(self.nodes, self.rows, set(self.changed_names))

    def get_next_step(self) -> tuple[Array, Array]:
        """Returns the node above the chunk, or `NONE`, and the path's action there."""
        return self.rows["parent"][-1], self.rows["action"][-1]

    def _merge_update(self, updates: NodeUpdate, is_active: Array) -> "PathChunk":
        def merge(row: Columns, update: NodeUpdate, action: Array, is_active: Array) -> Columns:
            merged = {
                name: jnp.where(is_active, value, row[name])
                for name, value in update.node_values.items()
            }
            for name, value in update.edge_values.items():
                is_taken = is_active & (lax.iota(np.int32, len(row[name])) == action)
                merged[name] = jnp.where(is_taken, value, row[name])
            return merged

        values = jax.vmap(scalarize(merge))(self.rows, updates, self.actions, is_active)
        return self._replace(
            rows=self.rows | values, changed_names=self.changed_names | set(values)
        )


def read_chunk(tables: PackedTables, node: Array, action: Array) -> PathChunk:
    """Reads the levels from one node upwards.

    Args:
        tables: The tables of one tree.
        node: The lowest node, or `NONE` for a chunk that is all padding, shape [].
        action: The path's action at that node, shape [].

    Returns:
        As many levels as the table `ancestors` holds.
    """
    nodes = jnp.where(node == NONE, NONE, tables.read("ancestors", jnp.maximum(node, 0)))
    nodes = lax.optimization_barrier(nodes)
    rows = tables.read_rows("parent", jnp.maximum(nodes, 0))
    # Each node stores the action that leads to it, which is the path's action one level up.
    return PathChunk(tables, nodes, shift_up(rows["action"], action), rows)


def evaluate_policy(
    policy: TreePolicy, tables: Tables, index: ArrayLike, row: Columns
) -> tuple[Choice, Array]:
    """Applies a tree policy to one node.

    Args:
        policy: The policy.
        tables: The tables of one tree.
        index: The node, shape [].
        row: Those of its entries that are loaded, split or not.

    Returns:
        The node's choice, split as by `split_arrays`, and whether it is a leaf.
    """

    def evaluate(row: Columns) -> tuple[Choice, Array]:
        node = Node(tables, index, row)
        return policy.choose(node), policy.is_leaf(node)

    return split_arrays(join_arrays(scalarize(evaluate, _MAX_SPLIT_ACTIONS)(row)))


def read_frontier(tables: Tables, node: Array) -> Array:
    """Reads the table `frontier`.

    Args:
        tables: The tables of one tree.
        node: A node or `NONE`, shape [].

    Returns:
        The node's entry, or `NONE` if `node` is `NONE`.
    """
    return jnp.where(node == NONE, NONE, tables.read("frontier", jnp.maximum(node, 0)))


def shift_up(values: Array, lowest: ArrayLike) -> Array:
    """Moves the value of each level one level towards the root.

    Args:
        values: Shape [K].
        lowest: The new value of the first level, shape [].

    Returns:
        The shifted values, shape [K].
    """
    is_first = lax.iota(np.int32, len(values)) == 0
    shifted = lax.pad(values, np.zeros((), values.dtype), [(1, -1, 0)])
    return jnp.where(is_first, jnp.asarray(lowest, values.dtype), shifted)


def _fill_forward(nodes: Array, is_missing: Array) -> Array:
    """Replaces each missing entry of `nodes` [K] by the nearest lower one that is not missing."""
    missing = np.int32(NONE - 1)
    nodes = jnp.where(is_missing, missing, nodes)
    distance = 1
    while distance < len(nodes):
        lower = lax.pad(nodes, missing, [(distance, -distance, 0)])
        nodes = jnp.where(nodes == missing, lower, nodes)
        distance *= 2
    return nodes
