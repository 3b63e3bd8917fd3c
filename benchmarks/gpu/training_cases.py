"""The training cases of the `gpu` section. Each has a goal, and needs the device to itself."""

import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.commands import CommandError
from benchmarks.gpu.pool import WorkerError, call_in_new_process
from benchmarks.gpu.worker import DeviceInfo
from benchmarks.markdown import print_row, print_table_header
from benchmarks.strength import DEFAULT_SIMULATIONS, measure_strength
from jmcts import envs

# turbozero's published Othello epoch plays 1,024 x 128 positions, and trains on 256 x 4,096.
SAMPLES_PER_POSITION = 8
_THROUGHPUT_TIMEOUT_SECONDS = 420
_MIN_TIMED_ITERATIONS = 2

Settings = Mapping[str, bool | int | float | str]


class Measurement(NamedTuple):
    """A figure to compare with a goal, and the conditions under which it was measured."""

    value: float
    details: str


@dataclasses.dataclass(frozen=True)
class TrainingCase:
    """One figure of training.

    Attributes:
        name: The name that `--cases` matches.
        measure: Runs the case in other processes. Its argument is the table of solved positions
            if `needs_positions`, and it has none otherwise.
        value_format: The format string of the figure and of its goal.
        goal: The goal on one H100 or H200, or None for a case with reduced sizes.
        needs_positions: Whether the case requires `--positions`.
    """

    name: str
    measure: Callable[..., Measurement]
    value_format: str
    goal: float | None = None
    needs_positions: bool = False


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """The measurement of a case. If it failed, `measurement` is None and `error` says why."""

    case: TrainingCase
    measurement: Measurement | None = None
    error: str | None = None


def measure_mistakes(train_options: str, num_simulations: int, positions: Path) -> Measurement:
    """Runs `jmcts train connect-four` with `train_options`, then `jmcts eval` on `positions`."""
    strength = measure_strength(positions, train_options.split(), num_simulations=num_simulations)
    details = [
        f"`{train_options}` took {strength.train_seconds:.0f} s for {strength.move_count:,} moves",
        f"PUCT with {num_simulations} simulations",
        *(f"{name} {rate:.1%}" for name, rate in strength.set_mistake_rates.items()),
    ]
    return Measurement(strength.mistake_rate, "; ".join(details))


def measure_throughput(settings: Settings, min_seconds: float) -> Measurement:
    """Times training iterations on Othello in this process, on the default device.

    Args:
        settings: Changes to the preset. `num_updates` is set from `SAMPLES_PER_POSITION`.
        min_seconds: The minimum total duration of the timed iterations.

    Returns:
        The simulations per second, with the time of the updates included.

    Raises:
        FloatingPointError: If training encounters NaN or infinity.
    """
    # Flax and Orbax take seconds to import, and the pool's workers need neither.
    from jmcts import training
    from jmcts.training.faults import FAULT_MESSAGES

    env = envs.from_pgx("othello")
    config = training.preset(env, **settings)
    position_count = config.num_games * config.num_moves
    num_updates = math.ceil(SAMPLES_PER_POSITION * position_count / config.batch_size)
    trainer = training.Trainer(env, dataclasses.replace(config, num_updates=num_updates))
    state = trainer.init(jax.random.key(0))

    def run_iteration() -> bool:
        """Returns whether the iteration updated the network."""
        nonlocal state
        state, metrics = jax.block_until_ready(trainer.step(state))
        if faults := [name for name in FAULT_MESSAGES if metrics[name]]:
            raise FloatingPointError(f"training reported {', '.join(faults)}")
        return bool(metrics["updates"])

    # The first iterations compile, and skip their updates until some positions have targets.
    while not run_iteration():
        pass
    start_time = time.perf_counter()
    iteration_count = 0
    seconds = 0.0
    while iteration_count < _MIN_TIMED_ITERATIONS or seconds < min_seconds:
        run_iteration()
        iteration_count += 1
        seconds = time.perf_counter() - start_time
    details = (
        f"{config.num_blocks} x {config.width} ResNet; {config.num_simulations} simulations; "
        f"{iteration_count} iterations of {config.num_games:,} games x {config.num_moves} moves "
        f"and {num_updates} updates x {config.batch_size:,} positions in {seconds:.1f} s"
    )
    simulation_count = iteration_count * position_count * config.num_simulations
    return Measurement(simulation_count / seconds, details)


def _create_mistakes_case(
    train_options: str, num_simulations: int, goal: float | None = None
) -> TrainingCase:
    measure = functools.partial(measure_mistakes, train_options, num_simulations)
    return TrainingCase(
        "training/connect_four", measure, "{:.2%} mistakes", goal, needs_positions=True
    )


def _create_throughput_case(
    settings: Settings, min_seconds: float, goal: float | None = None
) -> TrainingCase:
    measure = functools.partial(
        call_in_new_process,
        measure_throughput,
        {"network": "resnet", "bfloat16": True, **settings},
        min_seconds,
        timeout=_THROUGHPUT_TIMEOUT_SECONDS,
    )
    return TrainingCase("training/othello", measure, "{:,.0f} simulations/s", goal)


GPU_TRAINING_CASES = [
    _create_mistakes_case("--minutes 2", DEFAULT_SIMULATIONS, goal=0.005),
    _create_throughput_case(
        {"num_blocks": 8, "width": 128, "num_simulations": 128}, min_seconds=15, goal=1_200_000
    ),
]

CPU_TRAINING_CASES = [
    _create_mistakes_case(
        "--iterations 3 --width 16 --num-games 16 --batch-size 32 --opponents", num_simulations=8
    ),
    _create_throughput_case(
        {"num_blocks": 1, "width": 8, "num_simulations": 8, "num_games": 4, "batch_size": 32},
        min_seconds=0.3,
    ),
]


def run_training_case(case: TrainingCase, solved_positions: Path | None) -> TrainingResult:
    """Measures `case`, and returns a failure of its processes as the result's `error`."""
    arguments = [solved_positions] if case.needs_positions else []
    try:
        return TrainingResult(case, case.measure(*arguments))
    except (CommandError, WorkerError) as error:
        return TrainingResult(case, error=str(error))


def format_training_json_line(device: DeviceInfo, result: TrainingResult) -> str:
    """Returns one result as a line of JSON, with null for what was not measured."""
    record = {
        "name": result.case.name,
        "device": device.kind,
        "jax_version": device.jax_version,
        "value": result.measurement and result.measurement.value,
        "goal": result.case.goal,
        "details": result.measurement and result.measurement.details,
        "error": result.error,
    }
    return json.dumps(record)


def print_training_report(device: DeviceInfo, results: Sequence[TrainingResult]) -> None:
    """Prints each figure beside its goal."""
    title = f"Training: {device.kind}, JAX {device.jax_version}"
    print_table_header(title, "Case", "Measured", "Goal on an H100 or H200", "Details")
    for result in results:
        case = result.case
        goal = "none at these sizes" if case.goal is None else case.value_format.format(case.goal)
        if result.measurement:
            value = case.value_format.format(result.measurement.value)
            print_row(case.name, value, goal, result.measurement.details)
        else:
            print_row(case.name, "failed", goal, str(result.error).strip().splitlines()[-1][:300])
