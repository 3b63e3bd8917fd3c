"""The `kernels` section: what a search launches on a GPU. It needs no GPU.

A simulation's counts are those of the loops with a known trip count, over the number of
simulations. Each data-dependent loop counts for one trip. A script can inspect any program:

    compiled = compile_for_gpu(lambda: Program(function, arguments))
    print(hlo.format_block(hlo.parse_module(compiled.as_text())))
"""

import functools
import traceback

import jax

from benchmarks.kernels import hlo
from benchmarks.kernels.cases import NUM_TREES, Case, create_cases
from benchmarks.kernels.compilation import compile_for_gpu, get_target_device
from benchmarks.markdown import format_megabytes, print_row, print_table_header
from benchmarks.selection import select_cases
from benchmarks.timing import get_peak_bytes, import_peer


def run_section(pattern: str = "", verbose: bool = False) -> list[str]:
    """Compiles the cases, and prints a table of their counts.

    Args:
        pattern: A regular expression. Only the cases whose names contain a match are compiled.
        verbose: Whether to list each loop's kernels after the table.

    Returns:
        The names of the cases that failed to compile.

    Raises:
        CaseSelectionError: If `pattern` matches no case.
        MissingCompilerError: If JAX cannot compile for a GPU.
    """
    available_cases = [
        case for case in create_cases() if not case.name.endswith("/mctx") or import_peer("mctx")
    ]
    cases = select_cases(available_cases, pattern)
    print_table_header(
        f"Kernels on {get_target_device().device_kind}, JAX {jax.__version__}, {NUM_TREES:,} trees",
        "Case",
        "Simulations",
        "Kernels a simulation",
        "Data-dependent loops",
        "Conditionals",
        "MB accessed a simulation",
        "Other kernels",
        "Peak MB",
    )
    entries = {}
    for case in cases:
        try:
            entries[case.name] = _report_case(case)
        except Exception:
            traceback.print_exc()
            print_row(case.name, "failed")
    if verbose:
        for name, entry in entries.items():
            print(f"\n#### {name}\n\n```\n{hlo.format_block(entry)}\n```")
    return [case.name for case in cases if case.name not in entries]


def _report_case(case: Case) -> hlo.Block:
    compiled = compile_for_gpu(functools.partial(case.build, case.num_simulations))
    entry = hlo.parse_module(compiled.as_text() or "")
    kernels = hlo.count_kernels(entry)
    print_row(
        case.name,
        case.num_simulations,
        f"{kernels.inside_fixed_loops / case.num_simulations:.1f}",
        hlo.count_data_dependent_loops(entry),
        hlo.count_conditionals(entry),
        format_megabytes(hlo.count_bytes_accessed(entry).inside_fixed_loops / case.num_simulations),
        kernels.outside_fixed_loops,
        format_megabytes(get_peak_bytes(compiled)),
    )
    return entry
