"""`train`: checks its options, and starts or resumes a run."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import optax
from jax.sharding import Mesh

import jmcts
from jmcts.planning.ensemble import Search
from jmcts.training import compatibility, metrics, size_limits
from jmcts.training.adapters.network import Module, NetworkEvaluator
from jmcts.training.callbacks import Callback, validate_callbacks
from jmcts.training.checkpointing import serialization, store
from jmcts.training.config import Config
from jmcts.training.datasets.source import DatasetLike
from jmcts.training.datasets.trainer import DEFAULT_HELD_OUT_FRACTION, DatasetTrainer
from jmcts.training.description import (
    FORMAT_VERSION,
    RunDescription,
    RunSetup,
    read_description,
    write_description,
)
from jmcts.training.distributed import ProcessGroup
from jmcts.training.errors import RunError
from jmcts.training.examples import TargetFunction
from jmcts.training.identity.parameters import describe_parameters
from jmcts.training.losses import Loss
from jmcts.training.matches.opponents import Opponents, build_opponents
from jmcts.training.presets import get_env_name, restore_defaults
from jmcts.training.run_directory import contains_run, lock_run_directory
from jmcts.training.runner import Observers, Runner
from jmcts.training.schedule import Budget, Interval, Schedule
from jmcts.training.signals import defer_signals
from jmcts.training.timing import ActivityTimer
from jmcts.training.trainable import Trainable
from jmcts.training.trainer import Trainer
from jmcts.training.warm_start import WarmStart, create_placeholder_weights
from jmcts.utils.paths import validate_local_path
from jmcts.utils.pytrees import PyTree


def train(
    env: jmcts.Env,
    out: str | os.PathLike[str],
    config: Config | None = None,
    *,
    minutes: float | None = None,
    iterations: int | None = None,
    dataset: DatasetLike | None = None,
    held_out_fraction: float = DEFAULT_HELD_OUT_FRACTION,
    network: Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    targets: TargetFunction | None = None,
    search: Callable[[NetworkEvaluator], Search] | None = None,
    initial_weights: object = None,
    continue_from: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    save_seconds: float | None = None,
    save_iterations: int | None = None,
    opponents: Opponents = ("uct",),
    evaluate_seconds: float | None = None,
    evaluate_iterations: int | None = None,
    tensorboard: bool = False,
    report: metrics.Reporter = lambda row: None,
    seconds_spent: float = 0,
) -> NetworkEvaluator:
    """Trains a network by self-play or on a dataset, or resumes a run from its latest checkpoint.

    Exactly one of `minutes` and `iterations` must be given. Either is the budget of the whole run,
    including earlier calls.

    Args:
        env: The env, which must have `observe`.
        out: The run directory, on a local or mounted file system.
        config: The settings. Defaults to `preset(env, mesh=mesh)`, with the architecture of a run
            that is `initial_weights`, or to the configuration of `continue_from`. When a run is
            resumed, what a preset chose is replaced by the values in `run.json`.
        minutes: The budget in wall-clock time, including compilation and `seconds_spent`.
        iterations: The budget in iterations, which makes the run reproducible.
        dataset: Positions to fit instead of self-play: a `Dataset`, a `Batch`, a dict of their
            fields, an `.npz` file, a directory of such files, or a list of any of these.
        held_out_fraction: The share of `dataset` that only measures the loss, in whole episodes.
        network: A custom Flax Linen, Flax NNX or Equinox module; see `Trainer`.
        optimizer: A custom Optax optimizer; see `Trainer`.
        loss: A custom loss; see `Trainer`.
        targets: Computes further targets for the loss; see `Trainer`.
        search: Maps the current evaluator to the search of self-play; see `Trainer`.
        initial_weights: The weights to start from: a run as for `load`, even of another env, or
            any weights that `Trainer` takes. A run that has a checkpoint resumes from that instead.
        continue_from: A run of the same env to continue with other settings and a new budget. Its
            optimizer state, games and replay buffer are kept where the settings allow it.
        mesh: The devices to train on; see `Trainer`. If it spans processes, all of them must call
            this function, and only process 0 accesses `out`, evaluates and calls back.
        callbacks: Functions of `(metrics, evaluator)` to call after each iteration. Each may
            return a dictionary of further metrics to log, or raise `StopTraining`.
        save_seconds: The time between checkpoints. By default it is 30 seconds, or longer if they
            would take over 1% of the time.
        save_iterations: Also save after every multiple of this many iterations.
        opponents: The opponents of the evaluation matches, as a sequence or by name: `"uct"`,
            `"random"`, a run as for `load`, or an agent as for `match`. Each evaluation also rates
            the network against earlier ones. Empty for no matches of either kind.
        evaluate_seconds: The time between evaluations. With neither this nor
            `evaluate_iterations`, they are spaced to take about 3% of the time.
        evaluate_iterations: Evaluate after every multiple of this many iterations.
        tensorboard: Whether to also log metrics for TensorBoard.
        report: Called with each row of `metrics.jsonl`.
        seconds_spent: Time before this call that counts towards `minutes`.

    Returns:
        An evaluator for `jmcts.MCTS`, with the final weights.

    Raises:
        ValueError: If both or neither of `minutes` and `iterations` is given, an argument is out
            of range, `out` is a URL, or `dataset` is damaged or does not suit the env.
        MemoryError: If the configuration cannot fit in memory.
        RunError: If `out` contains another run or other files, or is in use; if training diverges;
            if a checkpoint cannot be saved or restored; or if the budget ends before any update.
        KeyboardInterrupt: After Ctrl-C, once the current iteration has been saved.
        SystemExit: With status 143 after SIGTERM, once the current iteration has been saved.
    """
    timer = ActivityTimer(time.monotonic() - seconds_spent)
    run_directory = validate_local_path("out", out)
    evaluation_interval = None
    if evaluate_seconds is not None or evaluate_iterations is not None:
        evaluation_interval = Interval.from_options(
            "evaluate", evaluate_seconds, evaluate_iterations
        )
    schedule = Schedule(
        budget=Budget.from_options(minutes, iterations),
        save_interval=Interval.from_options("save", save_seconds, save_iterations),
        evaluation_interval=evaluation_interval,
    )
    callbacks = validate_callbacks(callbacks)
    warm_start = WarmStart.from_options(initial_weights, continue_from)
    config = config or warm_start.create_config(env, run_directory, {}, mesh)
    processes = ProcessGroup(mesh)
    existing = _ExistingRun.find(run_directory, processes)
    config = existing.restore_defaults(config, processes)
    size_limits.check_setting_limits(config)

    if not existing.has_checkpoint:
        initial_weights = warm_start.load_initial_weights(env, network)
    elif existing.is_warm_start:
        initial_weights = create_placeholder_weights(env, config, network)
    else:
        initial_weights = None
    parts = {"optimizer": optimizer, "loss": loss, "targets": targets, "search": search}
    components: dict[str, object] = {
        name: "custom" for name, part in parts.items() if part is not None
    }
    options: dict[str, PyTree] = {
        "network": network,
        "optimizer": optimizer,
        "loss": loss,
        "initial_weights": initial_weights,
        "mesh": mesh,
    }
    trainer: Trainable
    if dataset is None:
        trainer = Trainer(env, config, targets=targets, search=search, **options)
    elif targets is not None or search is not None:
        raise ValueError(
            "targets and search apply to self-play, got a dataset too; a dataset's own targets "
            "are its extras"
        )
    else:
        trainer = DatasetTrainer(
            env, config, dataset, held_out_fraction=held_out_fraction, **options
        )
        components["dataset"] = trainer.dataset_description
    setup = RunSetup(trainer, network is not None, components, warm_start.origin)
    with timer.measure("compilation"):  # It is the first to trace the search.
        size_limits.check_training_memory(trainer, has_custom_network=setup.has_custom_network)
    _require_same_run_in_all_processes(processes, setup, schedule.budget)
    agents = processes.run_on_primary(lambda: build_opponents(env, config, opponents, network))

    with defer_signals() as pending_signal, contextlib.ExitStack() as stack:
        reporters = [report]

        def open_outputs() -> None:
            existing.describe_new_run(setup)
            if tensorboard:
                reporters.append(stack.enter_context(metrics.open_tensorboard(run_directory)))

        processes.run_on_primary(lambda: stack.enter_context(existing.lock(setup)))
        if existing.has_checkpoint:
            # Nothing is compiled until the checkpoint shows that some of the budget is left.
            processes.run_on_primary(open_outputs)
            initial = serialization.restore_run_state(run_directory, trainer, processes)
        else:
            with timer.measure("compilation"):
                trainer.start_compilation()
                processes.run_on_primary(open_outputs)  # It compiles the env's probes meanwhile.
                initial = serialization.RunState(warm_start.create_state(setup, processes))
        runner = Runner(
            run_directory,
            trainer,
            initial,
            schedule=schedule,
            observers=Observers(agents or {}, callbacks, reporters),
            pending_signal=pending_signal,
            timer=timer,
            prepare_save=lambda: existing.upgrade_format(setup),
        )
        del initial  # The first step replaces its buffers.
        runner.run_until_done()
    return trainer.evaluator(runner.state)


@dataclasses.dataclass
class _ExistingRun:
    """What the run directory held before this call. Only the primary has the description."""

    directory: Path
    description: RunDescription | None
    has_checkpoint: bool
    is_warm_start: bool

    @classmethod
    def find(cls, directory: Path, processes: ProcessGroup) -> _ExistingRun:
        description = processes.run_on_primary(
            lambda: read_description(directory) if contains_run(directory) else None
        )
        flags = [False, False]
        if description is not None:
            flags = [bool(store.list_iterations(directory)), bool(description["origin"])]
        has_checkpoint, is_warm_start = map(bool, processes.all_gather(flags)[0])
        return cls(directory, description, has_checkpoint, is_warm_start)

    def restore_defaults(self, config: Config, processes: ProcessGroup) -> Config:
        """Gives a preset the values that it had on the hardware and in the release of the run."""
        description = self.description
        stored = processes.broadcast_json(
            description and [description["config"], description["preset_settings"]]
        )
        return restore_defaults(config, *stored) if stored else config

    @contextlib.contextmanager
    def lock(self, setup: RunSetup) -> Iterator[None]:
        """Locks the directory for the `with` block, if it is free or has the run of `setup`."""
        # The check precedes the lock, whose file would change a rejected directory.
        if self.description is not None:
            compatibility.require_same_run(self.directory, self.description, setup)
        with lock_run_directory(self.directory, is_new_run=self.description is None):
            if bool(store.list_iterations(self.directory)) != self.has_checkpoint:
                raise RunError(f"{self.directory} is in use by another process")
            yield

    def describe_new_run(self, setup: RunSetup) -> None:
        """Writes `run.json` into the locked directory, unless it has a checkpoint."""
        if not self.has_checkpoint:
            write_description(self.directory, setup)
            self.description = None

    def upgrade_format(self, setup: RunSetup) -> None:
        """Rewrites an older `run.json`, which must not describe a checkpoint of the new format."""
        if self.description is not None and self.description["format_version"] < FORMAT_VERSION:
            write_description(self.directory, setup)
            self.description = None


def _require_same_run_in_all_processes(
    processes: ProcessGroup, setup: RunSetup, budget: Budget
) -> None:
    if processes.is_single_process:
        return
    trainer = setup.trainer
    settings = [
        get_env_name(trainer.env),
        describe_parameters(trainer.env),
        dataclasses.asdict(trainer.config),
        type(trainer.model.module).__name__,
        dict(setup.components),
        dict(setup.origin),
        dataclasses.asdict(budget),
    ]
    content = json.dumps(settings, sort_keys=True).encode()
    digests = processes.all_gather(list(hashlib.sha256(content).digest()))
    if (digests != digests[0]).any():
        raise RunError("the processes differ in their env, configuration or budget")
