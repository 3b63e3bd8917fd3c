"""The held-out split, shuffling and streaming."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts.training.datasets import sampling, source
from jmcts.training.datasets.inspection import inspect_dataset
from jmcts.training.datasets.source import DatasetSource
from tests.games import Corridor

ROW_COUNT = 6000
ROWS = np.arange(ROW_COUNT)
ARRAYS = {"observation": ROWS[:, None], "value": -ROWS, "episode": ROWS // 7}


def split_rows(dataset, held_out_fraction=0.1, seed=0):
    return sampling.split_dataset(DatasetSource(dataset, Corridor()), held_out_fraction, seed)


def read_indices(rows, position=0, row_count=None):
    columns = rows.read_rows(position, row_count or rows.row_count)
    assert_array_equal(columns["observation"][:, 0], -columns["value"])
    return columns["observation"][:, 0].astype(int)


@pytest.fixture(params=["one window", "six windows"])
def window_size(request, monkeypatch):
    if request.param == "six windows":
        monkeypatch.setattr(sampling, "_WINDOW_BYTES", 24_000)
        monkeypatch.setattr(sampling, "_BLOCKS_PER_WINDOW", 200)
        monkeypatch.setattr(sampling, "_SCAN_ROWS", 1001)
        monkeypatch.setattr(sampling, "_MAX_QUANTILE_SAMPLES", 2000)


@pytest.mark.usefixtures("window_size")
def test_each_epoch_has_every_row_once_and_no_episode_is_on_both_sides():
    training_rows, held_out_rows = split_rows(ARRAYS)
    first_epoch, second_epoch = read_indices(training_rows, 0, 2 * training_rows.row_count).reshape(
        2, -1
    )
    held_out = read_indices(held_out_rows)
    assert len(held_out) == pytest.approx(600, abs=30)
    assert sorted([*first_epoch, *held_out]) == sorted([*second_epoch, *held_out]) == list(ROWS)
    assert not set(first_epoch // 7) & set(held_out // 7)
    assert np.mean(first_epoch == second_epoch) < 0.01
    assert set(read_indices(split_rows(ARRAYS, seed=1)[1])) != set(held_out)


@pytest.mark.usefixtures("window_size")
def test_batches_of_sorted_rows_come_from_the_whole_dataset():
    batches = read_indices(split_rows(ARRAYS, 0)[0]).reshape(-1, 100)
    assert all(len(set(batch * 5 // ROW_COUNT)) == 5 for batch in batches)
    # The mean of 100 uniform rows has a standard deviation of 173.
    assert batches.mean(axis=1).std() < 260
    assert np.mean(np.abs(np.diff(batches)) == 1) < 0.02


@pytest.mark.usefixtures("window_size")
def test_the_order_depends_neither_on_the_files_nor_on_earlier_reads(tmp_path):
    for index, rows in enumerate([slice(1234), slice(0), slice(1234, 1236), slice(1236, None)]):
        np.savez(tmp_path / f"{index}.npz", **{name: leaf[rows] for name, leaf in ARRAYS.items()})
    expected = read_indices(split_rows(ARRAYS)[0], 0, 12_000)
    training_rows, _ = split_rows(tmp_path)
    for position in (11_000, 5000, 0):
        assert_array_equal(read_indices(training_rows, position, 1000), expected[position:][:1000])


@pytest.mark.parametrize(("fraction", "expected_count"), [(0.25, 10), (1e-9, 1), (0.9999, 39)])
def test_rows_with_no_episodes_are_split_singly_and_no_side_is_empty(fraction, expected_count):
    arrays = {name: ARRAYS[name][:40] for name in ("observation", "value")}
    assert split_rows(arrays, fraction)[1].row_count == expected_count


def test_one_episode_cannot_be_split():
    with pytest.raises(
        ValueError, match="held_out_fraction must be 0 for a dataset of one episode"
    ):
        split_rows(ARRAYS | {"episode": 0 * ROWS})


@pytest.mark.parametrize("storage", ["savez", "savez_compressed", "memmap"])
def test_memory_is_bounded_by_the_window(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(sampling, "_WINDOW_BYTES", 2**20)
    monkeypatch.setattr(sampling, "_BLOCKS_PER_WINDOW", 32)
    monkeypatch.setattr(source, "_CHUNK_BYTES", 2**16)
    extras = np.lib.format.open_memmap(tmp_path / "extras.npy", "w+", np.float32, (ROW_COUNT, 512))
    dataset = ARRAYS | {"extras": extras}
    if storage != "memmap":
        getattr(np, storage)(tmp_path / "data.npz", **dataset)
        dataset = tmp_path / "data.npz"
    dataset_source = DatasetSource(dataset, Corridor())
    tracemalloc.start()
    try:
        inspect_dataset(dataset_source, num_actions=2, bounded=False)
        training_rows, _ = sampling.split_dataset(dataset_source, 0.1, 0)
        for position in range(0, 1500, 50):
            training_rows.read_rows(position, 50)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < extras.nbytes / 3
