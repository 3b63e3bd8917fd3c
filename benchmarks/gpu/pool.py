"""Worker processes that compile cases in parallel, and then time them one at a time.

Compilation takes nearly all of a GPU benchmark's time. The parent process never initialises a JAX
backend, so it holds no device memory.
"""

import collections
import dataclasses
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar
from unittest import mock

from benchmarks.gpu import worker
from benchmarks.gpu.cases import Case
from benchmarks.gpu.worker import Compilation, DeviceInfo, Timing

DEFAULT_WORKER_COUNT = min(14, max(1, (os.cpu_count() or 1) - 2))
_COMPILE_TIMEOUT_SECONDS = 240
_TIMING_TIMEOUT_SECONDS = 60

_Response = TypeVar("_Response")
_environment_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class CaseResult:
    """The measurements of a case. If it failed, `timing` is None and `error` says why."""

    case: Case
    compilation: Compilation | None = None
    timing: Timing | None = None
    error: str | None = None


class WorkerError(Exception):
    """A request raised an exception, exceeded its timeout, or ended the worker process."""


class _Worker:
    """A handle to one worker process, which is started again if it is needed after a stop."""

    def __init__(self) -> None:
        # The cases whose executables the process holds, by index.
        self.compilations: dict[int, Compilation] = {}
        self._process: BaseProcess | None = None
        self._connection: Connection

    def start(self) -> None:
        if self._process is not None:
            return
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        process = context.Process(
            target=worker.serve_requests, args=(child_connection,), daemon=True
        )
        # A spawned process inherits `os.environ`, and takes no environment of its own.
        with _environment_lock, mock.patch.dict(os.environ, _get_worker_environment()):
            process.start()
        child_connection.close()
        self._process = process

    def stop(self) -> None:
        process = self._process
        self._process = None
        self.compilations.clear()
        if process is not None:
            process.kill()
            process.join()

    def call(
        self, function: Callable[..., _Response], *arguments: object, timeout: float
    ) -> _Response:
        self.start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                self.stop()
                raise WorkerError(f"{function.__name__} exceeded its timeout of {timeout} s")
            response, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise WorkerError(f"the worker process exited during {function.__name__}") from None
        if error is not None:
            raise WorkerError(error)
        return response


class WorkerPool:
    """A context manager that owns `worker_count` processes."""

    def __init__(self, worker_count: int = DEFAULT_WORKER_COUNT) -> None:
        if worker_count < 1:
            raise ValueError(f"worker_count must be at least 1, got {worker_count}")
        self._workers = [_Worker() for _ in range(worker_count)]

    def __enter__(self) -> Self:
        for handle in self._workers:
            handle.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        for handle in self._workers:
            handle.stop()

    def get_device_info(self) -> DeviceInfo:
        """Describes the workers' default device."""
        return self._workers[0].call(worker.get_device_info, timeout=_COMPILE_TIMEOUT_SECONDS)

    def measure_cases(
        self, cases: Sequence[Case], on_result: Callable[[CaseResult], None] = lambda result: None
    ) -> list[CaseResult]:
        """Compiles all of `cases`, then times each with the device otherwise idle.

        Args:
            cases: The cases, in the order in which to time them.
            on_result: Called with each result as soon as it is known.

        Returns:
            A result for each case, in the same order. A failure affects no other case.
        """
        start_time = time.monotonic()
        results: dict[int, CaseResult] = {}
        result_lock = threading.Lock()

        def record_result(case_index: int, result: CaseResult) -> None:
            with result_lock:
                results[case_index] = result
                _log_result(result)
                on_result(result)

        # A worker that stops loses its other executables, which the next pass compiles again.
        while pending := {i: case for i, case in enumerate(cases) if i not in results}:
            self._compile_cases(pending, record_result)
            elapsed_seconds = time.monotonic() - start_time
            print(f"Compiled {len(pending)} cases after {elapsed_seconds:.0f} s.", file=sys.stderr)
            self._time_cases(pending, record_result)
        return [results[case_index] for case_index in range(len(cases))]

    def _compile_cases(
        self, cases: dict[int, Case], record_result: Callable[[int, CaseResult], None]
    ) -> None:
        queue = collections.deque(sorted(cases, key=lambda index: -cases[index].compile_cost))

        def drain_queue(handle: _Worker) -> None:
            while True:
                try:
                    case_index = queue.popleft()
                except IndexError:
                    return
                case = cases[case_index]
                try:
                    handle.compilations[case_index] = handle.call(
                        worker.compile_case, case_index, case, timeout=_COMPILE_TIMEOUT_SECONDS
                    )
                except WorkerError as error:
                    record_result(case_index, CaseResult(case, error=str(error)))

        with ThreadPoolExecutor(len(self._workers)) as executor:
            try:
                list(executor.map(drain_queue, self._workers))
            finally:
                queue.clear()  # An interrupt must not wait for the remaining cases.

    def _time_cases(
        self, cases: dict[int, Case], record_result: Callable[[int, CaseResult], None]
    ) -> None:
        owners = {index: handle for handle in self._workers for index in handle.compilations}
        for case_index, handle in sorted(owners.items()):
            compilation = handle.compilations.pop(case_index, None)
            if compilation is None:
                continue
            case = cases[case_index]
            try:
                timing = handle.call(worker.time_case, case_index, timeout=_TIMING_TIMEOUT_SECONDS)
            except WorkerError as error:
                handle.stop()  # A CUDA error can leave the process's context unusable.
                record_result(case_index, CaseResult(case, compilation, error=str(error)))
            else:
                record_result(case_index, CaseResult(case, compilation, timing))
            if not handle.compilations:
                handle.stop()  # JAX's allocator returns device memory only at exit.


def call_in_new_process(
    function: Callable[..., _Response], *arguments: object, timeout: float
) -> _Response:
    """Calls a module-level function in a worker of its own, which then releases the device.

    Raises:
        WorkerError: If the call fails, or takes more than `timeout` seconds.
    """
    handle = _Worker()
    try:
        return handle.call(function, *arguments, timeout=timeout)
    finally:
        handle.stop()


def _get_worker_environment() -> dict[str, str]:
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms.split(","):
        environment["JAX_PLATFORMS"] = f"{platforms},cpu"
    return environment


def _log_result(result: CaseResult) -> None:
    name = result.case.name + (" (command buffers)" if result.case.command_buffers else "")
    if result.timing is None:
        print(f"{name} failed: {result.error}", file=sys.stderr)
    else:
        print(f"{name}: {1000 * result.timing.median_seconds:.2f} ms", file=sys.stderr)
