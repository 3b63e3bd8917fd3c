"""`jmcts study`: runs a study, and writes its tables and plot."""

import itertools
from json import dumps
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro

from jmcts import envs
from jmcts.cli import devices
from jmcts.cli.options import (
    OptionalInt,
    OptionalPath,
)
from jmcts.cli.output import make_progress_bar, print_table
from jmcts.cli.positions import read_batches
from jmcts.studies import ensemble, grid_world, parallel, runner
from jmcts.studies.problems import LabeledPositions
from jmcts.studies.tables import build_tables
from jmcts.utils.validation import validate_int

_MAX_SEEDS = 2**20
_MAX_SIMULATIONS = 2**20


def run_command(
    name: tyro.conf.Positional[Literal["gridworld", "parallel", "ensemble"]],
    out: Path = Path("results"),
    seeds: OptionalInt = None,
    simulations: OptionalInt = None,
    positions: OptionalPath = None,
    window: bool = False,
    all_games: bool = False,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Run a study. If it is interrupted, the same command resumes after the finished experiments.

    Args:
        name: gridworld compares offline and online planning with a Q network; parallel, the
            schemes for pending simulations; ensemble, the ways to split a budget into trees.
        out: The output directory for the tables, JSON and plot.
        seeds: The number of repetitions of each experiment.
        simulations: The number of simulations for each search.
        positions: parallel and ensemble: solved Connect Four positions, as for eval.
        window: parallel: start a simulation as each one ends, instead of in rounds.
        all_games: parallel: five MinAtar games, instead of the two that compile quickly.
        seed: The random seed. The same seed gives the same results, apart from times.
        json: Print JSON instead of tables.

    Raises:
        ValueError: If an option is invalid or applies to another study.
    """
    # An option that is not given takes the study's own default.
    options = {"seed": validate_int("--seed", seed, minimum=0)}
    if seeds is not None:
        options["num_seeds"] = validate_int("--seeds", seeds, minimum=2, maximum=_MAX_SEEDS)
    if simulations is not None:
        options["num_simulations"] = validate_int(
            "--simulations", simulations, maximum=_MAX_SIMULATIONS
        )
    if positions is not None and name == "gridworld":
        raise ValueError("--positions applies to parallel and ensemble, not to gridworld")
    if (window or all_games) and name != "parallel":
        raise ValueError(f"--window and --all-games apply to parallel, not to {name}")
    solved_positions = None if positions is None else _read_solved_positions(positions)

    if name == "gridworld":
        study = grid_world.build_study(**options)
    elif name == "ensemble":
        study = ensemble.build_study(solved_positions=solved_positions, **options)
    else:
        study = parallel.build_study(
            solved_positions=solved_positions, window=window, all_games=all_games, **options
        )

    # Rollouts dominate the time of every study, even where it has a small network.
    with devices.use_fastest_device(tree_count=study.batch_size, uses_network=False):
        devices.print_device(devices.make_mesh(study.batch_size))
        with make_progress_bar() as progress_bar:
            task = progress_bar.add_task("experiments", total=len(study.experiments))
            measurements = runner.run_study(study, out, lambda: progress_bar.advance(task))

    report = runner.write_results(study, measurements, out)
    if json:
        print(dumps(report))
        return
    for table in build_tables(measurements):
        print(table.title)
        print_table(table.headings, table.rows)
    print(f"Brackets hold 95% intervals. The tables, JSON and plot are in {out}")


def _read_solved_positions(path: Path) -> LabeledPositions:
    env = envs.ConnectFour()
    batches = list(itertools.islice(read_batches(env, jax.random.key(0), path, _MAX_SEEDS), 2))
    if len(batches) > 1 or len(batches[0].positions) < 2:
        raise ValueError(f"{path} must contain from 2 to {_MAX_SEEDS:,} positions")
    q = np.nan_to_num(batches[0].outcomes, nan=-np.inf)
    return LabeledPositions(env, batches[0].states, q)
