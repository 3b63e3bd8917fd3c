"""Checkpoints with checksums, which Orbax's `CheckpointManager` saves atomically and prunes.

`checkpoints/N/` has the state after N iterations: the item `weights/`, which is all that an
evaluator needs; the item `state/`, which is the rest of the training state; and the item
`manifest/`, with their checksums and the run's progress.
"""

import json
import logging
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from jmcts.training.errors import RunError
from jmcts.training.run_directory import CHECKPOINTS_DIRECTORY, sync_to_disk
from jmcts.utils.pytrees import PyTree

T = TypeVar("T")

WEIGHTS_ITEM = "weights"
STATE_ITEM = "state"
MAX_CHECKPOINTS = 10
NUM_RESUMABLE_CHECKPOINTS = 2  # older checkpoints keep only their weights

_MANIFEST_ITEM = "manifest"
_MANIFEST_FILE = "manifest.json"
_DISCARDED_DIRECTORY = "discarded"
# What a crash during a save can leave. "writing" is from format version 1.
_LEFTOVER_PATTERNS = ("*.orbax-checkpoint-tmp*", "writing", _DISCARDED_DIRECTORY)
_logger = logging.getLogger("jmcts")


class StoredItem(NamedTuple):
    """One item of a checkpoint.

    Attributes:
        arrays: Nested dictionaries of arrays.
        progress: What `save_checkpoint` was given.
    """

    arrays: dict[str, PyTree]
    progress: dict[str, float]


def list_iterations(run_directory: Path) -> list[int]:
    """Lists the checkpoints of a run.

    Args:
        run_directory: The run directory.

    Returns:
        Their iterations, in ascending order.
    """
    paths = (run_directory / CHECKPOINTS_DIRECTORY).glob("*")
    return sorted(int(path.name) for path in paths if path.name.isdecimal())


def save_checkpoint(
    run_directory: Path,
    iteration: int,
    items: Mapping[str, dict[str, PyTree]],
    progress: Mapping[str, float],
) -> None:
    """Saves a checkpoint atomically. The state of an older one is pruned once it is on the disk.

    Args:
        run_directory: The run directory.
        iteration: The number of completed iterations.
        items: Nested dictionaries of NumPy arrays, by item name.
        progress: Numbers for the manifest, among them `seconds`.

    Raises:
        RunError: If writing fails. The resumable checkpoints are then unchanged.
    """
    final_path = _get_checkpoint_path(run_directory, iteration)
    if final_path.exists():
        raise RunError(f"could not save iteration {iteration}: {final_path} exists")
    checksums = {name: _compute_checksum(item) for name, item in items.items()}
    arguments = ocp.args.Composite(
        **{name: ocp.args.PyTreeSave(item) for name, item in items.items()},
        **{_MANIFEST_ITEM: ocp.args.JsonSave({**progress, "checksums": checksums})},
    )
    try:
        final_path.parent.mkdir(exist_ok=True)
        _remove_leftovers(final_path.parent)
        with _create_manager(final_path.parent) as manager:
            manager.save(iteration, args=arguments, force=True)
        # Orbax does not wait for the disk, so a power failure could lose both resumable states.
        for path in [*final_path.rglob("*"), final_path, final_path.parent]:
            sync_to_disk(path)
    except (OSError, ValueError) as error:
        shutil.rmtree(final_path, ignore_errors=True)
        cause = "the disk is full" if "No space left" in str(error) else str(error)[:300]
        raise RunError(f"could not save iteration {iteration}: {cause}") from error
    finally:
        _remove_leftovers(final_path.parent)
    # The manager keeps or deletes only whole checkpoints.
    for older_iteration in list_iterations(run_directory)[:-NUM_RESUMABLE_CHECKPOINTS]:
        state_path = _get_checkpoint_path(run_directory, older_iteration) / STATE_ITEM
        shutil.rmtree(state_path, ignore_errors=True)


def read_item(run_directory: Path, iteration: int, item_name: str) -> StoredItem:
    """Reads one item of a checkpoint, and verifies its checksum.

    Args:
        run_directory: The run directory.
        iteration: The checkpoint's iteration.
        item_name: `WEIGHTS_ITEM` or `STATE_ITEM`.

    Returns:
        The item.

    Raises:
        RunError: If the item is missing or damaged.
    """
    path = _get_checkpoint_path(run_directory, iteration)
    try:
        manifest_path = path / _MANIFEST_FILE  # as in format version 1
        if not manifest_path.exists():
            manifest_path = path / _MANIFEST_ITEM / _MANIFEST_FILE
        manifest = json.loads(manifest_path.read_bytes())
        options = _create_process_options()
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            arrays = checkpointer.restore(path / item_name)
        if _compute_checksum(arrays) != manifest.pop("checksums")[item_name]:
            raise ValueError(f"the checksum of {item_name} does not match {_MANIFEST_FILE}")
        return StoredItem(arrays, manifest | {"seconds": float(manifest["seconds"])})
    except Exception as error:  # Orbax and TensorStore raise many types for a damaged file
        cause = str(error).partition("\n")[0][:200]
        raise RunError(f"checkpoint {iteration} of {run_directory} is damaged: {cause}") from error


def load_latest_valid(run_directory: Path, read_checkpoint: Callable[[int], T]) -> tuple[int, T]:
    """Reads the latest checkpoint that is not damaged, and logs a warning for each later one.

    Args:
        run_directory: The run directory.
        read_checkpoint: Reads the checkpoint of an iteration, or raises `RunError`.

    Returns:
        The checkpoint's iteration, and the result of `read_checkpoint`.

    Raises:
        RunError: If the run has no checkpoint, or all are damaged.
    """
    errors: list[RunError] = []
    for iteration in reversed(list_iterations(run_directory)):
        try:
            content = read_checkpoint(iteration)
        except RunError as error:
            errors.append(error)
            continue
        for skipped_error in errors:
            _logger.warning("%s; using checkpoint %d", skipped_error, iteration)
        return iteration, content
    if errors:
        raise errors[0]
    raise RunError(f"{run_directory} has no checkpoint yet")


def move_damaged_checkpoints(run_directory: Path, last_valid_iteration: int) -> None:
    """Moves the checkpoints after the last valid one to `checkpoints/damaged`.

    Each replaces the one before, so only the latest is kept.

    Args:
        run_directory: The run directory.
        last_valid_iteration: The iteration that the run resumes from.
    """
    damaged_path = run_directory / CHECKPOINTS_DIRECTORY / "damaged"
    for iteration in list_iterations(run_directory):
        if iteration > last_valid_iteration:
            shutil.rmtree(damaged_path, ignore_errors=True)
            _get_checkpoint_path(run_directory, iteration).rename(damaged_path)


def _get_checkpoint_path(run_directory: Path, iteration: int) -> Path:
    return run_directory.absolute() / CHECKPOINTS_DIRECTORY / str(iteration)


def _create_process_options() -> ocp.options.MultiprocessingOptions:
    """Returns the options with which Orbax does not synchronize with other processes."""
    process_index = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )


def _create_manager(directory: Path) -> ocp.CheckpointManager:
    process_options = _create_process_options()
    options = ocp.CheckpointManagerOptions(
        create=False,
        enable_async_checkpointing=False,
        lightweight_initialize=True,  # A damaged checkpoint must not prevent a save.
        multiprocessing_options=process_options,
        preservation_policy=_SpacedPreservation(),
        save_root_metadata=False,
        todelete_subdir=_DISCARDED_DIRECTORY,  # A rename is atomic, and a recursive delete is not.
    )
    handlers = {
        WEIGHTS_ITEM: ocp.PyTreeCheckpointHandler(multiprocessing_options=process_options),
        STATE_ITEM: ocp.PyTreeCheckpointHandler(multiprocessing_options=process_options),
        _MANIFEST_ITEM: ocp.JsonCheckpointHandler(
            _MANIFEST_FILE, multiprocessing_options=process_options
        ),
    }
    return ocp.CheckpointManager(directory, options=options, item_handlers=handlers)


class _SpacedPreservation:
    """An Orbax `PreservationPolicy` that keeps checkpoints evenly spaced, to serve as opponents."""

    def should_preserve(self, checkpoints: Sequence[PyTree], *, context: object) -> list[bool]:
        kept = sorted(checkpoint.step for checkpoint in checkpoints)
        while len(kept) > MAX_CHECKPOINTS:
            # The one to delete is the one that leaves the smallest gap. The last before this save
            # that are resumable must survive, in case the save does not reach the disk.
            candidates = range(1, len(kept) - NUM_RESUMABLE_CHECKPOINTS - 1)
            del kept[min(candidates, key=lambda index: kept[index + 1] - kept[index - 1])]
        return [checkpoint.step in kept for checkpoint in checkpoints]


def _remove_leftovers(directory: Path) -> None:
    for pattern in _LEFTOVER_PATTERNS:
        for path in directory.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)


def _compute_checksum(arrays: dict[str, PyTree]) -> int:
    """Returns the CRC-32 of the arrays' bytes, in sorted key order."""
    checksum = 0
    for leaf in jax.tree.leaves(arrays):
        leaf_bytes = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
        checksum = zlib.crc32(leaf_bytes.data, checksum)
    return checksum
