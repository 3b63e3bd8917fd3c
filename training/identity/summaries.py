"""Numbers that are the same in every version of NumPy and JAX, and summaries of large arrays."""

import numpy as np


def generate_noise(size: int, seed: int = 0) -> np.ndarray:
    """Generates pseudo-random numbers with the SplitMix64 hash. Runs store what depends on them.

    Args:
        size: The number of values.
        seed: Selects the sequence.

    Returns:
        Float64 values that are uniform in [0, 1), shape [size].
    """
    words = (np.arange(1, size + 1, dtype=np.uint64) + np.uint64(seed << 32)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return (words >> np.uint64(11)).astype(np.float64) / 2**53


def fold_columns(rows: np.ndarray, max_columns: int) -> np.ndarray:
    """Reduces each row to a few weighted sums, one of which changes if any element does.

    Args:
        rows: Shape [N, C].
        max_columns: The largest number of columns to return.

    Returns:
        `rows` as float64 if C is at most `max_columns`, else sums of shape [N, max_columns].
    """
    row_count, column_count = rows.shape
    if column_count <= max_columns:
        return rows.astype(np.float64)
    weighted = rows * (1 + generate_noise(column_count))
    padded = np.pad(weighted, ((0, 0), (0, -column_count % max_columns)))
    return padded.reshape(row_count, -1, max_columns).sum(axis=1)
