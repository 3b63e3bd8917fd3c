"""Process-wide settings. The command changes them for its own process; the library never does."""

import contextlib
import gc
import os
import re
import stat
import warnings
from pathlib import Path
from typing import TextIO

import jax

_MAX_CACHE_BYTES = 2**29
_MIN_CACHED_COMPILE_SECONDS = 0.02
_GARBAGE_COLLECTION_THRESHOLD = 100_000
_CACHE_ERROR_PATTERN = "error .*compilation cache"


def create_device_per_core() -> None:
    """Makes each CPU core a JAX device, because a CPU device searches on one core.

    A count that the user set through `JAX_NUM_CPU_DEVICES` or `XLA_FLAGS` is kept.
    """
    is_set_by_flag = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if is_set_by_flag or jax.config.values["jax_num_cpu_devices"] >= 0:
        return
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    jax.config.update("jax_num_cpu_devices", core_count)


def reduce_garbage_collection() -> None:
    """Runs the garbage collector rarely, because tracing allocates many long-lived objects."""
    gc.freeze()
    gc.set_threshold(_GARBAGE_COLLECTION_THRESHOLD)


def enable_compilation_cache() -> None:
    """Caches compiled programs between commands, unless the user has configured a cache.

    Cache entries are executable code, so a directory that other users can write to is not used.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):  # There is no writable home directory.
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jmcts"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_shared = directory.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if os.access(directory, os.W_OK) and not is_shared:
            jax.config.update("jax_compilation_cache_dir", str(directory))
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
            jax.config.update(
                "jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS
            )
            clear_cache_on_error(directory)


def clear_cache_on_error(directory: Path) -> None:
    """Deletes the cached programs when JAX first warns of an error in the compilation cache.

    JAX recompiles a program whose entry is damaged, but never overwrites the entry. Its file names
    are not documented, so all entries are deleted, and the recompiled program is then stored.

    Args:
        directory: The cache directory, which must hold nothing but the cache.
    """
    show_warning = warnings.showwarning
    is_cleared = False

    def handle_warning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        nonlocal is_cleared
        if is_cleared or not re.match(_CACHE_ERROR_PATTERN, str(message), re.IGNORECASE):
            show_warning(message, category, filename, lineno, file, line)
            return
        is_cleared = True
        for path in directory.glob("[!.]*"):  # Another process may hold the hidden lock file.
            with contextlib.suppress(OSError):
                path.unlink()

    # The handler must be called even if the user's filters ignore warnings or raise them.
    warnings.filterwarnings("default", _CACHE_ERROR_PATTERN)
    warnings.showwarning = handle_warning
