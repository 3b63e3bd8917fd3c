"""Shards: `.npz` files in which every array has one row for each position.

The env's description is the archive's ZIP comment, so that NumPy lists nothing but positions.
"""

import contextlib
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jmcts.training.datasets.dataset import Columns, Dataset, flatten_columns
from jmcts.training.run_directory import sync_to_disk

SHARD_SUFFIX = ".npz"

_COMMENT_PREFIX = b"jmcts env: "
_MAX_COMMENT_BYTES = 2**16 - 1
_SKIP_BYTES = 2**18
# Of a ZIP member's local header, only the lengths of its name and of its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error)


class ShardWriter:
    """Writes numbered shards into a directory of their own, which it creates with the first.

    Args:
        directory: A path that does not exist, or an empty directory.

    Attributes:
        shard_count: The number of shards written.
        position_count: The number of positions in them.

    Raises:
        FileExistsError: If `directory` is anything else.
        PermissionError: If it cannot be created or written.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.shard_count = 0
        self.position_count = 0
        self._require_no_other_files()
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not ancestor.is_dir():
            raise FileExistsError(f"{ancestor} is a file, expected a directory")
        if not os.access(ancestor, os.W_OK | os.X_OK):
            raise PermissionError(f"{ancestor} is not writable")

    def write_shard(self, dataset: Dataset) -> None:
        """Writes the next shard. After a crash it is either complete or absent.

        Args:
            dataset: The shard's positions.

        Raises:
            FileExistsError: If another process has written to the directory.
            OSError: If writing fails.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        path = self._directory / f"shard-{self.shard_count:06d}{SHARD_SUFFIX}"
        temporary_path = path.with_name(f".{path.name}.tmp")
        # Of two writers, only one can create this file, and the other then finds it or its shard.
        with temporary_path.open("x+b") as file:
            try:
                if not self.shard_count:
                    self._require_no_other_files(temporary_path)
                _write_archive(file, dataset)
                file.flush()
                sync_to_disk(temporary_path)
                temporary_path.rename(path)
            except BaseException:
                temporary_path.unlink(missing_ok=True)
                raise
        sync_to_disk(self._directory)
        self.shard_count += 1
        self.position_count += len(dataset)

    def _require_no_other_files(self, *own_paths: Path) -> None:
        if not self._directory.is_dir():
            return
        if other_paths := sorted(set(self._directory.iterdir()) - set(own_paths)):
            raise FileExistsError(
                f"{self._directory} contains other files, such as {other_paths[0].name}; "
                "use a new or empty directory"
            )


def _write_archive(file: IO[bytes], dataset: Dataset) -> None:
    """Writes without compression, so that a reader can seek to any row."""
    columns = flatten_columns(dataset)
    for name, array in columns.items():
        if array.dtype.isbuiltin != 1 and jnp.issubdtype(array.dtype, jnp.floating):
            columns[name] = array.astype(np.float32)  # NumPy alone cannot read bfloat16.
    np.savez(file, allow_pickle=False, **columns)
    comment = _COMMENT_PREFIX + (dataset.env_description or "").encode()
    if dataset.env_description and len(comment) <= _MAX_COMMENT_BYTES:
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = comment


class StoredArray(NamedTuple):
    """The location and type of one array in a shard."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran_order: bool
    member: zipfile.ZipInfo
    header_bytes: int  # of the `.npy` header, which precedes the data in the member


class ShardReader:
    """Reads ranges of rows from any `.npz` file, without loading the rest or unpickling anything.

    Args:
        path: The file. Only its headers are read, and it is not kept open.

    Attributes:
        name: The path, for error messages.
        arrays: The shape and dtype of each array.
        env_description: That of the `Dataset` that was written, or None.

    Raises:
        ValueError: If the file is damaged, is no `.npz` file, or contains pickled objects.
        OSError: If it cannot be read.
    """

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._file_version = self._get_file_version()
        self.arrays: dict[str, StoredArray] = {}
        with self._open_archive() as archive:
            comment = archive.comment
            for member in archive.infolist():
                self.arrays[member.filename.removesuffix(".npy")] = self._read_header(
                    archive, member
                )
        self.env_description = None
        if comment.startswith(_COMMENT_PREFIX):
            self.env_description = comment.removeprefix(_COMMENT_PREFIX).decode(errors="replace")

    def read_ranges(
        self, ranges: Sequence[range], names: Sequence[str], *, verify: bool = False
    ) -> Iterator[Columns]:
        """Reads rows.

        Args:
            ranges: Disjoint ranges of row indices, in ascending order.
            names: The arrays to read.
            verify: Whether to check the file's checksums, for ranges that cover all rows.

        Yields:
            The rows of each range.

        Raises:
            ValueError: If the file is damaged, or has changed since the constructor read it.
            OSError: If it cannot be read.
        """
        if self._get_file_version() != self._file_version:
            raise ValueError(f"{self.name} has changed since the dataset was opened")
        with self._open_archive() as archive, contextlib.ExitStack() as stack:
            readers = [
                stack.enter_context(
                    contextlib.closing(self._read_array(archive, self.arrays[name], ranges, verify))
                )
                for name in names
            ]
            for arrays in zip(*readers, strict=True):
                yield dict(zip(names, arrays, strict=True))

    def _read_array(
        self, archive: zipfile.ZipFile, array: StoredArray, ranges: Sequence[range], verify: bool
    ) -> Generator[np.ndarray, None, None]:
        if array.is_fortran_order:  # Its rows are not contiguous.
            with archive.open(array.member) as stream:
                values = np.lib.format.read_array(stream, allow_pickle=False)
            yield from (values[rows.start : rows.stop].copy() for rows in ranges)
            return
        # `zipfile` verifies and decompresses, but seeks by reading all that comes before.
        is_direct = array.member.compress_type == zipfile.ZIP_STORED and not verify
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        with self._path.open("rb") if is_direct else archive.open(array.member) as stream:
            offset = array.header_bytes
            if is_direct:
                stream.seek(array.member.header_offset)
                lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
                offset += stream.tell() + sum(lengths)
            for rows in ranges:
                position = offset + rows.start * row_bytes
                if is_direct:
                    stream.seek(position)
                # A member's own `seek` has large buffers, and can turn off the verification.
                while stream.read(min(position - stream.tell(), _SKIP_BYTES)):
                    pass
                content = stream.read(len(rows) * row_bytes)
                if len(content) != len(rows) * row_bytes:
                    raise EOFError(f"{array.member.filename} is truncated")
                yield np.frombuffer(content, array.dtype).reshape(len(rows), *array.shape[1:])

    def _read_header(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
        try:
            with archive.open(member) as stream:
                if np.lib.format.read_magic(stream) == (1, 0):
                    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
                else:
                    shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
                header_bytes = stream.tell()
        except (ValueError, RuntimeError, SyntaxError, tokenize.TokenError) as error:
            raise zipfile.BadZipFile(f"{member.filename} is not a NumPy array: {error}") from None
        if dtype.hasobject:
            raise ValueError(
                f"{self.name}: {member.filename.removesuffix('.npy')} holds pickled objects, which "
                "are never loaded; save each array under its own name, such as observation/board"
            )
        expected_bytes = header_bytes + math.prod(shape) * dtype.itemsize
        if member.file_size != expected_bytes:
            raise zipfile.BadZipFile(
                f"{member.filename} has {member.file_size:,} bytes, expected {expected_bytes:,} "
                f"for shape {shape}"
            )
        return StoredArray(shape, dtype, is_fortran_order, member, header_bytes)

    @contextlib.contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        with self._path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except (*_DAMAGE_ERRORS, OSError, UnicodeDecodeError) as error:
                raise ValueError(
                    f"{self.name} is damaged or is not an .npz file: {error}"
                ) from None

    def _get_file_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns
