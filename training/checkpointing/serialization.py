"""Conversion between a trainer's state and the dictionaries of arrays in a checkpoint.

A *host state* has complete NumPy arrays, and raw key data in place of each PRNG key. In the `state`
item, an array's name is its field path joined by hyphens, such as `waiting-state-over`. Renaming a
field of any type inside `TrainState` therefore needs a migration here.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcts.training.adapters.network import Weights
from jmcts.training.checkpointing import store
from jmcts.training.distributed import ProcessGroup
from jmcts.training.errors import RunError
from jmcts.training.trainable import Trainable
from jmcts.utils.pytrees import PyTree

# The leading axis of these arrays has the games, whose number is rounded to that of the devices.
_PER_GAME_PREFIXES = ("games-", "waiting-", "replay-examples-")
_ADDED_IN_VERSION_2 = ("max_reward",)  # It starts at 0.
_MAX_LISTED_DIFFERENCES = 3


class RunState(NamedTuple):
    """A trainer's state, and how far its run has come.

    Attributes:
        state: The trainer's state.
        iteration: The number of completed iterations of this run.
        elapsed_seconds: The wall-clock time that they took.
        has_updates: Whether any of them has updated the weights.
    """

    state: PyTree
    iteration: int = 0
    elapsed_seconds: float = 0.0
    has_updates: bool = False


def gather_host_state(processes: ProcessGroup, state: PyTree) -> PyTree:
    """Copies a state from the devices to the host. Every process must call this.

    Args:
        processes: The processes that the state is sharded over.
        state: The state on the devices.

    Returns:
        The host state.
    """
    return processes.gather_to_host(_unwrap_keys(state))


def shard_host_state(trainer: Trainable, host_state: PyTree) -> PyTree:
    """Inverts `gather_host_state`.

    Args:
        trainer: Determines the PRNG keys and the sharding of the state.
        host_state: The host state, which is equal in all processes.

    Returns:
        The state on the trainer's devices.
    """

    def wrap_key(leaf: PyTree, shape: jax.ShapeDtypeStruct) -> PyTree:
        if not _is_key(shape):
            return leaf
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(jnp.zeros((), shape.dtype)))

    return trainer.shard_state(jax.tree.map(wrap_key, host_state, _trace_state(trainer)))


def save_run_state(run_directory: Path, run_state: RunState) -> None:
    """Saves a checkpoint.

    Args:
        run_directory: The run directory.
        run_state: Its `state` is the result of `gather_host_state`.

    Raises:
        RunError: If writing fails.
    """
    items = {
        store.WEIGHTS_ITEM: run_state.state.weights._asdict(),
        store.STATE_ITEM: flatten_state(run_state.state),
    }
    progress = {"seconds": run_state.elapsed_seconds, "has_updates": run_state.has_updates}
    store.save_checkpoint(run_directory, run_state.iteration, items, progress)


def read_weights(run_directory: Path, iteration: int) -> Weights:
    """Reads the weights of a checkpoint.

    Args:
        run_directory: The run directory.
        iteration: The checkpoint's iteration.

    Returns:
        The weights, on the default device.

    Raises:
        RunError: If the checkpoint is missing or damaged.
    """
    item = store.read_item(run_directory, iteration, store.WEIGHTS_ITEM)
    return Weights(**jax.device_put(item.arrays))


def restore_run_state(run_directory: Path, trainer: Trainable, processes: ProcessGroup) -> RunState:
    """Restores the latest valid checkpoint. Every process must call this.

    Damaged later checkpoints are moved to `checkpoints/damaged`.

    Args:
        run_directory: The run directory, which only the primary process accesses.
        trainer: Determines the structure and the sharding of the state.
        processes: The processes of the run.

    Returns:
        The state, on the trainer's devices.

    Raises:
        RunError: If no checkpoint is valid, or the stored state has another structure.
    """
    shapes = jax.eval_shape(_unwrap_keys, _trace_state(trainer))
    template = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    restored = processes.run_on_primary(lambda: _read_latest_state(run_directory, template))
    host_state, iteration, elapsed_seconds, has_updates = restored or RunState(template)
    host_state, counters = processes.broadcast_from_primary(
        (host_state, np.array([iteration, has_updates], np.int32))
    )
    state = shard_host_state(trainer, host_state)
    return RunState(state, int(counters[0]), elapsed_seconds, bool(counters[1]))


def flatten_state(host_state: PyTree) -> dict[str, np.ndarray]:
    """Lists the arrays of the `state` item. Empty ones are omitted, as Orbax rejects them.

    Args:
        host_state: A host state.

    Returns:
        Its arrays by name, except the weights.
    """
    leaves = jax.tree.leaves_with_path(host_state._replace(weights=None))
    return {_format_path(path): leaf for path, leaf in leaves if leaf.size}


def replace_arrays(host_state: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Inverts `flatten_state`.

    Args:
        host_state: Supplies the dtypes, and every array that `arrays` lacks.
        arrays: Arrays by name.

    Returns:
        The host state with those arrays.
    """

    def replace_leaf(path: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        return np.asarray(arrays.get(_format_path(path), leaf), leaf.dtype)

    return jax.tree.map_with_path(replace_leaf, host_state)


def adapt_arrays(
    stored: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Migrates a `state` item, and drops or repeats games until it has the expected number.

    Args:
        stored: The arrays of the item.
        expected: The result of `flatten_state` for the current trainer.

    Returns:
        The arrays. Any other difference from `expected` remains.
    """
    arrays = {name: expected[name] for name in _ADDED_IN_VERSION_2 if name in expected}
    for name, array in stored.items():
        if name.startswith(_PER_GAME_PREFIXES) and name in expected:
            game_count = len(expected[name])
            if len(array) != game_count:
                array = array[np.arange(game_count) % len(array)]
        arrays[name] = array
    return arrays


def list_shape_differences(kind: str, stored: PyTree, expected: PyTree) -> list[str]:
    """Compares the names and shapes of stored arrays with those that are expected.

    Args:
        kind: What an array is, for the messages.
        stored: Nested dictionaries of arrays, from a checkpoint.
        expected: Nested dictionaries of arrays or of their shapes.

    Returns:
        A message for each of the first few arrays that differ.
    """

    def list_shapes(tree: PyTree) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {_format_path(path): f"has shape {leaf.shape}" for path, leaf in leaves}

    stored_shapes = list_shapes(stored)
    expected_shapes = list_shapes(expected)
    differences = [
        f"{kind} {name} {stored_shapes.get(name, 'is absent')} in the run, and "
        f"{expected_shapes.get(name, 'is absent')} now"
        for name in stored_shapes | expected_shapes
        if stored_shapes.get(name) != expected_shapes.get(name)
    ]
    return differences[:_MAX_LISTED_DIFFERENCES]


def _read_latest_state(run_directory: Path, template: PyTree) -> RunState:
    """Reads the latest valid checkpoint into the shapes and dtypes of `template`."""

    def read_checkpoint(iteration: int) -> tuple[store.StoredItem, store.StoredItem]:
        weights_item = store.read_item(run_directory, iteration, store.WEIGHTS_ITEM)
        return weights_item, store.read_item(run_directory, iteration, store.STATE_ITEM)

    iteration, (weights_item, state_item) = store.load_latest_valid(run_directory, read_checkpoint)
    weights = Weights(**weights_item.arrays)
    expected_arrays = flatten_state(template)
    arrays = adapt_arrays(state_item.arrays, expected_arrays)
    differences = list_shape_differences("the weight", weights.params, template.weights.params)
    if differences := differences or list_shape_differences("the array", arrays, expected_arrays):
        raise RunError(
            f"{run_directory} contains a run with another network, optimizer or env state "
            f"structure: {'; '.join(differences)}"
        )
    store.move_damaged_checkpoints(run_directory, iteration)
    weights = jax.tree.map(
        lambda leaf, expected: np.asarray(leaf, expected.dtype), weights, template.weights
    )
    state = replace_arrays(template, arrays)._replace(weights=weights)
    has_updates = state_item.progress.get("has_updates")
    if has_updates is None:  # In format version 1, updates began with the first examples.
        has_updates = bool(arrays["replay-added"] > 0)
    return RunState(state, iteration, float(state_item.progress["seconds"]), bool(has_updates))


def _trace_state(trainer: Trainable) -> PyTree:
    return jax.eval_shape(trainer.init, jax.random.key(trainer.config.seed))


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_keys(state: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)


def _format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")
