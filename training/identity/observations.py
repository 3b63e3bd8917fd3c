"""An observation's structure as JSON, from which a network can be traced without its env."""

import collections
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey

import jmcts
from jmcts.utils.pytrees import PyTree


class ObservationLeaf(TypedDict):
    """One array of an observation.

    Attributes:
        path: The kind ("key", "attribute" or "index") and the name of each step from the root.
        dtype: The name of its dtype.
    """

    path: list[list]
    dtype: str


def trace_observation(env: jmcts.Env) -> PyTree:
    """Finds the shapes and dtypes of one observation.

    Args:
        env: The env.

    Returns:
        The observation, with a `jax.ShapeDtypeStruct` for each array.
    """
    return jax.eval_shape(lambda: env.observe(env.init(jax.random.key(0))))


def describe_observation(observation: PyTree) -> list[ObservationLeaf]:
    """Describes an observation's structure.

    Args:
        observation: The result of `trace_observation`.

    Returns:
        Its leaves, in order.
    """

    def describe_step(entry: object) -> list:
        if isinstance(entry, DictKey):
            return ["key", entry.key if isinstance(entry.key, int | str) else str(entry.key)]
        if isinstance(entry, GetAttrKey):
            return ["attribute", entry.name]
        return ["index", jax.tree_util.keystr((entry,), simple=True)]

    return [
        ObservationLeaf(path=list(map(describe_step, path)), dtype=leaf.dtype.name)
        for path, leaf in jax.tree.leaves_with_path(observation)
    ]


def rebuild_observation(
    leaves: Sequence[ObservationLeaf], shapes: Sequence[Sequence[int]]
) -> PyTree:
    """Inverts `describe_observation`, with a named tuple for any class of the user's.

    Args:
        leaves: The result of `describe_observation`.
        shapes: The shape of each leaf.

    Returns:
        The observation, with a `jax.ShapeDtypeStruct` for each array.
    """

    def build_node(entries: list[tuple[list[list], jax.ShapeDtypeStruct]]) -> PyTree:
        first_path, first_array = entries[0]
        if not first_path:
            return first_array
        groups = collections.defaultdict(list)
        for ((_, name), *rest), array in entries:
            groups[name].append((rest, array))
        children = {name: build_node(group) for name, group in groups.items()}
        kind, _ = first_path[0]
        if kind == "key":
            return children
        if kind == "index":
            return tuple(children.values())
        node_class = collections.namedtuple("Observation", children, rename=True)  # type: ignore[misc]
        return node_class(*children.values())

    return build_node(
        [
            (leaf["path"], jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(leaf["dtype"])))
            for leaf, shape in zip(leaves, shapes, strict=True)
        ]
    )
