"""Refuses a search that cannot fit in memory, before the system kills the process."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
from jax.extend import core

from jmcts.backend.config import get_default_platform
from jmcts.backend.tracing import get_array_type, iterate_equations
from jmcts.utils.pytrees import count_bytes

_PROCESS_DIRECTORY = Path("/proc/self")
_DEFAULT_MOUNT_POINT = Path("/sys/fs/cgroup")
# By the file system type of the hierarchy, which is "cgroup" in version 1.
_CGROUP_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def get_memory_limit(device: jax.Device | None = None) -> float:
    """Finds how much memory a device can use.

    Args:
        device: A device of this process. Defaults to one of JAX's default platform.

    Returns:
        The limit in bytes, or infinity if it is unknown. All CPU devices share one limit: the
        minimum of the physical memory, the limits of the process's cgroup and of its ancestors,
        and the address space that `RLIMIT_AS` leaves.
    """
    device = device or jax.local_devices(backend=get_default_platform())[0]
    if device.platform == "cpu":
        return min(_iterate_host_limits(), default=math.inf)
    return _get_accelerator_limit(device)


def check_memory(jaxpr: core.Jaxpr, *, device_count: int, shard_count: int, is_cpu: bool) -> None:
    """Checks that a search's results and its largest operation, which holds the trees, fit.

    Args:
        jaxpr: The search.
        device_count: How many of this process's devices run it at once.
        shard_count: Into how many shards the compiler divides the arrays of `jaxpr`.
        is_cpu: Whether the devices are CPUs, which share the host's memory.

    Raises:
        MemoryError: If they do not fit.
    """
    total_bytes = count_bytes(get_array_type(variable) for variable in jaxpr.outvars) + max(
        (
            count_bytes(get_array_type(variable) for variable in equation.outvars)
            for equation in iterate_equations(jaxpr)
        ),
        default=0,
    )
    required_bytes = total_bytes / shard_count
    if is_cpu:
        required_bytes *= device_count
        limit = min(_iterate_host_limits(), default=math.inf)
    else:
        limit = _get_accelerator_limit(jax.local_devices()[0])
    if required_bytes > limit:
        raise MemoryError(
            f"this search needs about {required_bytes / 1e9:,.1f} GB, and has "
            f"{limit / 1e9:,.1f} GB. Search fewer states at once, lower num_simulations or "
            "capacity, or call it inside jit and leave result.tree unused"
        )


def _get_accelerator_limit(device: jax.Device) -> float:
    # When a search is compiled for another machine, the local device reports no limit.
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def _iterate_host_limits() -> Iterator[float]:
    """Yields the physical memory, the cgroup limits, and what `ulimit -v` leaves, if known."""
    if_available = contextlib.suppress(OSError, ValueError, AttributeError, ImportError)
    with if_available:
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with if_available:
        for path in _iterate_cgroup_limit_paths():
            with if_available:  # The file is absent, or holds "max", where there is no limit.
                yield int(path.read_text())
    with if_available:
        import resource

        address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_limit != resource.RLIM_INFINITY:
            used_pages = int(Path("/proc/self/statm").read_text().split()[0])
            yield address_limit - used_pages * resource.getpagesize()


def _iterate_cgroup_limit_paths() -> Iterator[Path]:
    """Yields the limit file of the process's memory cgroup, and of each visible ancestor."""
    cgroups = dict.fromkeys(_CGROUP_LIMIT_FILES, PurePosixPath("/"))
    for line in _read_process_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for file_system, root, mount_point in _iterate_cgroup_mounts():
        if file_system not in cgroups:
            continue
        # A container may mount only its own subtree, and report a path outside of it.
        cgroup = cgroups[file_system]
        relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
        for directory in (relative_path, *relative_path.parents):
            yield mount_point / directory / _CGROUP_LIMIT_FILES[file_system]


def _iterate_cgroup_mounts() -> Iterator[tuple[str, str, Path]]:
    """Yields the file system type, the mounted cgroup and the mount point of each mount."""
    yield "cgroup2", "/", _DEFAULT_MOUNT_POINT
    yield "cgroup", "/", _DEFAULT_MOUNT_POINT / "memory"
    for line in _read_process_lines("mountinfo"):
        mount_fields, _, source_fields = line.partition(" - ")
        root, mount_point = mount_fields.split()[3:5]
        yield source_fields.split()[0], root, Path(mount_point)


def _read_process_lines(name: str) -> list[str]:
    try:
        return (_PROCESS_DIRECTORY / name).read_text().splitlines()
    except OSError:
        return []
