"""Compiler options for programs that contain a search."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend import core

from jmcts.backend import transfers
from jmcts.backend.config import get_default_platform
from jmcts.utils.pytrees import PyTree

Parameters = ParamSpec("Parameters")
T = TypeVar("T")

_OPTION_NAME = "xla_gpu_enable_command_buffer"
# The list replaces XLA's default, so it is that of JAX 0.11.2 plus WHILE.
_COMMAND_TYPES = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"


def get_compiler_options() -> dict[str, str]:
    """Returns the `compiler_options` for an outermost `jax.jit` that contains a search.

    On an NVIDIA GPU they put loops into command buffers (CUDA graphs), where a data-dependent
    condition is tested on the device. They are empty elsewhere, and if `XLA_FLAGS` sets
    `--xla_gpu_enable_command_buffer` itself.
    """
    if not _is_cuda() or _OPTION_NAME in os.environ.get("XLA_FLAGS", ""):
        return {}
    return {_OPTION_NAME: _COMMAND_TYPES}


def jit_search(
    *,
    static_argnames: str | tuple[str, ...] = (),
    **jit_options: PyTree,
) -> Callable[[Callable[Parameters, T]], Callable[Parameters, T]]:
    """Makes a decorator like `jax.jit`, which adds `get_compiler_options()` where JAX allows it.

    Under `jax.transfer_guard`, a call with device arrays and scalars makes no implicit transfer.

    Args:
        static_argnames: As for `jax.jit`. Callers must pass these by keyword.
        **jit_options: Further arguments of `jax.jit`.

    Returns:
        The decorator. A call under another transformation takes the options of the outermost one.
    """

    static_names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    jit_options["static_argnames"] = static_argnames

    def decorate(function: Callable[Parameters, T]) -> Callable[Parameters, T]:
        plain = jax.jit(function, **jit_options)
        options = {_OPTION_NAME: _COMMAND_TYPES}
        with_command_buffers = jax.jit(function, compiler_options=options, **jit_options)

        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> T:
            is_outermost_on_gpu = get_compiler_options() and not _is_tracing()
            jitted = with_command_buffers if is_outermost_on_gpu else plain
            if not transfers.is_guarded():
                return jitted(*args, **kwargs)
            dynamic_kwargs = {name: kwargs[name] for name in kwargs.keys() - static_names}
            device_args, device_kwargs = transfers.put_scalars(
                (args, dynamic_kwargs), is_tracing=_is_tracing()
            )
            # On a mesh, the options and an env's tables are copied from one device to the others.
            with jax.transfer_guard_device_to_device("allow"):
                return jitted(*device_args, **(kwargs | device_kwargs))

        return call

    return decorate


def _is_cuda() -> bool:
    platform = get_default_platform()
    return platform != "cpu" and "cuda" in jax.devices(platform)[0].client.platform_version.lower()


def _is_tracing() -> bool:
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"
