"""`jmcts train`: training into a run directory."""

import dataclasses
import functools
import inspect
import sys
import time
import typing
from collections.abc import Mapping, Sequence
from json import dumps
from pathlib import Path
from typing import Annotated

import jax
import tyro

from jmcts import Env, training
from jmcts.cli import devices
from jmcts.cli.config_options import (
    IMPORTABLE_SETTINGS,
    get_overrides,
    make_config_options,
    use_setting_names,
)
from jmcts.cli.distributed import DistributedOptions
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.options import (
    OptionalFloat,
    OptionalInt,
    OptionalPath,
)
from jmcts.cli.output import make_progress_bar
from jmcts.cli.user_modules import OptionalReference, import_instance, import_object
from jmcts.training.datasets.trainer import DEFAULT_HELD_OUT_FRACTION
from jmcts.training.timing import TIME_METRICS
from jmcts.training.warm_start import WarmStart
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_float, validate_int

_MIN_GAMES_PER_DEVICE = 32  # A smaller batch would underuse the device in network calls.
_MIN_POSITIONS_PER_DEVICE = 128  # of a batch from a dataset
_DEFAULT_MINUTES = 10
_MAX_MINUTES = 1e9
_MAX_STARTUP_SECONDS = 5
_DATASET_OPTION = tyro.conf.arg(metavar="PATH [PATH ...]", help_behavior_hint="")

if typing.TYPE_CHECKING:

    class ConfigOverrides:
        """A dataclass with one optional field for each field of `training.Config`."""

else:
    ConfigOverrides = make_config_options("ConfigOverrides")


@dataclasses.dataclass(frozen=True)
class ComponentOptions:
    """Your own functions, as for training.train."""

    loss: OptionalReference = None
    """The loss, a function of (outputs, batch)."""
    targets: OptionalReference = None
    """Further targets for the loss, a function of a trajectory."""
    search: OptionalReference = None
    """The search of self-play, a function of the evaluator, or of env and the evaluator."""
    callbacks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="[MODULE:NAME ...]")] = ()
    """Functions of (metrics, evaluator) to call after each iteration."""

    def import_components(self, env: Env) -> dict[str, PyTree]:
        """Imports the functions that are named.

        Args:
            env: The first argument of a `search` whose first parameter is called `env`.

        Returns:
            Keyword arguments for `training.train`.

        Raises:
            ValueError: If a name is malformed or is not in its module.
            ImportError: If a module cannot be imported.
        """
        components = {
            name: import_object(f"--{name}", reference)
            for name in ("loss", "targets", "search")
            if (reference := getattr(self, name)) is not None
        }
        search = components.get("search")
        if callable(search) and list(inspect.signature(search).parameters)[:1] == ["env"]:
            components["search"] = functools.partial(search, env)
        callbacks = [import_object("--callbacks", reference) for reference in self.callbacks]
        return components | {"callbacks": callbacks}


def run_command(
    environment: EnvOptions,
    config: ConfigOverrides,
    components: ComponentOptions,
    cluster: DistributedOptions,
    out: Path,
    minutes: OptionalFloat = None,
    iterations: OptionalInt = None,
    dataset: Annotated[tuple[Path, ...] | None, _DATASET_OPTION] = None,
    held_out_fraction: OptionalFloat = None,
    initial_weights: OptionalPath = None,
    continue_from: OptionalPath = None,
    save_seconds: OptionalFloat = None,
    save_iterations: OptionalInt = None,
    opponents: Annotated[tuple[str, ...], tyro.conf.arg(metavar="[AGENT ...]")] = ("uct",),
    evaluate_seconds: OptionalFloat = None,
    evaluate_iterations: OptionalInt = None,
    tensorboard: bool = False,
    json: bool = False,
) -> None:
    """Train a network by self-play or on a dataset. The same command again resumes the run.

    Args:
        environment: The environment.
        config: Overrides of the env's preset.
        components: Your own functions.
        cluster: Several processes, which all run the same command.
        out: The run directory.
        minutes: Wall-clock time for the whole run, compilation included (10 by default).
        iterations: Stop after this many iterations instead, which makes the run reproducible.
        dataset: Fit these .npz files, or directories of them, instead of playing.
        held_out_fraction: The share of the dataset that only measures the loss (0.05).
        initial_weights: Start from the weights of this run, which may be of another env.
        continue_from: Continue this run in --out, with its settings as the defaults.
        save_seconds: The time between checkpoints (30, or more if they are slow to write).
        save_iterations: Also save after every multiple of this many iterations.
        opponents: The opponents of the evaluation matches: uct, random, or runs. The network is
            also rated against earlier ones. With no value there are no matches.
        evaluate_seconds: The time between evaluations (by default they take about 3% of the run).
        evaluate_iterations: Evaluate after every multiple of this many iterations.
        tensorboard: Also log for TensorBoard.
        json: Print the latest value of each metric as JSON, with the seconds of each activity.

    Raises:
        ValueError: If an option is invalid, `out` holds another run, or training diverges.
    """
    if minutes is not None:
        validate_float("--minutes", minutes, above=0, maximum=_MAX_MINUTES)
    for option, seconds in (
        ("--save-seconds", save_seconds),
        ("--evaluate-seconds", evaluate_seconds),
    ):
        if seconds is not None:
            validate_float(option, seconds, minimum=0)
    for option, count in (
        ("--iterations", iterations),
        ("--save-iterations", save_iterations),
        ("--evaluate-iterations", evaluate_iterations),
    ):
        if count is not None:
            validate_int(option, count)
    if dataset == ():
        raise ValueError("--dataset needs a file or a directory")
    if held_out_fraction is None:
        held_out_fraction = DEFAULT_HELD_OUT_FRACTION
    elif dataset is None:
        raise ValueError("--held-out-fraction requires --dataset")
    cluster.connect_processes()
    env = environment.build_env()
    overrides = get_overrides(config)
    imported = components.import_components(env)
    for name in IMPORTABLE_SETTINGS:
        if ":" in str(overrides.get(name)):
            imported[name] = import_instance(f"--{name}", str(overrides.pop(name)), env)
    warm_start = WarmStart.from_options(initial_weights, continue_from)
    with use_setting_names(overrides):
        all_devices = devices.make_mesh(devices.count_devices())
        run_config = warm_start.create_config(env, out, overrides, all_devices)
    if minutes is None and iterations is None:
        minutes = _DEFAULT_MINUTES
    if dataset:
        mesh = devices.make_mesh(run_config.batch_size // _MIN_POSITIONS_PER_DEVICE)
    else:
        mesh = devices.make_mesh(run_config.num_games // _MIN_GAMES_PER_DEVICE)
    devices.print_device(mesh)
    latest_metrics: dict[str, float] = {}

    with make_progress_bar() as progress_bar, use_setting_names(["held_out_fraction"]):
        total = iterations or round(60 * (minutes or 0))
        task = progress_bar.add_task("compiling", total=total)

        def report_metrics(metrics: Mapping[str, float]) -> None:
            latest_metrics.update(metrics)
            completed = metrics["iteration"] if iterations else min(metrics["seconds"], total)
            description = _format_metrics(latest_metrics, env, opponents)
            progress_bar.update(task, completed=completed, description=description)
            if any(name.startswith(("score", "elo")) for name in metrics):
                line = f"{metrics['seconds']:4.0f} s  {_format_metrics(metrics, env, opponents)}"
                progress_bar.console.print(line, highlight=False, markup=False)

        try:
            training.train(
                env,
                out,
                run_config,
                minutes=minutes,
                iterations=iterations,
                dataset=dataset,
                held_out_fraction=held_out_fraction,
                **imported,
                initial_weights=initial_weights,
                continue_from=continue_from,
                mesh=mesh,
                save_seconds=save_seconds,
                save_iterations=save_iterations,
                opponents=opponents,
                evaluate_seconds=evaluate_seconds,
                evaluate_iterations=evaluate_iterations,
                tensorboard=tensorboard,
                report=report_metrics,
                # Python's start-up and the imports count towards `minutes`.
                seconds_spent=min(time.process_time(), _MAX_STARTUP_SECONDS),
            )
        except (KeyboardInterrupt, SystemExit):
            progress_bar.console.print(
                "Stopped. The same command resumes from the newest checkpoint."
            )
            raise
        progress_bar.update(task, completed=total, description="done")

    if jax.process_index() > 0:
        return
    if json:
        print(dumps(latest_metrics))
    elif latest_metrics:
        print(_format_times(latest_metrics), file=sys.stderr)
        print(f"Saved in {out}")
    else:
        print(f"The budget is already spent in {out}")


def _format_times(metrics: Mapping[str, float]) -> str:
    times = {activity: metrics.get(name, 0.0) for activity, name in TIME_METRICS.items()}
    total_seconds = sum(times.values())
    parts = [
        f"{activity.replace('_', '-')} {seconds:.1f} s ({seconds / total_seconds:.1%})"
        for activity, seconds in times.items()
        if seconds
    ]
    return f"Time: {', '.join(parts)}"


def _format_metrics(metrics: Mapping[str, float], env: Env, opponents: Sequence[str]) -> str:
    parts = []
    if "moves_per_second" in metrics:
        parts.append(f"{metrics['moves_per_second']:,.0f} moves/s")
    if "loss" in metrics:
        parts.append(f"loss {metrics['loss']:.3f}")
    if "held_out_loss" in metrics:
        parts.append(f"held-out loss {metrics['held_out_loss']:.3f}")
    if "elo_upper" in metrics:
        parts.append(f"Elo {metrics['elo']:+.0f} +/- {metrics['elo_upper'] - metrics['elo']:.0f}")
    if env.num_players == 1 and "mean_return" in metrics:
        parts.append(f"return {metrics['mean_return']:.3g}")
    for index, opponent in enumerate(opponents):
        score = metrics.get(f"score_{opponent}" if index else "score")
        if score is not None:
            parts.append(f"{score:.0%} against {'UCT' if opponent == 'uct' else opponent}")
    return "  ".join(parts)
