"""One pass over a dataset, which checks every value and computes a checksum."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jmcts.training.datasets.dataset import Columns
from jmcts.training.datasets.source import Chunk, DatasetSource

# Wide enough for targets that were stored in half precision.
_TOLERANCE = 0.01


class DatasetSummary(NamedTuple):
    """What is known after reading all rows.

    Attributes:
        checksum: A digest of the rows in their order, however they are divided into files.
        return_magnitudes: The root mean square of `value` and of the visited `q`, by name.
    """

    checksum: str
    return_magnitudes: dict[str, float]


def inspect_dataset(source: DatasetSource, *, num_actions: int, bounded: bool) -> DatasetSummary:
    """Reads and checks all rows, a few megabytes at a time.

    Args:
        source: The dataset.
        num_actions: A.
        bounded: Whether returns must lie between -1 and 1.

    Returns:
        The summary.

    Raises:
        ValueError: If a file is damaged or a value is invalid. It names the file, array and row.
    """
    digests = {name: hashlib.sha256(name.encode()) for name in sorted(source.row_types)}
    square_sums: dict[str, float] = {
        name: 0.0 for name in ("value", "q") if name in source.row_types
    }
    target_counts = dict.fromkeys(square_sums, 0)
    for chunk in source.read_all_chunks():
        with np.errstate(over="ignore", invalid="ignore"):
            columns = {
                name: np.ascontiguousarray(values, source.row_types[name].dtype)
                for name, values in chunk.columns.items()
            }
            _check_chunk(chunk, columns, num_actions, bounded)
        for name, values in columns.items():
            digests[name].update(values.tobytes())
        for name in square_sums:
            targets = columns[name][_get_target_mask(columns, name)]
            square_sums[name] += np.square(targets, dtype=np.float64).sum()
            target_counts[name] += targets.size
    checksum = hashlib.sha256(b"".join(digest.digest() for digest in digests.values()))
    magnitudes = {
        name: float(np.sqrt(total / max(target_counts[name], 1)))
        for name, total in square_sums.items()
    }
    return DatasetSummary(checksum.hexdigest()[:32], magnitudes)


def _check_chunk(chunk: Chunk, columns: Columns, num_actions: int, bounded: bool) -> None:
    checks = _iterate_checks(chunk.columns, columns, num_actions, bounded)
    for name, invalid_mask, expectation in checks:
        if invalid_mask.any():
            index = tuple(np.argwhere(invalid_mask)[0].tolist())
            location = ", ".join(map(str, (chunk.first_row + index[0], *index[1:])))
            value = np.array2string(np.asarray(chunk.columns[name][index]), threshold=20)
            raise ValueError(
                f"{chunk.origin}: {name}[{location}] is {' '.join(value.split())}, "
                f"expected {expectation}"
            )


def _iterate_checks(
    stored: Columns, columns: Columns, num_actions: int, bounded: bool
) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yields a column's name, the mask of its invalid rows or elements, and what is expected."""
    for name, values in columns.items():
        if jnp.issubdtype(values.dtype, jnp.inexact):
            invalid_mask = ~np.isfinite(values) & _get_target_mask(columns, name)
            yield name, invalid_mask, f"a finite {values.dtype}"
        elif name != "episode" and values.dtype != stored[name].dtype:
            yield name, values != stored[name], f"a value in the range of {values.dtype}"
    for name in ("value", "q"):
        if bounded and name in columns:
            invalid_mask = (np.abs(columns[name]) > 1 + _TOLERANCE) & _get_target_mask(
                columns, name
            )
            yield name, invalid_mask, "a return between -1 and 1, because bounded is True"
    if "action" in columns:
        invalid_mask = (columns["action"] < 0) | (columns["action"] >= num_actions)
        yield "action", invalid_mask, f"an index from 0 to {num_actions - 1}"
    if "policy" in columns:
        policy = columns["policy"]
        legal_mask = columns.get("legal", np.ones(policy.shape, bool))
        yield "policy", policy < 0, "a probability"
        yield "policy", (policy > 0) & ~legal_mask, "0 for an illegal action"
        is_unnormalized = np.abs(policy.sum(-1) - 1) > _TOLERANCE
        yield "policy", is_unnormalized & legal_mask.any(-1), "probabilities whose sum is 1"


def _get_target_mask(columns: Columns, name: str) -> np.ndarray:
    """Returns which elements of a column the loss reads."""
    mask = columns.get("visited", columns.get("legal")) if name == "q" else None
    return np.ones(columns[name].shape, bool) if mask is None else mask
