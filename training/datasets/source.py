"""One sequence of rows over arrays in memory and shards on the disk."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

import jmcts
from jmcts.training.batch import Batch
from jmcts.training.datasets import schema
from jmcts.training.datasets.dataset import Columns, Dataset, flatten_columns
from jmcts.training.datasets.shards import SHARD_SUFFIX, ShardReader
from jmcts.utils.paths import validate_local_path
from jmcts.utils.pytrees import PyTree, count_bytes

_DatasetPart: TypeAlias = Dataset | Batch | Mapping[str, PyTree] | str | os.PathLike[str]
# What `train` accepts as its `dataset`.
DatasetLike: TypeAlias = _DatasetPart | Sequence[_DatasetPart]

_CHUNK_BYTES = 2**22


class Chunk(NamedTuple):
    """Consecutive rows as they are stored.

    Attributes:
        origin: The name of their file, or of the argument that holds them.
        first_row: The index there of the first row.
        columns: The rows.
    """

    origin: str
    first_row: int
    columns: Columns


class _MemoryReader:
    """The interface of `ShardReader` for a user's arrays, which are never copied whole."""

    def __init__(self, name: str, data: Dataset | Batch | Mapping[str, PyTree]) -> None:
        self.name = name
        self.env_description = None
        if isinstance(data, Dataset):
            fields = dict(vars(data))
            self.env_description = fields.pop("env_description")
        else:
            fields = data._asdict() if isinstance(data, Batch) else dict(data)
        for field, value in fields.items():
            if isinstance(value, list) and field not in ("observation", "extras"):
                fields[field] = np.asarray(value)  # JAX would take each element for a leaf.
        self.extras_structure = None
        if fields.get("extras") is not None:
            self.extras_structure = jax.tree.structure(fields["extras"])
        self.arrays = {
            name: leaf if _is_sliceable(leaf) else np.asarray(leaf)
            for name, leaf in flatten_columns(fields).items()
        }

    def read_ranges(
        self, ranges: Sequence[range], names: Sequence[str], *, verify: bool = False
    ) -> Iterator[Columns]:
        """See `ShardReader.read_ranges`."""
        for rows in ranges:
            yield {name: np.asarray(self.arrays[name][rows.start : rows.stop]) for name in names}


class DatasetSource:
    """Opens a dataset, and checks its env, names, shapes and dtypes without reading any row.

    Args:
        dataset: As for `train`.
        env: The env that the positions must be from.

    Attributes:
        row_types: The shape of one row of each column, and the dtype in which it is read.
        row_count: The number of positions.
        row_bytes: The size of one position.

    Raises:
        TypeError: If `dataset` or one of its arrays has the wrong type.
        ValueError: If it is empty, damaged or from another env, or an array is missing or unknown
            or has the wrong shape.
        OSError: If a file is missing or cannot be read.
    """

    def __init__(self, dataset: DatasetLike, env: jmcts.Env) -> None:
        self._readers = list(_open_readers("dataset", dataset))
        if not self._readers:
            raise ValueError("dataset is an empty sequence")
        self._schema = schema.Schema(env)
        first_reader = self._readers[0]
        self._schema.check_env(first_reader.name, first_reader.env_description)
        self.row_types = self._schema.infer_row_types(first_reader.name, first_reader.arrays)
        row_counts = []
        for reader in self._readers:
            self._schema.check_env(reader.name, reader.env_description)
            row_counts.append(schema.count_rows(reader.name, reader.arrays, self.row_types))
        self._offsets = np.cumsum([0, *row_counts])
        self.row_count = int(self._offsets[-1])
        if not self.row_count:
            raise ValueError(f"{first_reader.name} has no positions")
        self.row_bytes = count_bytes(self.row_types.values())

    def read_all_chunks(self) -> Iterator[Chunk]:
        """Reads every row once, and verifies the checksums of files.

        Yields:
            A few megabytes of rows at a time, in order.

        Raises:
            ValueError: If a file is damaged.
        """
        chunk_size = max(_CHUNK_BYTES // self.row_bytes, 1)
        for reader, row_count in zip(self._readers, np.diff(self._offsets), strict=True):
            starts = range(0, row_count, chunk_size)
            ranges = [range(start, min(start + chunk_size, row_count)) for start in starts]
            chunks = reader.read_ranges(ranges, list(self.row_types), verify=True)
            for start, columns in zip(starts, chunks, strict=True):
                yield Chunk(reader.name, start, columns)

    def read_ranges(
        self, starts: np.ndarray, stops: np.ndarray, names: Sequence[str]
    ) -> Iterator[tuple[range, Columns]]:
        """Reads disjoint ranges of rows.

        Args:
            starts: The first row of each range, in ascending order.
            stops: The row after the last one of each range.
            names: The columns to read.

        Yields:
            Each range and its rows as they are stored. A range that spans files is split.

        Raises:
            ValueError: If a file is damaged or has changed.
        """
        bounds = itertools.pairwise(self._offsets.tolist())
        for reader, (offset, end) in zip(self._readers, bounds, strict=True):
            indices = range(np.searchsorted(stops, offset, "right"), np.searchsorted(starts, end))
            ranges = [
                range(max(starts[index], offset), min(stops[index], end)) for index in indices
            ]
            if ranges and end > offset:
                local_ranges = [range(rows.start - offset, rows.stop - offset) for rows in ranges]
                yield from zip(ranges, reader.read_ranges(local_ranges, names), strict=True)

    def build_batch(self, columns: Mapping[str, PyTree]) -> Batch:
        """Restores the pytrees of some rows.

        Args:
            columns: Arrays, or descriptions of arrays, with the names of `row_types`.

        Returns:
            The batch. Its observation has the env's structure.
        """
        observation_leaves = [columns[name] for name in self._schema.observation_names]
        extras = {name: columns[name] for name in self.row_types if schema.is_extra(name)}
        if (structure := getattr(self._readers[0], "extras_structure", None)) is not None:
            extras = structure.unflatten(extras.values())
        else:
            extras = unflatten_dict(extras, sep="/").get("extras")
        fields = {name: columns.get(name) for name in Batch._fields}
        observation = self._schema.observation_structure.unflatten(observation_leaves)
        return Batch(**fields | {"observation": observation, "extras": extras})


def _open_readers(name: str, dataset: object) -> Iterator[ShardReader | _MemoryReader]:
    if isinstance(dataset, Dataset | Batch | Mapping):
        yield _MemoryReader(name, dataset)
    elif isinstance(dataset, str | os.PathLike):
        path = validate_local_path(name, dataset)
        if not path.exists():
            raise FileNotFoundError(f"{name} {path} does not exist")
        shard_paths = [path]
        if path.is_dir():
            # Hidden files are unfinished copies, or the metadata of another system.
            shard_paths = sorted(path.glob(f"[!.]*{SHARD_SUFFIX}"))
        if not shard_paths:
            raise ValueError(f"{name} {path} contains no {SHARD_SUFFIX} file")
        yield from map(ShardReader, shard_paths)
    elif isinstance(dataset, list | tuple):
        for index, member in enumerate(dataset):
            is_path = isinstance(member, str | os.PathLike)
            yield from _open_readers(name if is_path else f"{name}[{index}]", member)
    else:
        raise TypeError(
            f"{name} must be a path, a Dataset, a Batch, or a dict of arrays with the names of "
            f"their fields, got a {type(dataset).__name__}"
        )


def _is_sliceable(leaf: object) -> bool:
    """Tests for a host array, which may be memory-mapped or lazy like one of h5py."""
    return isinstance(getattr(leaf, "dtype", None), np.dtype) and not isinstance(leaf, jax.Array)
