"""The `gpu` section: the accelerator backend beside mctx, and training beside its goals.

A script can measure other cases. Its builders must be module-level functions, and its entry point
must be guarded, because the worker processes import it:

    if __name__ == "__main__":
        with WorkerPool() as pool:
            device = pool.get_device_info()
            print_report(device, pool.measure_cases([*GPU_CASES, *custom_cases]))
"""

import contextlib
import dataclasses
import sys
import time
from pathlib import Path

from benchmarks.gpu.cases import CPU_CASES, GPU_CASES, Case
from benchmarks.gpu.pool import DEFAULT_WORKER_COUNT, CaseResult, WorkerPool
from benchmarks.gpu.report import format_json_line, print_report
from benchmarks.gpu.training_cases import (
    CPU_TRAINING_CASES,
    GPU_TRAINING_CASES,
    TrainingCase,
    TrainingResult,
    format_training_json_line,
    print_training_report,
    run_training_case,
)
from benchmarks.gpu.worker import DeviceInfo
from benchmarks.selection import CaseSelectionError, select_cases

__all__ = ["CPU_CASES", "GPU_CASES", "Case", "WorkerPool", "print_report", "run_section"]


def run_section(
    pattern: str = "",
    command_buffers: bool | None = None,
    output_path: Path | None = None,
    worker_count: int = DEFAULT_WORKER_COUNT,
    solved_positions: Path | None = None,
) -> list[CaseResult | TrainingResult]:
    """Measures the cases and prints the report. Without an accelerator, the sizes are small.

    Args:
        pattern: A regular expression. Only the cases whose names contain a match are measured.
        command_buffers: Whether loops go into command buffers. None measures both on a GPU.
            It does not apply to the training cases, which use the trainer's own options.
        output_path: A file that receives each result as a line of JSON as soon as it is known.
        worker_count: The number of processes that compile at once.
        solved_positions: A table for `jmcts eval`. Without it, the case that needs one is skipped.

    Returns:
        The results, those of failed cases included.

    Raises:
        CaseSelectionError: If `pattern` matches no case that can run.
    """
    start_time = time.monotonic()
    with contextlib.ExitStack() as stack:
        output_file = stack.enter_context(output_path.open("w")) if output_path else None

        def write_line(line: str) -> None:
            if output_file:
                print(line, file=output_file, flush=True)

        with WorkerPool(worker_count) as pool:
            device = pool.get_device_info()
            search_cases, training_cases = _select_cases(device, pattern, solved_positions)
            if command_buffers is not None:
                settings = [command_buffers]
            else:
                settings = [False, True] if device.platform == "gpu" else [False]
            cases = [
                dataclasses.replace(case, command_buffers=setting)
                for case in search_cases
                for setting in settings
            ]
            search_results = pool.measure_cases(
                cases, lambda result: write_line(format_json_line(device, result))
            )
        print_report(device, search_results)

        # The pool's processes have exited, so all of the device's memory is free.
        training_results = []
        for case in training_cases:
            print(f"Running {case.name}.", file=sys.stderr)
            result = run_training_case(case, solved_positions)
            if result.error:
                print(f"{case.name} failed: {result.error}", file=sys.stderr)
            write_line(format_training_json_line(device, result))
            training_results.append(result)
    if training_results:
        print_training_report(device, training_results)
    results = [*search_results, *training_results]
    print(f"\nMeasured {len(results)} cases in {time.monotonic() - start_time:.0f} s.")
    return results


def _select_cases(
    device: DeviceInfo, pattern: str, solved_positions: Path | None
) -> tuple[list[Case], list[TrainingCase]]:
    """Returns the search cases and the training cases that match `pattern` and can run."""
    available_cases: list[Case | TrainingCase]
    if device.platform == "cpu":
        available_cases = [*CPU_CASES, *CPU_TRAINING_CASES]
    else:
        available_cases = [*GPU_CASES, *GPU_TRAINING_CASES]
    selected_cases = select_cases(available_cases, pattern)
    search_cases = []
    training_cases = []
    for case in selected_cases:
        if isinstance(case, Case):
            search_cases.append(case)
        elif solved_positions or not case.needs_positions:
            training_cases.append(case)
        elif len(selected_cases) == 1:
            raise CaseSelectionError(f"{case.name} requires --positions FILE")
        else:
            print(f"Skipping {case.name}, which requires --positions FILE.")
    return search_cases, training_cases
