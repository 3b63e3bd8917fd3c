"""The accelerator backend: all trees advance together, and a path is updated in parallel.

On an accelerator a small kernel costs its launch, and each iteration of a data-dependent loop
waits for the host. So this backend has no loop over the levels of a tree. It keeps three more
tables, which `update_path` refreshes:

- `choice`: the node's `Choice`, which changes only when its statistics do.
- `frontier`: the last node at which a descent through this one chooses an action, or `NONE` if
  descents end on entering it. A whole descent is one lookup.
- `ancestors`: the node itself and its nearest ancestors, `chunk_size` in all, padded with `NONE`.
  That many levels of a path are one gather, and their update is one scatter.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.base import Carry, Choice, Function, Node, PathUpdate, TreePolicy
from jmcts.backend.batch_axes import BatchedBackend
from jmcts.backend.loops import is_true_in_any_tree
from jmcts.backend.packed_tables import PackedTables
from jmcts.backend.packing import materialize, pack_words, unpack_words
from jmcts.backend.path_chunk import (
    UpdateProgress,
    evaluate_policy,
    read_chunk,
    read_frontier,
    shift_up,
)
from jmcts.backend.scalarization import join_arrays, split_arrays
from jmcts.backend.tables import NONE, ROOT, Columns, Tables, Write
from jmcts.utils.pytrees import PyTree, select_pytree


class _PathCursor(NamedTuple):
    """The part of a path that is still to be updated."""

    node: Array  # [] its lowest node, or NONE if there is none
    action: Array  # [] the path's action at that node
    progresses: list[UpdateProgress]  # of each update
    summary: PyTree  # of the part that is finished


@dataclasses.dataclass(frozen=True)
class LockstepBackend(BatchedBackend):
    """Implements `Backend` with vectorised operations on packed tables.

    Attributes:
        chunk_size: How many levels of a path are updated at once.
        is_single_chunk: Whether no path can be longer than that, so that no loop is needed.
        peels_first_chunk: Whether the first chunk precedes the loop. That saves one test of the
            loop's condition, and doubles the code.
    """

    chunk_size: int
    is_single_chunk: bool
    peels_first_chunk: bool

    def map_trees(self, phase: Function) -> Function:
        """See `Backend`."""
        return self.vectorize(phase)

    def run_rounds(
        self,
        round_count: ArrayLike,
        start: Callable[[Carry], PyTree],
        run_round: Callable[[Array, PyTree], PyTree],
        trees: Carry,
    ) -> Carry:
        """See `Backend`."""
        return lax.fori_loop(0, round_count, run_round, start(trees))[0]

    def create_tables(self, cold: Columns, hot: Columns, placeholder_choice: Choice) -> Tables:
        """See `Backend`."""

        def fill_table(fill_value: PyTree) -> PyTree:
            return jax.tree.map(lambda x: lax.broadcast(x, (len(hot["parent"]),)), fill_value)

        # A chunk loads the tables from `parent` on.
        return PackedTables.from_columns(
            {**cold, "ancestors": fill_table(np.full(self.chunk_size, NONE))}
            | {"parent": hot["parent"], **hot}
            | {"choice": fill_table(placeholder_choice), "frontier": fill_table(NONE)}
        )

    def resume_tables(self, tables: Tables, policy: TreePolicy, size: Array) -> Tables:
        """See `Backend`. The earlier search may have had another rule, so caches are rebuilt."""
        indices = jnp.arange(tables.scratch_index + 1, dtype=np.int32)
        nodes = jnp.where(indices < size, indices, NONE)

        def evaluate(node: Array) -> tuple[Choice, Array]:
            return join_arrays(evaluate_policy(policy, tables, jnp.maximum(node, 0), {}))

        choices, is_leaf = jax.vmap(evaluate)(nodes)
        caches = {
            "choice": choices,
            "frontier": _compute_frontiers(choices.child, is_leaf | (nodes == NONE)),
            "ancestors": _compute_ancestors(tables.to_columns()["parent"], self.chunk_size),
        }
        return tables.write(Write(nodes, caches))

    def write_node(self, tables: Tables, node: Write, *others: Write) -> Tables:
        """See `Backend`."""
        parent = node.values["parent"]
        above = jnp.where(parent == NONE, NONE, tables.read("ancestors", jnp.maximum(parent, 0)))
        ancestors = shift_up(above, node.node)
        return tables.write(node._replace(values={**node.values, "ancestors": ancestors}), *others)

    def descend(
        self,
        tables: Tables,
        policy: TreePolicy,
        choose_root: Callable[[Node], Choice] | None,
        is_active: Array,
    ) -> tuple[Tables, Array, Choice]:
        """See `Backend`. The `child_values` along the path are written by the next update."""
        root_policy = policy._replace(choose=choose_root or policy.choose)
        root_choice, _ = join_arrays(evaluate_policy(root_policy, tables, ROOT, {}))
        if root_choice.child_values:
            root_choice = materialize(root_choice)
            tables = tables.write(Write(ROOT, {"choice": root_choice}))
        frontier = read_frontier(tables, root_choice.child)
        node = jnp.maximum(frontier, ROOT)
        choice = select_pytree(frontier == NONE, root_choice, tables.read("choice", node))
        return tables, node, choice

    def read_state(self, tables: Tables, node: Array, values: Carry) -> tuple[PyTree, Carry]:
        """See `Backend`. Only a data dependency orders kernels, so `values` is packed with it."""
        node, values = materialize((node, values))
        return materialize((tables.read("state", node), values))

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

        def update_chunk(tables: Tables, cursor: _PathCursor) -> tuple[Tables, _PathCursor]:
            chunk = read_chunk(cast(PackedTables, tables), cursor.node, cursor.action)
            if follows_descent and policy.placeholder_choice.child_values:
                chunk = chunk.replay_descent()
            progresses = []
            for update, progress in zip(updates, cursor.progresses, strict=True):
                chunk, progress, summary = chunk.apply_update(update, progress)
                progresses.append(progress)
            if cursor.summary is not None:
                summary = jax.tree.map(jnp.maximum, cursor.summary, summary)
            next_cursor = _PathCursor(*chunk.get_next_step(), progresses, summary)
            return chunk.refresh_caches(policy).write_back(), next_cursor

        progresses = [
            UpdateProgress(split_arrays(update.recurrence.message), jnp.asarray(update.is_started))
            for update in updates
        ]
        cursor = _PathCursor(node, jnp.asarray(action), progresses, summary=None)
        if self.is_single_chunk or self.peels_first_chunk:
            tables, cursor = update_chunk(tables, cursor)
        else:
            shapes = jax.eval_shape(update_chunk, tables, cursor)[1].summary
            summary = jax.tree.map(lambda x: jnp.full(x.shape, -jnp.inf, x.dtype), shapes)
            cursor = cursor._replace(summary=summary)
        if not self.is_single_chunk:
            tables, cursor = _finish_path(update_chunk, tables, cursor)
        return tables, join_arrays(cursor.summary)


def _finish_path(
    update_chunk: Callable[[Tables, _PathCursor], tuple[Tables, _PathCursor]],
    tables: Tables,
    cursor: _PathCursor,
) -> tuple[Tables, _PathCursor]:
    """Loops until every tree's cursor is past its root. Packed, the cursor costs one kernel."""

    def is_unfinished(carry: tuple[Tables, Array]) -> Array:
        return is_true_in_any_tree(unpack_words(carry[1], cursor).node != NONE)

    def take_step(carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
        tables, next_cursor = update_chunk(carry[0], unpack_words(carry[1], cursor))
        return tables, pack_words(next_cursor)

    tables, words = lax.while_loop(is_unfinished, take_step, (tables, pack_words(cursor)))
    return tables, unpack_words(words, cursor)


def _compute_frontiers(children: Array, is_leaf: Array) -> Array:
    """By pointer doubling: each pass doubles the levels between a node and its entry [N]."""
    is_last = is_leaf | (children == NONE) | is_leaf[children]
    start = jnp.where(is_last, jnp.arange(len(children), dtype=np.int32), children)
    frontiers = lax.fori_loop(0, len(children).bit_length(), lambda _, nodes: nodes[nodes], start)
    return jnp.where(is_leaf, NONE, frontiers)


def _compute_ancestors(parents: Array, count: int) -> Array:
    """Returns each node and its nearest ancestors [N, count]. Each pass doubles their number."""
    ancestors = jnp.arange(len(parents), dtype=np.int32)[:, None]
    next_ancestors = parents
    while ancestors.shape[1] < count:
        is_missing = next_ancestors == NONE
        further = jnp.where(is_missing[:, None], NONE, ancestors[next_ancestors])
        ancestors = jnp.concatenate([ancestors, further], axis=1)
        next_ancestors = jnp.where(is_missing, NONE, next_ancestors[next_ancestors])
    return ancestors[:, :count]
