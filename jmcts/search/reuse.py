"""Keeps a tree from one search for the next."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.sharding import keep_sharding
from jmcts.backend.tables import NONE, ROOT
from jmcts.core.env import State
from jmcts.core.tree import Nodes, Tree, get_fill_values
from jmcts.search.chance import compute_fingerprint
from jmcts.utils.pytrees import PyTree, compare_pytrees, select_pytree
from jmcts.utils.validation import cast_like, require_same_shapes, validate_array

# The same step, compiled twice, can round differently.
_STATE_TOLERANCE = 2.0**-20


@jax.jit
def advance(tree: Tree, action: ArrayLike, state: State) -> Tree:
    """Extracts the subtree below a move, to pass to the next search as `tree=`.

    Call it once for each move played, by any player.

    Args:
        tree: A search's `result.tree`, or a batch of them.
        action: The move, shape [] or [B].
        state: The state that it led to, or a batch of them.

    Returns:
        A tree of the same capacity. It is empty if the search never reached `state` by `action`,
        as when a new episode has begun.

    Raises:
        TypeError, ValueError: If the arguments' structures or shapes do not match.
    """
    return map_over_trees(_advance_tree, tree, action, state)


def map_over_trees(
    function: Callable[[Tree, Array, State], Tree], tree: Tree, action: ArrayLike, state: State
) -> Tree:
    """Checks the arguments of a move, and applies a function to each tree.

    Args:
        function: Takes one tree, one action and one state.
        tree: One tree or a batch. An ensemble's trees have one more axis, and share their move.
        action: Shape [] or [B].
        state: One state or a batch.

    Returns:
        The results of `function`, with the axes of `tree`.

    Raises:
        TypeError, ValueError: If the arguments' structures or shapes do not match.
    """
    if not isinstance(tree, Tree):
        raise TypeError(f"tree is a {type(tree).__name__}, expected a search's `result.tree`")
    batch_shape = tree.size.shape[: jnp.ndim(action)]
    action = validate_array("action", action, batch_shape, jnp.int32)
    expected_states = jax.tree.map(
        lambda table: jnp.zeros(batch_shape + table.shape[tree.size.ndim + 1 :], table.dtype),
        tree.nodes.state,
    )
    state = cast_like("state", state, expected_states)
    for _ in range(tree.size.ndim - len(batch_shape)):
        function = jax.vmap(function, (0, None, None))
    for _ in batch_shape:
        function = jax.vmap(function)
    isolated = keep_sharding(lambda _, *move: function(*move), is_batched=bool(batch_shape))
    return isolated(None, tree, action, state)


def _advance_tree(tree: Tree, action: Array, state: State) -> Tree:
    nodes = tree.nodes
    indices = jnp.arange(tree.capacity + 1, dtype=np.int32)
    is_candidate = (indices < tree.size) & (nodes.parent == ROOT) & (nodes.action == action)
    if nodes.outcomes is not None:
        is_candidate &= (nodes.outcomes.fingerprint == compute_fingerprint(state)[None]).all(-1)
    root = jnp.argmax(is_candidate).astype(np.int32)
    is_same_state = compare_pytrees(_take(nodes.state, root), state, tolerance=_STATE_TOLERANCE)
    return extract_subtree(tree, root, is_candidate[root] & is_same_state, state)


def extract_subtree(
    tree: Tree, root: Array, is_found: Array, state: State, legal: Array | None = None
) -> Tree:
    """Moves a node and its descendants to the first rows of one tree, and drops the rest.

    Args:
        tree: One tree.
        root: The index of the new root, shape [].
        is_found: If False, the result is empty, shape [].
        state: Replaces the state of the new root.
        legal: If given, only the subtrees of these actions of the new root are kept, shape [A].

    Returns:
        A tree of the same capacity.
    """
    nodes = tree.nodes
    indices = jnp.arange(tree.capacity + 1, dtype=np.int32)
    parents = nodes.parent
    if legal is not None:
        parents = jnp.where((parents == root) & ~legal[nodes.action], ROOT, parents)
    is_found &= jnp.isfinite(nodes.value[ROOT]).all()
    is_kept = is_found & (indices < tree.size) & _get_descendant_mask(root, parents)

    kept_counts = jnp.cumsum(is_kept, dtype=np.int32)
    size = kept_counts[-1]
    new_indices = jnp.where(is_kept, kept_counts - 1, NONE)
    targets = jnp.where(is_kept, new_indices, tree.capacity)
    old_indices = jnp.zeros_like(indices).at[targets].set(indices)
    moved = _translate_links(_take(nodes, old_indices), new_indices)
    nodes = select_pytree(indices < size, moved, get_fill_values(nodes))
    tree = tree._replace(nodes=nodes, size=size, status=jnp.int32(0))
    return replace_root(tree, state=state, action=NONE, reward=0, discount=1)


def replace_root(tree: Tree, **values: PyTree) -> Tree:
    """Overwrites entries of the root's row.

    Args:
        tree: One tree.
        **values: The new entry for each named table of `Nodes`.

    Returns:
        The updated tree.
    """

    def set_root(table: Array, value: ArrayLike) -> Array:
        row = jnp.broadcast_to(jnp.asarray(value, table.dtype), table.shape[1:])
        return lax.dynamic_update_index_in_dim(table, row, ROOT, 0)

    tables = {name: getattr(tree.nodes, name) for name in values}
    return tree._replace(nodes=tree.nodes._replace(**jax.tree.map(set_root, tables, values)))


def _take(tables: PyTree, indices: ArrayLike) -> PyTree:
    return jax.tree.map(
        lambda table: table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False),
        tables,
    )


def _get_descendant_mask(root: Array, parents: Array) -> Array:
    """By pointer doubling. Parents precede their children, so a walk can stop at `root`'s row."""
    indices = jnp.arange(len(parents), dtype=np.int32)
    ancestors = jnp.where(indices <= root, indices, jnp.maximum(parents, 0)).at[-1].set(0)
    return root == lax.while_loop(lambda a: (a > root).any(), lambda a: _take(a, a), ancestors)


def _translate_links(nodes: Nodes, new_indices: Array) -> Nodes:
    def translate(links: Array) -> Array:
        return jnp.where(links == NONE, NONE, _take(new_indices, jnp.maximum(links, 0)))

    outcomes = nodes.outcomes
    if outcomes is not None:
        outcomes = outcomes._replace(
            siblings=translate(outcomes.siblings), newest_outcome=translate(outcomes.newest_outcome)
        )
    return nodes._replace(
        parent=translate(nodes.parent), child=translate(nodes.child), outcomes=outcomes
    )


def resume_tree(tree: Tree, empty_tree: Tree, state: State) -> Tree:
    """Chooses the tree that a search starts from.

    Args:
        tree: One tree from an earlier search.
        empty_tree: What a new search would start from.
        state: The root of this search.

    Returns:
        `tree` if its root is `state`, and otherwise `empty_tree`.

    Raises:
        TypeError, ValueError: If the two trees have different tables or shapes.
    """
    hint = "; it must come from a search with the same env, kind of evaluator, solver and scheme"
    require_same_shapes("tree", tree, empty_tree, hint=hint)
    is_same_root = (tree.size > 0) & compare_pytrees(_take(tree.nodes.state, ROOT), state)
    return select_pytree(is_same_root, tree._replace(status=empty_tree.status), empty_tree)


def pad_tree(tree: Tree, capacity: int) -> Tree:
    """Adds unused rows to a tree.

    Args:
        tree: One tree, or a batch.
        capacity: The minimum capacity.

    Returns:
        A tree that holds at least `capacity` nodes.
    """
    if capacity <= tree.capacity:
        return tree
    axis = tree.size.ndim

    def pad_table(table: Array, fill_value: Array) -> Array:
        shape = (*table.shape[:axis], capacity - tree.capacity + 1, *table.shape[axis + 1 :])
        without_scratch = lax.slice_in_dim(table, 0, tree.capacity, axis=axis)
        return jnp.concatenate([without_scratch, jnp.broadcast_to(fill_value, shape)], axis)

    return tree._replace(nodes=jax.tree.map(pad_table, tree.nodes, get_fill_values(tree.nodes)))
