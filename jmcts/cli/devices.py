"""The devices that a command runs on."""

import contextlib
import sys
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jmcts import backend

# The crossover for rollouts without a network. A simulation is then a long sequence of small
# kernels, so an accelerator is slower than a CPU unless it searches this many trees at once.
MIN_ACCELERATOR_TREES = 128


def choose_platform(
    default_platform: str, *, tree_count: int, uses_network: bool, is_cpu_available: bool
) -> str:
    """Chooses the faster platform for a batch of searches.

    >>> choose_platform("gpu", tree_count=1, uses_network=False, is_cpu_available=True)
    'cpu'

    Args:
        default_platform: The platform of JAX's default device, such as `"gpu"`.
        tree_count: The number of trees that are searched at once: positions or games, times the
            trees of an ensemble.
        uses_network: Whether any of the searches evaluates a network.
        is_cpu_available: False if `JAX_PLATFORMS` excludes the CPU.

    Returns:
        `"cpu"` or `default_platform`.
    """
    if is_cpu_available and not uses_network and tree_count < MIN_ACCELERATOR_TREES:
        return "cpu"
    return default_platform


@contextlib.contextmanager
def use_fastest_device(*, tree_count: int, uses_network: bool) -> Iterator[None]:
    """Makes the platform of `choose_platform` the default inside the `with` block.

    Args:
        tree_count: The number of trees that are searched at once.
        uses_network: Whether any of the searches evaluates a network.
    """
    default_platform = backend.get_default_platform()
    platform = choose_platform(
        default_platform,
        tree_count=tree_count,
        uses_network=uses_network,
        is_cpu_available=_is_cpu_available(),
    )
    with contextlib.ExitStack() as stack:
        if platform != default_platform:
            stack.enter_context(jax.default_device(jax.devices(platform)[0]))
        yield


def count_devices() -> int:
    """Returns the number of devices of the default device's platform, in all processes."""
    return jax.device_count(backend.get_default_platform())


def make_mesh(max_device_count: int) -> Mesh | None:
    """Builds a one-axis mesh on the platform of the default device.

    Args:
        max_device_count: The number of devices that the work can occupy. It is ignored with
            several processes, because every process must have devices in the mesh.

    Returns:
        The mesh, or None if it would have one device.
    """
    devices = jax.devices(backend.get_default_platform())
    if jax.process_count() == 1:
        devices = devices[: max(max_device_count, 1)]
    return Mesh(np.array(devices), "batch") if len(devices) > 1 else None


def print_device(mesh: Mesh | None = None) -> None:
    """Prints the device and the search backend as one line on standard error, in process 0.

    Args:
        mesh: The mesh that the command uses, or None for the default device alone.

    Raises:
        ValueError: If `JMCTS_BACKEND` names no backend.
    """
    platform = backend.get_default_platform()
    description = jax.devices(platform)[0].device_kind
    if mesh is not None:
        description = f"{mesh.size} x {description}"
    line = f"Device: {description} ({backend.get_backend_name()} backend)"
    if platform != jax.default_backend():
        line += (
            f"; the {jax.default_backend()} is slower for rollouts in fewer than "
            f"{MIN_ACCELERATOR_TREES:,} trees"
        )
    if jax.process_index() == 0:
        print(line, file=sys.stderr, flush=True)


def _is_cpu_available() -> bool:
    try:
        jax.devices("cpu")
    except RuntimeError:
        return False
    return True
