"""Writing shards, and reading them and other `.npz` files."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts.training.datasets import shards
from jmcts.training.datasets.shards import ShardReader, ShardWriter
from tests.training.datasets.helpers import get_dataset, read_shards, select_rows

pytestmark = pytest.mark.compile_bound


def read_file(path):
    reader = ShardReader(path)
    row_count = next(iter(reader.arrays.values())).shape[0]
    (columns,) = reader.read_ranges([range(row_count)], list(reader.arrays), verify=True)
    return columns


def test_numpy_alone_reads_the_shards(tmp_path):
    dataset = get_dataset()
    observation = dataset.observation | {"half": dataset.policy.astype(jnp.bfloat16)}
    writer = ShardWriter(tmp_path / "new" / "data")
    assert not (tmp_path / "new").exists()
    for rows in (slice(400), slice(400, None)):
        writer.write_shard(select_rows(dataclasses.replace(dataset, observation=observation), rows))
    columns = read_shards(tmp_path / "new" / "data")
    assert_array_equal(columns.pop("observation/half"), dataset.policy, strict=True)
    assert_array_equal(columns.pop("observation/tag"), observation["tag"], strict=True)
    for index, leaf in enumerate(observation["moves"]):
        assert_array_equal(columns.pop(f"observation/moves/{index}"), leaf, strict=True)
    assert columns.keys() == vars(dataset).keys() - {"observation", "env_description"}
    for name, values in columns.items():
        assert_array_equal(values, getattr(dataset, name), strict=True)


def test_existing_data_is_neither_overwritten_nor_mixed(tmp_path):
    first_writer = ShardWriter(tmp_path)
    second_writer = ShardWriter(tmp_path)
    first_writer.write_shard(get_dataset())
    with pytest.raises(FileExistsError, match=r"such as shard-000000\.npz"):
        second_writer.write_shard(select_rows(get_dataset(), slice(3)))
    (path,) = tmp_path.iterdir()
    assert len(read_file(path)["action"]) == 600
    for directory in (tmp_path, path, path / "data"):
        with pytest.raises(FileExistsError):
            ShardWriter(directory)


def test_a_failed_write_leaves_only_the_earlier_shards(tmp_path, monkeypatch):
    def fill_disk(file, **arrays):
        file.write(b"PK")
        assert [path.name for path in tmp_path.glob("*.npz")] == ["shard-000000.npz"]
        raise OSError("No space left on device")

    writer = ShardWriter(tmp_path)
    writer.write_shard(get_dataset())
    monkeypatch.setattr(shards.np, "savez", fill_disk)
    with pytest.raises(OSError, match="No space"):
        writer.write_shard(get_dataset())
    assert [path.name for path in tmp_path.iterdir()] == ["shard-000000.npz"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_ranges_of_any_layout_are_read(tmp_path, save):
    values = np.arange(600).reshape(100, 3, 2)
    arrays = {"plain": values, "fortran": np.asfortranarray(values), "big": values.astype(">f8")}
    save(tmp_path / "data.npz", **arrays)
    ranges = [range(3, 9), range(9, 10), range(70, 100)]
    chunks = ShardReader(tmp_path / "data.npz").read_ranges(ranges, list(arrays))
    for rows, columns in zip(ranges, chunks, strict=True):
        for name in arrays:
            assert_array_equal(columns[name], values[rows])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damaged_byte_is_harmless_or_named(tmp_path, save):
    path = tmp_path / "data.npz"
    values = np.random.default_rng(0).random((700, 2))  # larger than the read-ahead of `zipfile`
    save(path, value=values)
    content = path.read_bytes()
    messages = []
    for index in [*range(200), 9000, *range(len(content) - 90, len(content))]:
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            assert_array_equal(*read_file(path).values(), values)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 150
    assert all(message.startswith(f"{path} is damaged") for message in messages)
    for size in (0, len(content) // 2):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"data\.npz is damaged"):
            read_file(path)


def test_pickles_are_rejected_without_being_loaded(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return (tmp_path / "created").touch, ()

    np.savez(tmp_path / "data.npz", value=np.array([CreatesFile()]))
    with pytest.raises(ValueError, match=r"data\.npz: value holds pickled objects"):
        read_file(tmp_path / "data.npz")
    assert not (tmp_path / "created").exists()


def test_a_file_that_changes_after_it_was_opened_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", value=np.zeros(5))
    reader = ShardReader(tmp_path / "data.npz")
    np.savez(tmp_path / "data.npz", value=np.ones(6))
    with pytest.raises(ValueError, match=r"data\.npz has changed"):
        next(reader.read_ranges([range(5)], ["value"]))
