"""Selecting between pytrees, comparing them and measuring their size."""

import functools
import math
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Any nest of containers and arrays. Python's type system cannot describe one.
PyTree: TypeAlias = Any


class Shaped(Protocol):
    """An array, or a description of one such as `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""

    @property
    def dtype(self) -> np.dtype:
        """The element type."""


def select_pytree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Selects between two pytrees along their leading axes.

    Args:
        condition: A bool array whose shape is a prefix of each leaf's in `on_true`.
        on_true: The values where `condition` is True.
        on_false: The values elsewhere, with the same structure. Leaves broadcast.

    Returns:
        A pytree with the structure of `on_true`.
    """

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        trailing_axes = range(condition.ndim, jnp.ndim(true_leaf))
        return jnp.where(jnp.expand_dims(condition, trailing_axes), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def compare_pytrees(first: PyTree, second: PyTree, *, tolerance: float = 0) -> Array:
    """Tests two pytrees for equality. NaN equals NaN.

    Args:
        first: A pytree of arrays.
        second: A pytree with the same structure and shapes.
        tolerance: The largest difference between floats that count as equal, relative to the
            largest finite magnitude in their leaf of `first`.

    Returns:
        Whether all leaves are equal, shape [].
    """

    def compare_leaves(left: Array, right: Array) -> Array:
        if not jnp.issubdtype(left.dtype, jnp.floating):
            return (left == right).all()
        max_difference = tolerance * jnp.abs(left).max(initial=0, where=jnp.isfinite(left))
        is_close = (left == right) | (jnp.abs(left - right) <= max_difference)
        return (is_close | (jnp.isnan(left) & jnp.isnan(right))).all()

    comparisons = jax.tree.leaves(jax.tree.map(compare_leaves, first, second))
    return functools.reduce(jnp.logical_and, comparisons, jnp.bool_(True))


def count_bytes(arrays: Iterable[Shaped]) -> int:
    """Computes the memory that some arrays occupy.

    Args:
        arrays: Arrays, or descriptions of arrays.

    Returns:
        Their total size in bytes.
    """
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def remove_weak_types(tree: PyTree) -> PyTree:
    """Gives each leaf a strong dtype, so that it does not change type in a loop's carry.

    Args:
        tree: A pytree of arrays.

    Returns:
        The same values with the same dtypes, none of them weakly typed.
    """
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), tree)


def get_batch_size(tree: PyTree) -> int:
    """Reads the size of a batch.

    Args:
        tree: A pytree whose leaves have shape [B, ...].

    Returns:
        B.
    """
    return len(jax.tree.leaves(tree)[0])
