"""mctx's Q-transforms, `(tree, node_index) -> [A]`, and the adapter that lets a rule call one."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts.core.tree import Edges
from jmcts.mctx_compat.types import Tree
from jmcts.strategies.rules.gumbel import CompletedQ
from jmcts.strategies.rules.puct import normalize_q_by_siblings

QTransform: TypeAlias = Callable[[Tree, Array], Array]

# The tables of mctx's tree whose row for one node can be computed from that node's edges.
_ROW_GETTERS: dict[str, Callable[[Edges], Array]] = {
    "children_visits": lambda edges: edges.visits,
    "children_prior_logits": lambda edges: jnp.log(edges.prior),
    "node_visits": lambda edges: edges.visits.sum() + 1,
    "node_values": lambda edges: edges.value,
    "raw_values": lambda edges: edges.estimate,
}


class _SingleRowTable:
    """A proxy for a table of mctx's tree, of which only the row `node_index` exists."""

    def __init__(self, name: str, node_index: Array, row: Array) -> None:
        self._name = name
        self._node_index = node_index
        self._row = row

    def __getitem__(self, index: object) -> Array:
        node_index, *row_indices = index if isinstance(index, tuple) else (index,)
        # The index may be traced, so it is compared by identity.
        if node_index is not self._node_index:
            raise NotImplementedError(f"qtransform can read tree.{self._name} at node_index only")
        return self._row[tuple(row_indices)]


class _SingleNodeTree:
    """A proxy for mctx's tree during a search, when a transform can see only one node."""

    ROOT_INDEX = Tree.ROOT_INDEX
    NO_PARENT = Tree.NO_PARENT
    UNVISITED = Tree.UNVISITED

    def __init__(self, edges: Edges, num_simulations: int, is_root: bool) -> None:
        self.edges = edges
        self.node_index = jnp.int32(Tree.ROOT_INDEX if is_root else Tree.ROOT_INDEX + 1)
        self.num_simulations = num_simulations
        self.num_actions = edges.q.size

    def qvalues(self, index: object) -> Array:
        return _SingleRowTable("qvalues", self.node_index, self.edges.q)[index]

    def __getattr__(self, name: str) -> _SingleRowTable:
        if name not in _ROW_GETTERS:
            raise NotImplementedError(
                f"qtransform reads tree.{name}; it can read qvalues and {', '.join(_ROW_GETTERS)}"
            )
        return _SingleRowTable(name, self.node_index, _ROW_GETTERS[name](self.edges))


def adapt_qtransform(
    qtransform: QTransform, num_simulations: int, *, is_root: bool
) -> Callable[[Edges], Array]:
    """Adapts an mctx Q-transform to the `transform` option of a jmcts rule.

    Args:
        qtransform: A function of `(tree, node_index)`.
        num_simulations: The value of `tree.num_simulations`.
        is_root: Whether `node_index` is `ROOT_INDEX`. It is 1 for every other node.

    Returns:
        A function from one node's edges to the transformed Q values, shape [A]. It raises
        `NotImplementedError` if `qtransform` reads another node, or a table that edges lack.
    """

    def transform(edges: Edges) -> Array:
        tree = _SingleNodeTree(edges, num_simulations, is_root)
        # The proxy is not a pytree, so it cannot pass through `jax.jit`.
        is_jitted = isinstance(_unwrap_partial(qtransform), jax.stages.Wrapped)
        with jax.disable_jit() if is_jitted else contextlib.nullcontext():
            return qtransform(cast(Tree, tree), tree.node_index)

    return transform


def is_built_in(qtransform: QTransform) -> bool:
    """Tests whether a Q-transform is one of this module's, with any options.

    Args:
        qtransform: A function of `(tree, node_index)`.

    Returns:
        Whether it is.
    """
    return getattr(_unwrap_partial(qtransform), "__module__", None) == __name__


def _unwrap_partial(function: QTransform) -> QTransform:
    return _unwrap_partial(function.func) if isinstance(function, functools.partial) else function


def _get_edges(tree: Tree | _SingleNodeTree, node_index: ArrayLike) -> Edges:
    if isinstance(tree, _SingleNodeTree) and node_index is tree.node_index:
        return tree.edges
    visits = tree.children_visits[node_index]
    return Edges(
        q=tree.qvalues(node_index),
        visits=visits,
        known=visits > 0,
        prior=jax.nn.softmax(tree.children_prior_logits[node_index]),
        legal=jnp.ones(visits.shape, bool),
        value=tree.node_values[node_index],
        estimate=tree.raw_values[node_index],
        spread=jnp.float32(0),
    )


def qtransform_by_min_max(
    tree: Tree, node_index: ArrayLike, *, min_value: float | Array, max_value: float | Array
) -> Array:
    """Normalizes a node's Q values by known bounds.

    Args:
        tree: One tree, with no batch axis.
        node_index: The node's index, shape [].
        min_value: The Q that maps to 0, shape [].
        max_value: The Q that maps to 1, shape [].

    Returns:
        Normalized Q values, shape [A]. They are 0 for unvisited actions.
    """
    edges = _get_edges(tree, node_index)
    return jnp.where(edges.known, edges.q - min_value, 0) / (max_value - min_value)


def qtransform_by_parent_and_siblings(
    tree: Tree, node_index: ArrayLike, *, epsilon: float = 1e-8
) -> Array:
    """Normalizes a node's Q values by the range of its value and its visited actions' Q values.

    Args:
        tree: One tree, with no batch axis.
        node_index: The node's index, shape [].
        epsilon: The lower bound of the range.

    Returns:
        Values in [0, 1], shape [A]. They are 0 for unvisited actions.
    """
    return normalize_q_by_siblings(_get_edges(tree, node_index), epsilon)


def qtransform_completed_by_mix_value(
    tree: Tree,
    node_index: ArrayLike,
    *,
    value_scale: float = 0.1,
    maxvisit_init: float = 50.0,
    rescale_values: bool = True,
    use_mixed_value: bool = True,
    epsilon: float = 1e-8,
) -> Array:
    """Completes a node's Q values and scales them by its visit counts. See `jmcts.CompletedQ`.

    Args:
        tree: One tree, with no batch axis.
        node_index: The node's index, shape [].
        value_scale: The weight of Q.
        maxvisit_init: The offset that is added to the largest visit count.
        rescale_values: Whether Q is first normalized by its range.
        use_mixed_value: Whether an unvisited action gets the mixed value, or the raw value.
        epsilon: The lower bound of the range.

    Returns:
        The term that Gumbel MuZero adds to the logits, shape [A].

    Raises:
        ValueError: If `value_scale` or `maxvisit_init` is negative or not finite.
    """
    transform = CompletedQ(
        scale=value_scale,
        visit_offset=maxvisit_init,
        epsilon=epsilon,
        mix=use_mixed_value,
        rescale=rescale_values,
    )
    return transform(_get_edges(tree, node_index))
