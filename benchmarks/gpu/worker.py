"""The functions that run in a worker process, which keeps the executables that it compiles."""

import contextlib
import functools
import statistics
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.gpu.cases import Case
from benchmarks.programs import SearchOutputs
from benchmarks.timing import compile_from_cold, get_peak_bytes
from jmcts import backend
from jmcts.utils.pytrees import PyTree

_TARGET_SECONDS = 0.3
_MIN_CALL_COUNT = 3
# After this long, timing stops even with fewer than `_MIN_CALL_COUNT` calls.
_MAX_SECONDS = 2.0
# A first call this long is itself the measurement, since its setup cost is negligible.
_MAX_WARMUP_SECONDS = 5.0

_executables: dict[int, tuple[jax.stages.Compiled, tuple[PyTree, ...]]] = {}


class DeviceInfo(NamedTuple):
    """JAX's default device."""

    platform: str
    kind: str
    jax_version: str


class Compilation(NamedTuple):
    """The cost of compiling a case."""

    seconds: float  # tracing, lowering and compiling
    peak_bytes: int  # XLA's buffers for outputs and temporaries


class Timing(NamedTuple):
    """The cost and the outcome of running a case."""

    median_seconds: float
    call_count: int
    visits: np.ndarray | None  # [B, A] root visit counts, if the program is a search


def serve_requests(connection: Connection) -> None:
    """Answers each `(function, arguments)` with `(result, None)` or `(None, traceback)`."""
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            response: tuple[object, str | None]
            try:
                response = (function(*arguments), None)
            except Exception:
                response = (None, traceback.format_exc())
            connection.send(response)


def get_device_info() -> DeviceInfo:
    """Initialises JAX's backends, and describes the default device."""
    device = jax.devices()[0]
    return DeviceInfo(device.platform, device.device_kind, jax.__version__)


def compile_case(case_index: int, case: Case) -> Compilation:
    """Compiles `case` from cold caches, and keeps the executable under `case_index`."""
    _warm_up_compiler()
    with _select_device(case):
        program = case.build()
        arguments = jax.block_until_ready(jax.device_put(program.arguments))
        options = backend.get_compiler_options() if case.command_buffers else None
        compiled, seconds = compile_from_cold(program.function, arguments, options)
    _executables[case_index] = (compiled, arguments)
    return Compilation(seconds, get_peak_bytes(compiled))


def time_case(case_index: int) -> Timing:
    """Times the executable that was kept under `case_index`, and releases it."""
    compiled, arguments = _executables.pop(case_index)

    def time_call() -> tuple[float, PyTree]:
        start_time = time.perf_counter()
        outputs = jax.block_until_ready(compiled(*arguments))
        return time.perf_counter() - start_time, outputs

    warmup_seconds, outputs = time_call()
    visits = np.asarray(outputs.visits) if isinstance(outputs, SearchOutputs) else None
    del outputs
    durations = [warmup_seconds] if warmup_seconds > _MAX_WARMUP_SECONDS else []
    while sum(durations) < (_MAX_SECONDS if len(durations) < _MIN_CALL_COUNT else _TARGET_SECONDS):
        durations.append(time_call()[0])
    return Timing(statistics.median(durations), len(durations), visits)


@functools.cache
def _warm_up_compiler() -> None:
    """Starts the compiler, which would otherwise count towards a process's first case."""
    jax.block_until_ready(jax.jit(lambda x: x + 1)(np.zeros(1, np.float32)))


@contextlib.contextmanager
def _select_device(case: Case) -> Iterator[None]:
    device = jax.devices("cpu" if case.on_cpu else None)[0]
    with jax.default_device(device), backend.override("cpu" if case.on_cpu else "lockstep"):
        yield
