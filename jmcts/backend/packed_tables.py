"""Node tables that share one array, so that an accelerator writes any of them in one kernel."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jmcts.backend.packing import decode_words, encode_words, is_packable, pack_words, unpack_words
from jmcts.backend.scalarization import split_arrays
from jmcts.backend.tables import Columns, Write, read_at
from jmcts.utils.pytrees import PyTree


class _Field(NamedTuple):
    """The location of one leaf of a table: in `words` if it is packed, else in `arrays`."""

    is_packed: bool
    offset: int
    shape: tuple[int, ...]
    dtype: DTypeLike


class _Table(NamedTuple):
    name: str
    structure: jax.tree_util.PyTreeDef
    fields: tuple[_Field, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTables:
    """Implements `Tables`. The indices of a `Write` may be vectors, to write many nodes at once.

    Attributes:
        words: The packed fields of each node, int32 of shape [N, W].
        arrays: The fields that are not packed, each of shape [N, ...].
        layout: Where each table is.
    """

    words: Array
    arrays: tuple[Array, ...]
    layout: tuple[_Table, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_columns(cls, columns: Columns) -> "PackedTables":
        """Packs tables in the order given.

        Args:
            columns: Each of shape [N, ...], or a pytree of such arrays.

        Returns:
            The packed tables.
        """
        blocks: list[Array] = []
        arrays: list[Array] = []
        layout = []
        for name, table in columns.items():
            leaves, structure = jax.tree.flatten(table)
            fields = []
            for leaf in leaves:
                size = math.prod(leaf.shape[1:])
                if name != "state" or is_packable(leaf.shape[1:], leaf.dtype):
                    offset = sum(block.shape[1] for block in blocks)
                    fields.append(_Field(True, offset, leaf.shape[1:], leaf.dtype))
                    blocks.append(encode_words(leaf).reshape(len(leaf), size))
                else:
                    fields.append(_Field(False, len(arrays), leaf.shape[1:], leaf.dtype))
                    arrays.append(leaf)
            layout.append(_Table(name, structure, tuple(fields)))
        return cls(jnp.concatenate(blocks, axis=1), tuple(arrays), tuple(layout))

    @property
    def scratch_index(self) -> np.int32:
        """See `Tables`."""
        return np.int32(self.words.shape[-2] - 1)

    def has_table(self, name: str) -> bool:
        """See `Tables`."""
        return any(table.name == name for table in self.layout)

    def read(self, name: str, node: ArrayLike, cell: ArrayLike | None = None) -> PyTree:
        """See `Tables`."""

        def read_field(field: _Field) -> Array:
            if not field.is_packed:
                return read_at(self.arrays[field.offset], node)
            shape = field.shape if cell is None else ()
            column = np.int32(field.offset) if cell is None else field.offset + jnp.int32(cell)
            start = jnp.int32(node), column
            block = lax.dynamic_slice(
                self.words, start, (1, math.prod(shape)), allow_negative_indices=False
            )
            return decode_words(block.reshape(shape), field.dtype)

        table = self._get_table(name)
        return jax.tree.unflatten(table.structure, map(read_field, table.fields))

    def write(self, *writes: Write) -> "PackedTables":
        """See `Tables`."""
        arrays = list(self.arrays)
        indices = []
        updates = []
        for write in writes:
            node = jnp.asarray(write.node, np.int32)
            columns = []
            blocks = []
            for field, value in self._match_fields(write):
                if not field.is_packed:
                    array = arrays[field.offset]
                    arrays[field.offset] = array.at[node].set(
                        value, mode="drop", wrap_negative_indices=False
                    )
                    continue
                blocks.append(encode_words(value).reshape(*node.shape, -1))
                columns.append(field.offset + np.arange(blocks[-1].shape[-1], dtype=np.int32))
            if not blocks:
                continue
            column = jnp.asarray(np.concatenate(columns))
            if write.cell is not None:
                column = column + jnp.asarray(write.cell, np.int32)[..., None]
            index = jnp.stack(jnp.broadcast_arrays(node[..., None], column), axis=-1)
            indices.append(index.reshape(-1, 2))
            updates.append(jnp.concatenate(blocks, axis=-1).reshape(-1, 1))
        words = self.words
        if updates:
            words = _scatter_words(words, jnp.concatenate(indices), jnp.concatenate(updates))
        return PackedTables(words, tuple(arrays), self.layout)

    def read_rows(self, first_name: str, nodes: Array) -> Columns:
        """Reads a table and all those after it, in one kernel.

        Args:
            first_name: The first table. It and the later ones must be packed.
            nodes: Indices in bounds, shape [K].

        Returns:
            Each table's rows, split as by `split_arrays`, with an axis of K in front.
        """
        tables = self._get_tables_from({first_name})
        start = tables[0].fields[0].offset

        def read_row(node: Array) -> Array:
            sizes = 1, self.words.shape[1] - start
            index = node, np.int32(start)
            return lax.dynamic_slice(self.words, index, sizes, allow_negative_indices=False)[0]

        # Without the barrier, each kernel that uses the rows would read them from `words`. If one
        # of those could run after the next write, XLA would keep a copy of `words`.
        words = lax.optimization_barrier(jax.vmap(read_row)(nodes))
        shapes = {
            table.name: jax.tree.unflatten(
                table.structure, [jax.ShapeDtypeStruct(f.shape, f.dtype) for f in table.fields]
            )
            for table in tables
        }
        return dict(
            zip(shapes, unpack_words(words, split_arrays(list(shapes.values()))), strict=True)
        )

    def write_rows(self, nodes: Array, rows: Columns, changed_names: set[str]) -> "PackedTables":
        """Writes rows back, in one kernel.

        Args:
            nodes: Distinct indices, or `NONE` to discard a row, shape [K].
            rows: As from `read_rows`.
            changed_names: The tables that differ from what was read.

        Returns:
            The updated tables.
        """
        tables = self._get_tables_from(changed_names)
        updates = jax.vmap(pack_words)([rows[table.name] for table in tables])
        start = np.int32(tables[0].fields[0].offset)
        indices = jnp.stack([nodes, jnp.full_like(nodes, start)], axis=-1)
        return dataclasses.replace(self, words=_scatter_words(self.words, indices, updates))

    def to_columns(self) -> Columns:
        """See `Tables`."""

        def unpack_field(field: _Field) -> Array:
            if not field.is_packed:
                return self.arrays[field.offset]
            block = self.words[:, field.offset : field.offset + math.prod(field.shape)]
            return decode_words(block.reshape(len(block), *field.shape), field.dtype)

        return {
            table.name: jax.tree.unflatten(table.structure, map(unpack_field, table.fields))
            for table in self.layout
        }

    def _get_table(self, name: str) -> _Table:
        return next(table for table in self.layout if table.name == name)

    def _get_tables_from(self, names: set[str]) -> tuple[_Table, ...]:
        """Returns the first table that has one of `names`, and all after it."""
        return self.layout[next(i for i, table in enumerate(self.layout) if table.name in names) :]

    def _match_fields(self, write: Write) -> list[tuple[_Field, Array]]:
        """Pairs each leaf of the written values with its field, and casts it."""
        return [
            (field, jnp.asarray(leaf, field.dtype))
            for name, value in write.values.items()
            for field, leaf in zip(
                self._get_table(name).fields, jax.tree.leaves(value), strict=True
            )
        ]


def _scatter_words(words: Array, indices: Array, updates: Array) -> Array:
    """Writes `updates` [M, L] from each (row, column) in `indices` [M, 2], unless row is `NONE`."""
    dimensions = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0, 1)
    )
    return lax.scatter(words, indices, updates, dimensions, unique_indices=True, mode="drop")
