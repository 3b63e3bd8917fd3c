"""The run directory: its file names, its lock, and atomic writes."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from jmcts.training.errors import RunError

DESCRIPTION_FILE = "run.json"
PROBES_FILE = "probes.npz"
METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "curves.png"
CHECKPOINTS_DIRECTORY = "checkpoints"
RATINGS_DIRECTORY = "ratings"
TENSORBOARD_DIRECTORY = "tensorboard"
_DESCRIPTION_FILES = (DESCRIPTION_FILE, PROBES_FILE)
# NFS can lock only a regular file that is open for writing.
_LOCK_FILE = ".lock"
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)

_logger = logging.getLogger("jmcts")


def contains_run(run_directory: Path) -> bool:
    """Tests whether a path has a run, or is free for one.

    Args:
        run_directory: The path.

    Returns:
        True if it has a `run.json`, and False if it is empty or does not exist.

    Raises:
        RunError: If it is a file, or a directory with other files.
    """
    if not run_directory.exists():
        return False
    if not run_directory.is_dir():
        raise RunError(f"{run_directory} is a file, expected a directory")
    if (run_directory / DESCRIPTION_FILE).exists():
        return True
    # A crash during an earlier attempt may have left these files.
    own_paths = {run_directory / _LOCK_FILE}
    own_paths |= {_get_temporary_path(run_directory / name) for name in _DESCRIPTION_FILES}
    if own_paths & set(run_directory.iterdir()):
        own_paths.add(run_directory / PROBES_FILE)
    if other_paths := sorted(set(run_directory.iterdir()) - own_paths):
        raise RunError(f"{run_directory} contains other files, such as {other_paths[0].name}")
    return False


@contextlib.contextmanager
def lock_run_directory(run_directory: Path, *, is_new_run: bool) -> Iterator[None]:
    """Locks a run directory for the `with` block, and creates it if necessary.

    Args:
        run_directory: The run directory.
        is_new_run: Whether `contains_run` found no run. If the block then saves no checkpoint, its
            files are removed, so that they do not block a corrected run.

    Raises:
        RunError: If another process has locked the directory, or has created or removed its run.
    """
    is_new_directory = not run_directory.exists()
    run_directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(run_directory):
        if contains_run(run_directory) == is_new_run:
            raise RunError(f"{run_directory} is in use by another process")
        try:
            yield
        finally:
            if is_new_run and not any((run_directory / CHECKPOINTS_DIRECTORY).glob("*")):
                _remove_run(run_directory, with_directory=is_new_directory)


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file, so that a crash leaves either the old content or the new.

    Args:
        path: The file to create or replace.
        content: The new content.

    Raises:
        OSError: If writing fails.
    """
    temporary_path = _get_temporary_path(path)
    temporary_path.write_bytes(content)
    sync_to_disk(temporary_path)
    temporary_path.replace(path)


def sync_to_disk(path: Path) -> None:
    """Blocks until a file's content, or a directory's entries, are on the disk.

    Args:
        path: A file or a directory.

    Raises:
        OSError: If `path` cannot be opened or synchronized.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot synchronize a directory.
        if not (path.is_dir() and error.errno in _UNSUPPORTED_ERRNOS):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    # The kernel releases the lock however the process ends.
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(directory / _LOCK_FILE, timeout=0))
        except filelock.Timeout:
            raise RunError(f"{directory} is in use by another process") from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            _logger.warning(
                "the file system of %s has no locks, so a second process on this run would not be "
                "rejected",
                directory,
            )
        yield


def _remove_run(run_directory: Path, *, with_directory: bool) -> None:
    for name in (CHECKPOINTS_DIRECTORY, RATINGS_DIRECTORY, TENSORBOARD_DIRECTORY):
        shutil.rmtree(run_directory / name, ignore_errors=True)
    for name in (METRICS_FILE, PLOT_FILE, *_DESCRIPTION_FILES, _LOCK_FILE):
        (run_directory / name).unlink(missing_ok=True)
    if with_directory:
        with contextlib.suppress(OSError):  # A callback may have written its own files.
            run_directory.rmdir()


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(path.name + ".tmp")
