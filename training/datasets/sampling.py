"""The held-out split, and the order in which rows are read.

An epoch visits each row once. The dataset is divided into small blocks of consecutive rows; each
epoch deals the blocks at random into windows that fit in memory, and shuffles each window's rows.
A window has thousands of blocks from all over the dataset, so even sorted data gives mixed batches.
The order depends only on the seed, so a resumed run needs nothing but its position.
"""

import bisect
import math
from collections.abc import Iterator

import numpy as np

from jmcts.training.datasets.dataset import Columns
from jmcts.training.datasets.source import DatasetSource

_WINDOW_BYTES = 2**28
_BLOCKS_PER_WINDOW = 2**12
# Of a row's index in a window's shuffled order.
_INDEX_BYTES = 8
_MAX_QUANTILE_SAMPLES = 2**20
_SCAN_ROWS = 2**18


def split_dataset(
    source: DatasetSource, held_out_fraction: float, seed: int
) -> tuple["ShuffledRows", "ShuffledRows"]:
    """Assigns whole episodes at random to training or to the held-out split.

    Args:
        source: The dataset. Without an `episode` column, each row counts as an episode.
        held_out_fraction: The share of rows to hold out. Unless it is 0, each side gets at least
            one episode.
        seed: Determines the split and the order of the rows.

    Returns:
        The training rows and the held-out rows.

    Raises:
        ValueError: If there is only one episode to split.
    """
    split = _Split(source, held_out_fraction, seed)
    return ShuffledRows(split, is_held_out=False), ShuffledRows(split, is_held_out=True)


class _Split:
    """Holds out the episodes whose hash is below a threshold, which takes no memory per row."""

    def __init__(self, source: DatasetSource, held_out_fraction: float, seed: int) -> None:
        self.source = source
        self.seed = seed
        self.window_size = max(_WINDOW_BYTES // (source.row_bytes + _INDEX_BYTES), 1)
        self.block_size = math.ceil(self.window_size / _BLOCKS_PER_WINDOW)
        self._salt = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
        self._threshold = self._find_threshold(held_out_fraction) if held_out_fraction else 0
        # The number of training rows and of held-out rows in each block.
        self.block_counts = np.zeros((2, math.ceil(source.row_count / self.block_size)), np.int32)
        for rows, hashes in self._iterate_hashes():
            sides = (hashes < self._threshold).astype(np.intp)
            blocks = np.arange(rows.start, rows.stop) // self.block_size
            np.add.at(self.block_counts, (sides, blocks), 1)

    def get_held_out_mask(self, rows: range, columns: Columns) -> np.ndarray:
        """Returns which of some consecutive rows are held out."""
        return self._hash_episodes(rows, columns) < self._threshold

    def _find_threshold(self, held_out_fraction: float) -> np.uint64:
        stride = math.ceil(self.source.row_count / _MAX_QUANTILE_SAMPLES)
        samples = [
            hashes[-rows.start % stride :: stride].copy() for rows, hashes in self._iterate_hashes()
        ]
        hashes, row_counts = np.unique(np.concatenate(samples), return_counts=True)
        if len(hashes) == 1:
            raise ValueError(
                "held_out_fraction must be 0 for a dataset of one episode, which cannot be split, "
                f"got {held_out_fraction}"
            )
        fractions = np.cumsum(row_counts)[:-1] / row_counts.sum()
        return hashes[1 + np.abs(fractions - held_out_fraction).argmin()]

    def _iterate_hashes(self) -> Iterator[tuple[range, np.ndarray]]:
        starts = np.arange(0, self.source.row_count, _SCAN_ROWS)
        stops = np.minimum(starts + _SCAN_ROWS, self.source.row_count)
        if "episode" in self.source.row_types:
            chunks = self.source.read_ranges(starts, stops, ["episode"])
        else:
            chunks = ((rows, {}) for rows in map(range, starts, stops))
        for rows, columns in chunks:
            yield rows, self._hash_episodes(rows, columns)

    def _hash_episodes(self, rows: range, columns: Columns) -> np.ndarray:
        """Applies SplitMix64, a bijection, so distinct episodes have distinct hashes."""
        episodes = columns["episode"] if "episode" in columns else np.arange(rows.start, rows.stop)
        hashes = episodes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._salt
        hashes = (hashes ^ (hashes >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        hashes = (hashes ^ (hashes >> 27)) * np.uint64(0x94D049BB133111EB)
        return hashes ^ (hashes >> 31)


class ShuffledRows:
    """One side of a split, as an endless sequence of epochs. It keeps one window in memory.

    Attributes:
        row_count: The number of rows in an epoch.
    """

    def __init__(self, split: _Split, *, is_held_out: bool) -> None:
        self._split = split
        self._is_held_out = is_held_out
        self._block_counts = split.block_counts[int(is_held_out)]
        self.row_count = int(self._block_counts.sum())
        self._window: Columns = {}
        self._positions = range(0)  # those that the window covers
        self._order = np.zeros(0, np.intp)  # the window's row at each of them

    def read_rows(self, position: int, row_count: int) -> Columns:
        """Reads consecutive rows of the sequence.

        Args:
            position: The index of the first row, counted from the start of the first epoch.
            row_count: The number of rows, which may span windows and epochs.

        Returns:
            The rows, in the dtypes of `DatasetSource.row_types`.

        Raises:
            ValueError: If a file is damaged or has changed.
        """
        pieces = []
        stop = position + row_count
        while position < stop:
            if position not in self._positions:
                self._move_window(position)
            indices = self._order[position - self._positions.start : stop - self._positions.start]
            pieces.append({name: values[indices] for name, values in self._window.items()})
            position += len(indices)
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in self._window}

    def _move_window(self, position: int) -> None:
        split = self._split
        epoch, offset = divmod(position, self.row_count)
        block_order = np.random.default_rng([split.seed, epoch]).permutation(
            len(self._block_counts)
        )
        window_count = math.ceil(split.source.row_count / split.window_size)
        windows = np.array_split(block_order, window_count)
        bounds = np.cumsum([0, *(self._block_counts[blocks].sum() for blocks in windows)]).tolist()
        window_index = bisect.bisect_right(bounds, offset) - 1
        start, stop = bounds[window_index : window_index + 2]

        self._positions = range(0)
        blocks = np.sort(windows[window_index])
        # A dataset that fits in one window is read only once.
        if window_count > 1 or not self._window:
            self._window = {}  # frees the previous window first
            self._window = self._read_blocks(blocks[self._block_counts[blocks] > 0], stop - start)
        rng = np.random.default_rng([split.seed, epoch, 1 + window_index])
        self._order = rng.permutation(stop - start)
        self._positions = range(position - offset + start, position - offset + stop)

    def _read_blocks(self, blocks: np.ndarray, row_count: int) -> Columns:
        source = self._split.source
        window = {
            name: np.empty((row_count, *row_type.shape), row_type.dtype)
            for name, row_type in source.row_types.items()
        }
        starts = blocks * self._split.block_size
        stops = np.minimum(starts + self._split.block_size, source.row_count)
        filled_count = 0
        for rows, columns in source.read_ranges(starts, stops, list(window)):
            (indices,) = np.nonzero(
                self._split.get_held_out_mask(rows, columns) == self._is_held_out
            )
            for name, values in columns.items():
                window[name][filled_count : filled_count + len(indices)] = values[indices]
            filled_count += len(indices)
        if filled_count != row_count:
            raise ValueError("the dataset's episodes have changed since it was opened")
        return window
