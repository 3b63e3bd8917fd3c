"""Connect Four strength: `jmcts train`, then `jmcts eval` on solved positions."""

import json
import shlex
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import run_jmcts
from benchmarks.markdown import print_row, print_table_header

DEFAULT_SEEDS = (0, 1, 2)
DEFAULT_MINUTES = 10
DEFAULT_SIMULATIONS = 600


class Strength(NamedTuple):
    """The cost and the result of one training run."""

    train_seconds: float  # of the command, from start to exit
    move_count: int  # in self-play
    mistake_rate: float  # over all positions
    set_mistake_rates: dict[str, float]


def measure_strength(
    solved_positions: Path,
    train_options: Sequence[str],
    eval_options: Sequence[str] = (),
    num_simulations: int = DEFAULT_SIMULATIONS,
) -> Strength:
    """Trains in a temporary directory, and counts PUCT's mistakes with the trained network.

    Args:
        solved_positions: The table for `jmcts eval`.
        train_options: Arguments for `jmcts train`, its budget included.
        eval_options: Further arguments for `jmcts eval`.
        num_simulations: The simulations for each position.

    Returns:
        The measurements.

    Raises:
        CommandError: If either command fails.
    """
    train_command = f"train connect-four --out run --json {shlex.join(train_options)}"
    eval_command = (
        f"eval connect-four --run run --json --rule puct --simulations {num_simulations} "
        + shlex.join(["--positions", str(solved_positions.resolve()), *eval_options])
    )
    with tempfile.TemporaryDirectory() as directory:
        training_run = run_jmcts(directory, train_command)
        report = json.loads(run_jmcts(directory, eval_command).stdout)
    return Strength(
        train_seconds=training_run.seconds,
        move_count=int(json.loads(training_run.stdout)["moves"]),
        mistake_rate=report["mistake_rate"],
        set_mistake_rates={name: row["mistake_rate"] for name, row in report["sets"].items()},
    )


def report_strength(
    solved_positions: Path,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    minutes: float = DEFAULT_MINUTES,
    train_options: Sequence[str] = (),
    eval_options: Sequence[str] = (),
) -> None:
    """Prints each seed's mistakes as soon as they are known, then the median of each column."""
    budget_options = ["--minutes", f"{minutes:g}", *train_options]
    title = (
        f"Mistakes in per cent after `train connect-four {shlex.join(budget_options)}`, "
        f"with PUCT and {DEFAULT_SIMULATIONS} simulations"
    )
    if eval_options:
        title += f" and `{shlex.join(eval_options)}`"
    rows: list[list[float]] = []
    for seed in seeds:
        result = measure_strength(
            solved_positions, ["--seed", str(seed), *budget_options], eval_options
        )
        if not rows:
            print_table_header(title, "Run", "Seconds", "Moves", *result.set_mistake_rates, "All")
        rates = [*result.set_mistake_rates.values(), result.mistake_rate]
        rows.append([result.train_seconds, result.move_count, *rates])
        _print_strength_row(f"Seed {seed}", *rows[-1])
    _print_strength_row("Median", *map(statistics.median, zip(*rows, strict=True)))


def _print_strength_row(name: str, seconds: float, move_count: float, *rates: float) -> None:
    percentages = [f"{100 * rate:.2f}" for rate in rates]
    print_row(name, f"{seconds:.0f}", f"{move_count:,.0f}", *percentages)
