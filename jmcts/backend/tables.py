"""The node tables of one tree, as the search reads and writes them.

A table has one row for each node. The last row is a scratch row: it receives the writes that
must have no effect, which is cheaper than a branch.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.fusion import isolate_access
from jmcts.utils.pytrees import PyTree

ROOT = np.int32(0)
NONE = np.int32(-1)

Columns = dict[str, PyTree]
"""Values by table name."""


class Write(NamedTuple):
    """New values for one node.

    Attributes:
        node: The row to write, shape []. `NONE` discards the write.
        values: The new value in each named table.
        cell: If given, the index along each table's second axis, shape [].
    """

    node: ArrayLike
    values: Mapping[str, PyTree]
    cell: ArrayLike | None = None


class Tables(Protocol):
    """Named tables in a layout that a backend has chosen. Implementations are pytrees."""

    @property
    def scratch_index(self) -> np.int32:
        """The index of the last row, which equals the tree's capacity."""

    def has_table(self, name: str) -> bool:
        """Tests whether a table exists.

        Args:
            name: The table's name.

        Returns:
            Whether it does.
        """

    def read(self, name: str, node: ArrayLike, cell: ArrayLike | None = None) -> PyTree:
        """Reads one row or cell.

        Args:
            name: The table.
            node: An index in bounds, shape [].
            cell: An index in bounds along the second axis, shape [].

        Returns:
            `table[node]` or `table[node, cell]`.
        """

    def write(self, *writes: Write) -> Self:
        """Applies writes.

        Args:
            *writes: They must not overlap outside the scratch row.

        Returns:
            The updated tables.
        """

    def to_columns(self) -> Columns:
        """Returns each table as a plain array of shape [N, ...], or a pytree of them."""


class ArrayTables(NamedTuple):
    """One array for each table, which a CPU updates in place.

    XLA copies an array unless it can prove that the old value is dead before a write, and a copy
    makes each simulation cost as much as the whole tree. Two rules avoid that: mask the index of
    a write, never the array; and within one loop body, write first and read afterwards.

    Attributes:
        columns: The tables, each of shape [*batch, N, ...].
        batch_index: The index of this tree along each of the `batch` axes.
    """

    columns: Columns
    batch_index: tuple[Array, ...] = ()

    @property
    def scratch_index(self) -> np.int32:
        """See `Tables`."""
        return np.int32(self.columns["parent"].shape[-1] - 1)

    def has_table(self, name: str) -> bool:
        """See `Tables`."""
        return name in self.columns

    def read(self, name: str, node: ArrayLike, cell: ArrayLike | None = None) -> PyTree:
        """See `Tables`."""
        return read_at(self.columns[name], *self._get_index(node, cell))

    def write(self, *writes: Write) -> "ArrayTables":
        """See `Tables`."""
        columns = dict(self.columns)
        for node, values, cell in writes:
            # As an unsigned integer, `NONE` is larger than any index.
            row = lax.min(jnp.asarray(node).astype(np.uint32), np.uint32(self.scratch_index))
            for name, value in values.items():
                columns[name] = write_at(columns[name], value, *self._get_index(row, cell))
        return self._replace(columns=columns)

    def to_columns(self) -> Columns:
        """See `Tables`."""
        return self.columns

    def _get_index(self, node: ArrayLike, cell: ArrayLike | None) -> tuple[ArrayLike, ...]:
        return (*self.batch_index, node) if cell is None else (*self.batch_index, node, cell)


def read_at(arrays: PyTree, *index: ArrayLike) -> PyTree:
    """Reads `array[*index]` of each array, in a form that can be part of a CPU kernel.

    Args:
        arrays: A pytree of arrays.
        *index: Scalar indices along the leading axes, in bounds and not negative.

    Returns:
        A pytree of the same structure.
    """

    def read_array(array: Array) -> Array:
        start = _get_start_indices(array, index)
        sizes = (1,) * len(index) + array.shape[len(index) :]
        block = isolate_access(
            lambda x: lax.dynamic_slice(x, start, sizes, allow_negative_indices=False), array
        )
        return lax.squeeze(block, range(len(index)))

    return jax.tree.map(read_array, arrays)


def write_at(arrays: PyTree, values: PyTree, *index: ArrayLike) -> PyTree:
    """Sets `array[*index]` of each array, in a form that can be part of a CPU kernel.

    Args:
        arrays: A pytree of arrays.
        values: A pytree of the same structure, which is cast to the arrays' dtypes.
        *index: Scalar indices along the leading axes, in bounds and not negative.

    Returns:
        The updated arrays.
    """

    def write_array(array: Array, value: ArrayLike) -> Array:
        start = _get_start_indices(array, index)
        block = lax.expand_dims(jnp.asarray(value, array.dtype), range(len(index)))
        return isolate_access(
            lambda x: lax.dynamic_update_slice(x, block, start, allow_negative_indices=False), array
        )

    return jax.tree.map(write_array, arrays, values)


def _get_start_indices(array: Array, index: tuple[ArrayLike, ...]) -> list[ArrayLike]:
    start: list[ArrayLike] = [lax.convert_element_type(i, np.int32) for i in index]
    return start + [np.int32(0)] * (array.ndim - len(start))
