"""Compiles and times functions in this process."""

import functools
import importlib
import time
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax

from jmcts.utils.pytrees import PyTree


class Measurement(NamedTuple):
    """The costs of one compiled function."""

    seconds: float  # the fastest call
    compile_seconds: float  # tracing, lowering and compiling
    peak_bytes: int  # see `get_peak_bytes`


def import_peer(name: str) -> ModuleType | None:
    """Returns a peer library, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def compile_from_cold(
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    compiler_options: dict[str, str] | None = None,
) -> tuple[jax.stages.Compiled, float]:
    """Clears JAX's caches, and returns the executable and the seconds to trace and compile it."""
    jax.clear_caches()
    start_time = time.perf_counter()
    compiled = jax.jit(function, compiler_options=compiler_options).lower(*arguments).compile()
    return compiled, time.perf_counter() - start_time


def get_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the size of XLA's buffers for outputs and temporaries."""
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def time_fastest_call(call: Callable[[], PyTree], seconds: float = 0.3) -> float:
    """Returns the fastest of as many calls as fit in `seconds`, and of two if under 2 s."""
    durations: list[float] = []
    while sum(durations) < seconds or (len(durations) < 2 and sum(durations) < 2):
        start_time = time.perf_counter()
        jax.block_until_ready(call())
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_function(
    function: Callable[..., PyTree], *arguments: PyTree, seconds: float = 0.3
) -> Measurement:
    """Compiles `function` from cold caches, and times it for about `seconds`."""
    return measure_on_inputs(function, [arguments], seconds)[0]


def measure_on_inputs(
    function: Callable[..., PyTree], inputs: list[tuple[PyTree, ...]], seconds: float = 0.3
) -> list[Measurement]:
    """Compiles `function` once, and times it on several argument tuples of the same shapes."""
    compiled, compile_seconds = compile_from_cold(function, inputs[0])
    return [
        Measurement(
            time_fastest_call(functools.partial(compiled, *arguments), seconds),
            compile_seconds,
            get_peak_bytes(compiled),
        )
        for arguments in inputs
    ]
