"""Calls a jitted search under `jax.transfer_guard`."""

import functools
from collections.abc import Hashable

import jax
import numpy as np
from jax import Array

from jmcts.utils.pytrees import PyTree

_MAX_CACHED_SCALARS = 1024


def is_guarded() -> bool:
    """Returns whether JAX logs or refuses implicit transfers to a device."""
    config: PyTree = jax.config
    return (config.jax_transfer_guard_host_to_device or "allow") != "allow" or (
        config.jax_transfer_guard_device_to_device or "allow"
    ) != "allow"


def put_scalars(values: PyTree, *, is_tracing: bool) -> PyTree:
    """Moves the host scalars of a pytree, such as a search's float options, to the device.

    Host arrays stay, so that the guard reports weights or states that each call would transfer.

    Args:
        values: The arguments of a call.
        is_tracing: Whether the call is under a JAX transformation. If not, each value is
            transferred only the first time.

    Returns:
        `values`, with a device array of the same type for each scalar.
    """

    def put_scalar(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, int | float | np.generic | np.ndarray) or np.ndim(leaf):
            return leaf
        if is_tracing:
            return jax.device_put(leaf)
        config: PyTree = jax.config
        scalar: PyTree = leaf[()] if isinstance(leaf, np.ndarray) else leaf
        context = config.jax_default_device, config.jax_enable_x64, jax.sharding.get_mesh()
        return _put_once(scalar, (repr(scalar), context))  # `repr` tells -0.0 from 0.0

    return jax.tree.map(put_scalar, values)


@functools.lru_cache(_MAX_CACHED_SCALARS, typed=True)
def _put_once(scalar: float, cache_key: Hashable) -> Array:
    with jax.transfer_guard("allow"):
        return jax.device_put(scalar)
