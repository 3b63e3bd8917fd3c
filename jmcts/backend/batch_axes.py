"""The batch axes of a search, and vectorisation over them."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax import lax

from jmcts.backend.base import Function
from jmcts.utils.pytrees import PyTree


class BatchAxis(NamedTuple):
    """One batch axis. All of a search's inputs have it, but only some leaves of its specification.

    Attributes:
        size: The length of the axis.
        varies: For each leaf of the specification, whether it has the axis.
        name: The `axis_name` of `jax.vmap`, if the search has a collective over it.
    """

    size: int
    varies: tuple[bool, ...]
    name: Hashable | None = None


@dataclasses.dataclass(frozen=True)
class BatchedBackend:
    """The part of `Backend` that is the same on every platform.

    Attributes:
        axes: The batch axes, from the outermost.
    """

    axes: tuple[BatchAxis, ...]

    def vectorize(self, function: Function, *, inner_axes: int = 0) -> Function:
        """See `Backend`."""
        outer_axes = self.axes[: len(self.axes) - inner_axes]
        return functools.reduce(_vectorize_axis, reversed(outer_axes), function)

    def map_leaves(self, function: Function) -> Function:
        """See `Backend`."""
        return lambda spec, *args: jax.vmap(functools.partial(function, spec))(*args)

    def broadcast_to_batch(self, values: PyTree) -> PyTree:
        """See `Backend`."""
        sizes = tuple(axis.size for axis in self.axes)
        return jax.tree.map(lambda value: lax.broadcast(value, sizes), values)


def _vectorize_axis(function: Function, axis: BatchAxis) -> Function:
    def vectorized(spec: PyTree, *args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(spec)
        return jax.vmap(
            lambda leaves, args: function(jax.tree.unflatten(structure, leaves), *args),
            in_axes=([0 if varies else None for varies in axis.varies], 0),
            axis_name=axis.name,
            axis_size=axis.size,
        )(leaves, args)

    return vectorized
