"""Times jmcts beside those of its peers that are installed, and prints Markdown tables."""

import argparse
import importlib
import os
import shlex
import sys
from pathlib import Path

import jax

from benchmarks import gpu, kernels, strength
from benchmarks.commands import CommandError
from benchmarks.kernels.compilation import MissingCompilerError
from benchmarks.selection import CaseSelectionError

# The module, function and arguments of each default section. They are imported on demand, since
# `gpu` and `kernels` need none of their dependencies.
SECTIONS = {
    "puct": ("tree", "report_grid", "PUCT"),
    "gumbel": ("tree", "report_grid", "Gumbel"),
    "rollouts": ("connect_four", "report_rollouts"),
    "network": ("connect_four", "report_network"),
    "growth": ("tree", "report_growth"),
    "selfplay": ("selfplay", "report_throughput"),
    "planning": ("planning", "report_planning"),
    "parallel": ("parallel", "report_parallel"),
    "pgx": ("pgx_games", "report_pgx_games"),
    "features": ("features", "report_features"),
    "extremes": ("extremes", "report_extremes"),
    "commands": ("commands", "report_commands"),
    "datasets": ("datasets", "report_value_network"),
}
STANDALONE_SECTIONS = ("gpu", "kernels", "strength")


def parse_arguments() -> argparse.Namespace:
    """Parses and validates the command line."""
    choices = f"any of {', '.join(SECTIONS)}, or one of {', '.join(STANDALONE_SECTIONS)} alone"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{choices}; the default is all of the former",
    )
    parser.add_argument(
        "--cases",
        default="",
        metavar="REGEX",
        help="gpu, kernels: only the cases whose names contain a match",
    )
    parser.add_argument("--verbose", action="store_true", help="kernels: list each loop's kernels")
    parser.add_argument(
        "--command-buffers",
        action=argparse.BooleanOptionalAction,
        help="gpu: whether loops go into command buffers; a GPU measures both by default",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="gpu: also write each result as a JSON line"
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=gpu.DEFAULT_WORKER_COUNT,
        metavar="COUNT",
        help="gpu: processes that compile at once (default: %(default)s)",
    )
    parser.add_argument(
        "--positions",
        type=Path,
        metavar="FILE",
        help="datasets, gpu, strength: solved Connect Four positions, as for `jmcts eval`",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=strength.DEFAULT_SEEDS,
        metavar="SEED",
        help="strength: one training run for each (default: %(default)s)",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=strength.DEFAULT_MINUTES,
        help="strength: the duration of each run (default: %(default)s)",
    )
    for command, example in (("train", "--line-length 0"), ("eval", "--solver off")):
        parser.add_argument(
            f"--{command}-options",
            type=shlex.split,
            default=[],
            metavar="OPTIONS",
            help=f"strength: further options of `jmcts {command}`, with absolute paths, "
            f"as in --{command}-options='{example}'",
        )
    arguments = parser.parse_args()
    if arguments.positions and not arguments.positions.is_file():
        parser.error(f"--positions {arguments.positions} is not a file")
    if arguments.sections == ["strength"] and not arguments.positions:
        parser.error("strength requires --positions FILE")
    if arguments.sections not in [[name] for name in STANDALONE_SECTIONS]:
        for name in arguments.sections:
            if name not in SECTIONS:
                parser.error(f"expected {choices}, got {name!r}")
    return arguments


def run_sections(names: list[str], solved_positions: Path | None = None) -> None:
    """Runs the named sections of `SECTIONS` in this process."""
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} host cores")
    # The first compilation in a process also pays for starting the compiler.
    jax.jit(lambda key: jax.random.normal(key))(jax.random.key(0))
    for name in names:
        module_name, function_name, *arguments = SECTIONS[name]
        options = {"solved_positions": solved_positions} if name == "datasets" else {}
        module = importlib.import_module(f"benchmarks.{module_name}")
        getattr(module, function_name)(*arguments, **options)


def main() -> None:
    """Runs the sections that the command line names. The exit status is 1 if a case failed."""
    arguments = parse_arguments()
    failed_names = []
    try:
        if arguments.sections == ["gpu"]:
            results = gpu.run_section(
                arguments.cases,
                arguments.command_buffers,
                arguments.output,
                arguments.workers,
                arguments.positions,
            )
            failed_names = [result.case.name for result in results if result.error]
        elif arguments.sections == ["kernels"]:
            failed_names = kernels.run_section(arguments.cases, arguments.verbose)
        elif arguments.sections == ["strength"]:
            strength.report_strength(
                arguments.positions,
                arguments.seeds,
                arguments.minutes,
                arguments.train_options,
                arguments.eval_options,
            )
        else:
            run_sections(arguments.sections or list(SECTIONS), arguments.positions)
    except (MissingCompilerError, CaseSelectionError, CommandError) as error:
        sys.exit(f"error: {error}")
    if failed_names:
        sys.exit(f"error: these cases failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
