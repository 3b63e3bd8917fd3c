"""Which backend runs a search: the platform's default, or an override."""

import contextlib
import os
import typing
from collections.abc import Iterator
from typing import Literal

import jax

BackendName = Literal["cpu", "cpu-unfused", "lockstep"]
BACKEND_NAMES: tuple[BackendName, ...] = typing.get_args(BackendName)
_ENVIRONMENT_VARIABLE = "JMCTS_BACKEND"

# A user context is part of the cache key of `jax.jit`, so a new value causes a new trace.
_override = jax.make_user_context(os.environ.get(_ENVIRONMENT_VARIABLE) or None)


@contextlib.contextmanager
def override(name: BackendName) -> Iterator[None]:
    """Runs the searches that are called inside the `with` block on one backend.

    The environment variable `JMCTS_BACKEND` does the same for a whole process. The backend
    selects the algorithm's execution strategy, not the device, and changes no result beyond
    float rounding.

    >>> with override("lockstep"):
    ...     get_backend_name()
    'lockstep'

    Args:
        name: `"lockstep"` is the default on accelerators, and `"cpu"` on a CPU.
            `"cpu-unfused"` is `"cpu"` without XLA's undocumented `xla_cpu_small_call` attribute.

    Raises:
        ValueError: If `name` is not one of these.
    """
    with _override(_validate_name("name", name)):
        yield


def get_backend_name(platform: str | None = None) -> BackendName:
    """Returns the name of the backend that a search uses.

    Args:
        platform: The platform that the search is compiled for, such as `"cpu"` or `"gpu"`.
            Defaults to that of JAX's default device.

    Returns:
        The override if there is one, and otherwise the platform's default.

    Raises:
        ValueError: If `JMCTS_BACKEND` names no backend.
    """
    if _override.value is not None:
        return _validate_name(_ENVIRONMENT_VARIABLE, _override.value)
    return "cpu" if (platform or get_default_platform()) == "cpu" else "lockstep"


def get_default_platform() -> str:
    """Returns the platform of JAX's default device, which `jax.default_device` can change."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def prefers_large_batches() -> bool:
    """Returns whether a search's time per tree keeps falling as its batch grows.

    That holds in lockstep. A CPU is fastest on as many trees as fit in its cache.
    """
    return get_backend_name() == "lockstep"


def _validate_name(parameter: str, name: str) -> BackendName:
    if name not in BACKEND_NAMES:
        raise ValueError(f"{parameter} must be one of {BACKEND_NAMES}, got {name!r}")
    return typing.cast(BackendName, name)
