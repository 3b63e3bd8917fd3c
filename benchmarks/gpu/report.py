"""The Markdown tables, the summary and the JSON lines of the `gpu` section."""

import json
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.gpu.cases import MCTX_SIDE, MODEL_SIDE, Case
from benchmarks.gpu.pool import CaseResult
from benchmarks.gpu.worker import Compilation, DeviceInfo, Timing
from benchmarks.markdown import format_megabytes, format_ratio, print_row, print_table_header

_RULE_TITLES = {"puct": "PUCT", "gumbel": "Gumbel"}
_GAME_TITLES = {"connect_four": "Connect Four, MLP", "go_9x9": "9x9 Go, ResNet"}
_ROLLOUT_GROUP = "rollouts"
_MISSING = "-"


class _Success(NamedTuple):
    case: Case
    compilation: Compilation
    timing: Timing


# The results of one group and size, by side.
_Comparison = dict[str, _Success]
_Comparisons = dict[tuple[str, tuple[int, ...]], _Comparison]


def format_json_line(device: DeviceInfo, result: CaseResult) -> str:
    """Returns one result as a line of JSON, with null for what was not measured."""
    record = {
        "name": result.case.name,
        "command_buffers": result.case.command_buffers,
        "device": device.kind,
        "jax_version": device.jax_version,
        "median_seconds": result.timing and result.timing.median_seconds,
        "call_count": result.timing and result.timing.call_count,
        "compile_seconds": result.compilation and result.compilation.seconds,
        "peak_bytes": result.compilation and result.compilation.peak_bytes,
        "error": result.error,
    }
    return json.dumps(record)


def print_report(device: DeviceInfo, results: Sequence[CaseResult]) -> None:
    """Prints the tables and the summary of each command buffer setting, then the failures."""
    for command_buffers in sorted({result.case.command_buffers for result in results}):
        comparisons: _Comparisons = {}
        for result in results:
            case = result.case
            if result.compilation and result.timing and case.command_buffers == command_buffers:
                success = _Success(case, result.compilation, result.timing)
                comparisons.setdefault((case.group, case.sizes), {})[case.side] = success
        trees = {key: value for key, value in comparisons.items() if key[0] in _RULE_TITLES}
        rollouts = {key: value for key, value in comparisons.items() if key[0] == _ROLLOUT_GROUP}
        games = {key: value for key, value in comparisons.items() if key not in trees | rollouts}

        setting = "loops in command buffers" if command_buffers else "default compiler options"
        print(f"\n## {device.kind}, JAX {device.jax_version}, {setting}")
        if trees:
            _print_tree_table(trees)
        if games:
            _print_game_table(games)
        if rollouts:
            _print_rollout_table(rollouts)
        print(f"\n### Summary: {device.kind}\n")
        _print_tree_summary(trees)
        _print_game_summary(games)
        _print_rollout_summary(rollouts)
        _print_compile_summary(comparisons)

    failures = [(result.case, result.error) for result in results if result.error]
    if failures:
        print("\n## Failed cases\n")
    for case, error in failures:
        suffix = " with command buffers" if case.command_buffers else ""
        print(f"- `{case.name}`{suffix}: {error.strip().splitlines()[-1][:300]}")


def _print_tree_table(comparisons: _Comparisons) -> None:
    sides = _list_sides(comparisons)
    all_sides = [*sides, MCTX_SIDE]
    print_table_header(
        f"The tree as the whole cost: {' / '.join(all_sides)}",
        "Rule",
        "Trees, simulations, actions",
        "ms",
        "Speed-up",
        "Trees with mctx's visits",
        "Compile s",
        "Peak MB",
    )
    for (group, sizes), comparison in comparisons.items():
        compared_sides = sides if MCTX_SIDE in comparison else []
        print_row(
            _RULE_TITLES[group],
            _format_sizes(sizes),
            _join_sides(comparison, all_sides, _format_milliseconds),
            _join_sides(comparison, compared_sides, _format_speedup),
            _join_sides(comparison, compared_sides, _format_visit_agreement),
            _join_sides(comparison, all_sides, _format_compile_seconds),
            _join_sides(comparison, all_sides, _format_peak_megabytes),
        )


def _print_game_table(comparisons: _Comparisons) -> None:
    print_table_header(
        "Gumbel with a network",
        "Game",
        "Trees, simulations",
        "Side",
        "ms",
        "Speed-up",
        "Time over the env and network's",
        "Compile s",
        "Peak MB",
    )
    for (group, sizes), comparison in comparisons.items():
        for side in comparison:
            print_row(
                _GAME_TITLES.get(group, group),
                _format_sizes(sizes),
                side,
                _format_milliseconds(comparison, side),
                _format_speedup(comparison, side),
                _format_model_overhead(comparison, side),
                _format_compile_seconds(comparison, side),
                _format_peak_megabytes(comparison, side),
            )


def _print_rollout_table(comparisons: _Comparisons) -> None:
    print_table_header(
        "Connect Four, UCT with rollouts",
        "Trees, simulations",
        "Side",
        "ms",
        "Simulations/s",
        "Compile s",
        "Peak MB",
    )
    for (_, sizes), comparison in comparisons.items():
        for side, result in comparison.items():
            print_row(
                _format_sizes(sizes),
                side,
                _format_milliseconds(comparison, side),
                _format_simulation_rate(result),
                _format_compile_seconds(comparison, side),
                _format_peak_megabytes(comparison, side),
            )


def _print_tree_summary(comparisons: _Comparisons) -> None:
    for rule_name, title in _RULE_TITLES.items():
        for side in _list_sides(comparisons):
            speedups = [
                _compute_time_ratio(comparison, MCTX_SIDE, side)
                for (group, _), comparison in comparisons.items()
                if group == rule_name and {side, MCTX_SIDE} <= comparison.keys()
            ]
            if speedups:
                print(
                    f"- {title}, {side}: {format_ratio(statistics.geometric_mean(speedups))} mctx "
                    f"(geometric mean of {len(speedups)}), lowest {format_ratio(min(speedups))}."
                )


def _print_game_summary(comparisons: _Comparisons) -> None:
    for key, comparison in comparisons.items():
        for side in _list_sides({key: comparison}):
            print(
                f"- {_GAME_TITLES.get(key[0], key[0])}, {side}: "
                f"{_format_speedup(comparison, side)} mctx, "
                f"{_format_model_overhead(comparison, side)} the time of the env and network."
            )


def _print_rollout_summary(comparisons: _Comparisons) -> None:
    for side in _list_sides(comparisons):
        results = [comparison[side] for comparison in comparisons.values() if side in comparison]
        best = max(results, key=_compute_simulation_rate)
        rates = [
            f"{_format_simulation_rate(result)} at batch size {result.case.sizes[0]:,}"
            + (" (the highest)" if result is best else "")
            for result in results
            if result is best or result.case.sizes[0] == 4096
        ]
        print(f"- Rollouts, {side}, simulations/s: {', '.join(rates)}.")


def _print_compile_summary(comparisons: _Comparisons) -> None:
    for side in _list_sides(comparisons):
        ratios = [
            comparison[side].compilation.seconds / comparison[MCTX_SIDE].compilation.seconds
            for comparison in comparisons.values()
            if {side, MCTX_SIDE} <= comparison.keys()
        ]
        if ratios:
            print(
                f"- Compile time, {side}: {statistics.geometric_mean(ratios):.2f}x mctx's "
                f"(geometric mean of {len(ratios)}), highest {max(ratios):.2f}x."
            )


def _list_sides(comparisons: _Comparisons) -> list[str]:
    """Returns the sides that are no baseline, in the order of their first occurrence."""
    sides = dict.fromkeys(side for comparison in comparisons.values() for side in comparison)
    return [side for side in sides if side not in (MCTX_SIDE, MODEL_SIDE)]


def _join_sides(
    comparison: _Comparison, sides: list[str], format_cell: Callable[[_Comparison, str], str]
) -> str:
    cells = [format_cell(comparison, side) if side in comparison else _MISSING for side in sides]
    return " / ".join(cells) or _MISSING


def _compute_time_ratio(comparison: _Comparison, numerator: str, denominator: str) -> float:
    return (
        comparison[numerator].timing.median_seconds / comparison[denominator].timing.median_seconds
    )


def _compute_simulation_rate(result: _Success) -> float:
    return result.case.simulation_count / result.timing.median_seconds


def _format_sizes(sizes: tuple[int, ...]) -> str:
    return ", ".join(f"{size:,}" for size in sizes)


def _format_simulation_rate(result: _Success) -> str:
    rate = _compute_simulation_rate(result)
    return f"{rate / 1e6:,.1f}M" if rate >= 1e6 else f"{rate / 1e3:,.1f}k"


def _format_milliseconds(comparison: _Comparison, side: str) -> str:
    return f"{1000 * comparison[side].timing.median_seconds:,.2f}"


def _format_speedup(comparison: _Comparison, side: str) -> str:
    if MCTX_SIDE not in comparison:
        return _MISSING
    return format_ratio(_compute_time_ratio(comparison, MCTX_SIDE, side))


def _format_model_overhead(comparison: _Comparison, side: str) -> str:
    if MODEL_SIDE not in comparison:
        return _MISSING
    return f"{_compute_time_ratio(comparison, side, MODEL_SIDE):.3f}x"


def _format_visit_agreement(comparison: _Comparison, side: str) -> str:
    visits = comparison[side].timing.visits
    mctx_visits = comparison[MCTX_SIDE].timing.visits
    if visits is None or mctx_visits is None:
        return _MISSING
    is_equal = np.all(visits == mctx_visits, axis=-1)
    return "all" if is_equal.all() else f"{is_equal.sum():,} of {is_equal.size:,}"


def _format_compile_seconds(comparison: _Comparison, side: str) -> str:
    return f"{comparison[side].compilation.seconds:.1f}"


def _format_peak_megabytes(comparison: _Comparison, side: str) -> str:
    return format_megabytes(comparison[side].compilation.peak_bytes)
