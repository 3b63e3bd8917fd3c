"""The CPU backend: one tree at a time, and one node at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jmcts.backend import isolation, sequential
from jmcts.backend.base import (
    Carry,
    Choice,
    Function,
    Node,
    NodeUpdate,
    PathStep,
    PathUpdate,
    TreePolicy,
)
from jmcts.backend.batch_axes import BatchedBackend
from jmcts.backend.fusion import call_as_kernel
from jmcts.backend.tables import NONE, ROOT, ArrayTables, Columns, Tables, Write
from jmcts.utils.pytrees import PyTree


class _Descent(NamedTuple):
    """The last step that a descent has taken."""

    node: Array
    choice: Choice
    is_continuing: Array


class _PendingWrite(NamedTuple):
    """A node's update, which is computed in one loop iteration and written in the next."""

    node: Array  # NONE once the path has ended
    action: Array
    update: NodeUpdate
    message: PyTree  # for the parent


_PathLoopState = tuple[Tables, _PendingWrite, PyTree]


@dataclasses.dataclass(frozen=True)
class CpuBackend(BatchedBackend):
    """Implements `Backend` with scalar loops that update the tables in place.

    Attributes:
        fuse_phases: Whether each tree phase, with its loop over the batch, is one kernel.
        fuse_rounds: Whether the loop over rounds is one kernel.
        vectorizes_leaves: Whether the leaves of one tree are evaluated as a batch. A small model
            runs faster on one state at a time.
        mesh: If given, its devices divide the one batch axis in the tree phases. The compiler
            partitions the rest.
    """

    fuse_phases: bool = False
    fuse_rounds: bool = False
    vectorizes_leaves: bool = False
    mesh: AbstractMesh | None = None

    def map_trees(self, phase: Function) -> Function:
        """See `Backend`."""
        mesh = self.mesh
        if mesh is None:
            return sequential.map_in_place(phase, self.axes, fuse=self.fuse_phases)
        (axis,) = self.axes
        shard_axis = axis._replace(size=axis.size // mesh.size)
        map_shard = sequential.map_in_place(phase, (shard_axis,), fuse=self.fuse_phases)
        return lambda spec, *args: isolation.map_shards(
            map_shard, spec, args, mesh=mesh, shard_axes=mesh.axis_names
        )

    def map_leaves(self, function: Function) -> Function:
        """See `Backend`."""
        if self.vectorizes_leaves:
            return super().map_leaves(function)

        def mapped(spec: PyTree, *args: PyTree) -> PyTree:
            return sequential.scan(lambda _, item: (None, function(spec, *item)), None, args)[1]

        return mapped

    def run_rounds(
        self,
        round_count: ArrayLike,
        start: Callable[[Carry], PyTree],
        run_round: Callable[[Array, PyTree], PyTree],
        trees: Carry,
    ) -> Carry:
        """See `Backend`."""

        def run_loop(trees: Carry) -> tuple[Carry, None]:
            return lax.fori_loop(0, round_count, run_round, start(trees))[0], None

        return (call_as_kernel(run_loop, trees) if self.fuse_rounds else run_loop(trees))[0]

    def create_tables(self, cold: Columns, hot: Columns, placeholder_choice: Choice) -> Tables:
        """See `Backend`."""
        return ArrayTables(cold | hot)

    def resume_tables(self, tables: Tables, policy: TreePolicy, size: Array) -> Tables:
        """See `Backend`. This backend caches nothing."""
        return tables

    def write_node(self, tables: Tables, node: Write, *others: Write) -> Tables:
        """See `Backend`."""
        return tables.write(node, *others)

    def descend(
        self,
        tables: Tables,
        policy: TreePolicy,
        choose_root: Callable[[Node], Choice] | None,
        is_active: Array,
    ) -> tuple[Tables, Array, Choice]:
        """See `Backend`."""

        def take_step(tables: Tables, node: Array, choice: Choice) -> tuple[Tables, _Descent]:
            tables = tables.write(
                Write(jnp.where(is_active, choice.child, NONE), choice.child_values)
            )
            is_leaf = policy.is_leaf(Node(tables, jnp.maximum(choice.child, 0)))
            return tables, _Descent(node, choice, is_active & (choice.child != NONE) & ~is_leaf)

        def enter_child(carry: tuple[Tables, _Descent]) -> tuple[Tables, _Descent]:
            tables, descent = carry
            node = descent.choice.child
            return take_step(tables, node, policy.choose(Node(tables, node)))

        root = jnp.int32(ROOT)
        if choose_root is None:
            start = (
                tables,
                _Descent(root, policy.placeholder_choice._replace(child=root), is_active),
            )
        else:
            start = take_step(tables, root, choose_root(Node(tables, ROOT)))
        tables, descent = lax.while_loop(lambda carry: carry[1].is_continuing, enter_child, start)
        return tables, descent.node, descent.choice

    def read_state(self, tables: Tables, node: Array, values: Carry) -> tuple[PyTree, Carry]:
        """See `Backend`.

        XLA may move a plain read past a write, at the cost of copying the table. It cannot move
        a loop, so the read is in a loop that runs once.
        """
        if self.fuse_phases:  # A phase that is its own kernel only reads the states.
            return tables.read("state", node), values
        negated_node, state = lax.while_loop(
            lambda carry: carry[0] >= 0,
            lambda carry: (~carry[0], tables.read("state", carry[0])),
            (node, jax.tree.map(jnp.zeros_like, tables.read("state", node))),
        )
        is_read = negated_node < 0
        return state, jax.tree.map(lambda x: jnp.where(is_read, x, jnp.zeros_like(x)), values)

    def update_path(
        self,
        tables: Tables,
        policy: TreePolicy,
        node: Array,
        action: ArrayLike,
        updates: Sequence[PathUpdate],
        *,
        follows_descent: bool,
    ) -> tuple[Tables, PyTree]:
        """See `Backend`."""
        for update in updates:
            tables, summary = _apply_to_path(tables, node, jnp.asarray(action), update)
        return tables, summary


def _apply_to_path(
    tables: Tables, first_node: Array, first_action: Array, update: PathUpdate
) -> tuple[Tables, PyTree]:
    recurrence = update.recurrence

    def prepare(tables: Tables, index: Array, action: Array, message: PyTree) -> _PendingWrite:
        node = Node(tables, jnp.maximum(index, 0))
        step = PathStep(node, action, functools.partial(node.read, cell=jnp.maximum(action, 0)))
        sent = recurrence.propagate(recurrence.read_link(node), message)
        return _PendingWrite(index, action, update.apply(step, message), sent)

    def update_node(carry: _PathLoopState) -> _PathLoopState:
        tables, (index, action, node_update, message), summary = carry
        has_edge = action != NONE
        tables = tables.write(
            Write(index, node_update.node_values),
            Write(
                jnp.where(has_edge, index, NONE), node_update.edge_values, jnp.maximum(action, 0)
            ),
        )
        summary = jax.tree.map(
            lambda old, new: jnp.where(has_edge, jnp.maximum(old, new), old),
            summary,
            node_update.summary,
        )
        parent = tables.read("parent", index)
        if node_update.is_continuing is not None:
            parent = jnp.where(node_update.is_continuing, parent, NONE)
        return tables, prepare(tables, parent, tables.read("action", index), message), summary

    first_node = jnp.where(update.is_started, first_node, NONE)
    first = prepare(tables, first_node, first_action, recurrence.message)
    empty_summary = jax.tree.map(lambda x: jnp.full_like(x, -jnp.inf), first.update.summary)
    tables, _, summary = lax.while_loop(
        lambda carry: carry[1].node != NONE, update_node, (tables, first, empty_summary)
    )
    return tables, summary
