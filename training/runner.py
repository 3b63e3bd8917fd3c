"""The iterations of a run, with its checkpoints, evaluations, callbacks and metrics."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jmcts.backend.config import get_default_platform
from jmcts.planning.agents import StatefulAgent
from jmcts.training import plots
from jmcts.training.callbacks import Callback, run_callbacks
from jmcts.training.checkpointing import serialization, store
from jmcts.training.checkpointing.writer import CheckpointWriter
from jmcts.training.distributed import ProcessGroup
from jmcts.training.errors import RunError
from jmcts.training.faults import FAULT_MESSAGES
from jmcts.training.matches.periodic_evaluation import PeriodicEvaluation
from jmcts.training.metrics import MetricsLog, MetricsRow, Reporter
from jmcts.training.schedule import Schedule
from jmcts.training.signals import PendingSignal
from jmcts.training.timing import ActivityTimer
from jmcts.training.trainable import Trainable
from jmcts.utils.pytrees import count_bytes

_LOG_INTERVAL_SECONDS = 2.0
# Under the default value target, the first update is in this iteration at the latest.
_MIN_ITERATIONS_WITHOUT_UPDATE = 2
_MAX_FINAL_SAVE_SHARE = 0.25  # of a time budget, however slow the disk is predicted to be
_LOSS_METRICS = ("loss", "policy_loss", "value_loss")


class Observers(NamedTuple):
    """Everything that follows a run's progress. Only the primary process uses it.

    Attributes:
        opponents: The agents to evaluate against, by name.
        callbacks: Called after each iteration.
        reporters: Called with each row of `metrics.jsonl`.
    """

    opponents: Mapping[str, StatefulAgent]
    callbacks: Sequence[Callback]
    reporters: Sequence[Reporter]


class _Status(NamedTuple):
    """The inputs to the loop's decisions, which are equal in all processes."""

    progress: float
    is_budget_spent: bool
    is_stopped: bool  # by a callback or a signal
    is_checkpoint_due: bool  # by an explicit interval, so that the run waits for it
    is_default_checkpoint_due: bool  # It is written in the background.
    is_evaluation_due: bool

    @property
    def is_final(self) -> bool:
        return self.is_budget_spent or self.is_stopped


class Runner:
    """A run in progress.

    Args:
        run_directory: The locked run directory.
        trainer: The source of iterations.
        initial: The state that the run starts or resumes from.
        schedule: The budget and the intervals.
        observers: The opponents, callbacks and reporters.
        pending_signal: Stops the run once it is set.
        timer: Its start is the time from which this call counts towards the budget.
        prepare_save: Called in the primary process before each checkpoint.

    Attributes:
        state: The trainer's current state.
    """

    def __init__(
        self,
        run_directory: Path,
        trainer: Trainable,
        initial: serialization.RunState,
        *,
        schedule: Schedule,
        observers: Observers,
        pending_signal: PendingSignal,
        timer: ActivityTimer,
        prepare_save: Callable[[], None],
    ) -> None:
        self._run_directory = run_directory
        self._trainer = trainer
        self._schedule = schedule
        self._observers = observers
        self._pending_signal = pending_signal
        self._processes = ProcessGroup(trainer.mesh)
        self._prepare_save = prepare_save
        self.state = initial.state
        self._has_updates = initial.has_updates
        self._timer = timer
        self._start_time = timer.start_time - initial.elapsed_seconds
        self._first_iteration = initial.iteration
        self._iteration = self._first_iteration
        self._iteration_seconds = 0.0  # of the latest iteration
        self._is_stop_requested = False
        self._evaluation = PeriodicEvaluation(
            trainer.env,
            trainer.config,
            observers.opponents,
            timer=timer,
            deadline=self._start_time + schedule.budget.deadline,
            has_explicit_interval=schedule.evaluation_interval is not None,
        )
        mesh = trainer.mesh
        platform = mesh.local_devices[0].platform if mesh else get_default_platform()
        self._writer = CheckpointWriter(
            count_bytes(jax.tree.leaves(self.state)), trains_on_cpu=platform == "cpu"
        )
        self._metrics_reader = ThreadPoolExecutor(1, "jmcts-metrics")
        self._last_save_iteration = self._iteration
        self._last_evaluation_iteration = self._iteration
        self._last_save_seconds = self._elapsed_seconds
        self._last_evaluation_seconds = self._elapsed_seconds
        self._last_row_seconds = self._elapsed_seconds
        self._processes.run_on_primary(self._open_log)

    def run_until_done(self) -> None:
        """Trains until the budget is spent or the run is stopped, and then saves.

        Raises:
            RunError: If training diverges, a checkpoint cannot be saved, or the budget is spent
                before the first update.
        """
        with contextlib.closing(self._writer), contextlib.closing(self._evaluation):
            with self._metrics_reader:
                status = self._run_iterations()
            self._save_checkpoint(status)
            self._processes.run_on_primary(self._finish_log)
        self._synchronize_status()
        if status.is_budget_spent and not self._has_updates and not self._pending_signal.number:
            raise RunError(
                f"the budget ended after iteration {self._iteration}, before the first update, so "
                "the network is untrained. Resume with a larger budget, or use a target that waits "
                f"for fewer moves than target={self._trainer.config.target!r}"
            )

    @property
    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _run_iterations(self) -> _Status:
        status = self._synchronize_status()
        if not status.is_final:
            self._compile_programs()
            status = self._synchronize_status()
        while not status.is_final:
            metrics = self._run_iteration(status.progress)
            status = self._synchronize_status()
            if status.is_checkpoint_due or status.is_final:
                self._save_checkpoint(status)
            elif status.is_default_checkpoint_due:
                self._save_checkpoint(status, in_background=True)
            self._observe_iteration(metrics, status)
            # The time reserved for evaluation may have been released, but the end stays decided.
            if not status.is_budget_spent:
                status = self._synchronize_status()
        return status

    def _compile_programs(self) -> None:
        """Compiles the iteration, and uses the wait to prepare the matches and the plot."""

        def prepare_observers() -> None:
            if self._observers.opponents:
                evaluator = self._trainer.evaluator(self.state)
                self._evaluation.prepare(
                    self._run_directory, self._iteration, evaluator, self._log.rows
                )
            plots.import_plotting()

        with self._timer.measure("compilation"):
            compilations = self._trainer.start_compilation()
            self._processes.run_on_primary(prepare_observers)
            wait(compilations)
        self._evaluation.start_schedule()
        self._last_save_seconds = self._elapsed_seconds
        self._last_evaluation_seconds = self._elapsed_seconds

    def _open_log(self) -> None:
        self._log = MetricsLog(self._run_directory, self._iteration, self._observers.reporters)
        self._timer.resume_from(self._log.rows[-1] if self._log.rows else {})

    def _write_row(self, extra_metrics: MetricsRow) -> None:
        self._log.write_row(self._timer.get_totals() | extra_metrics)

    def _finish_log(self) -> None:
        with self._name_last_checkpoint(), self._timer.measure("saving"):
            self._writer.check_pending(wait=True)
        if self._iteration > self._first_iteration:
            self._write_row(self._evaluate_network(is_final=True))
        with self._name_last_checkpoint():
            with self._timer.measure("saving"):
                plots.save_plot(self._run_directory, self._log.rows)
            self._write_row({})
        self._log.report_row()

    def _synchronize_status(self) -> _Status:
        """Combines the primary's clock and callbacks with the signals of all processes."""
        values = self._processes.all_gather([*self._compute_status(), self._pending_signal.number])
        signal_number = int(values[:, -1].max())
        if signal_number:
            self._pending_signal.number = signal_number
        progress, *flags = values[0, :-1]
        status = _Status(float(progress), *map(bool, flags))
        return status._replace(is_stopped=status.is_stopped or signal_number != 0)

    def _compute_status(self) -> _Status:
        schedule = self._schedule
        elapsed_seconds = self._elapsed_seconds
        deadline = schedule.budget.deadline
        save_seconds = min(self._writer.blocking_seconds, _MAX_FINAL_SAVE_SHARE * deadline)
        training_seconds = deadline - save_seconds - self._evaluation.estimate_final_seconds()
        is_time_spent = elapsed_seconds + self._iteration_seconds >= training_seconds
        progress = self._iteration / schedule.budget.max_iterations
        if self._has_updates:
            progress = max(progress, elapsed_seconds / max(training_seconds, 1e-9))
        elif self._iteration < _MIN_ITERATIONS_WITHOUT_UPDATE:
            is_time_spent = False  # Compilation alone may have used a short budget.

        seconds_since_save = elapsed_seconds - self._last_save_seconds
        if schedule.evaluation_interval is None:
            is_evaluation_due = self._has_updates and self._evaluation.is_due()
        else:
            is_evaluation_due = schedule.evaluation_interval.is_due(
                self._iteration, elapsed_seconds - self._last_evaluation_seconds
            )
        return _Status(
            progress=progress,
            is_budget_spent=is_time_spent or self._iteration >= schedule.budget.max_iterations,
            is_stopped=self._is_stop_requested,
            is_checkpoint_due=schedule.save_interval.is_due(self._iteration, seconds_since_save),
            is_default_checkpoint_due=schedule.is_default_checkpoint_due(
                seconds_since_last=seconds_since_save,
                remaining_seconds=training_seconds - elapsed_seconds,
                cost_seconds=self._writer.background_seconds,
            ),
            is_evaluation_due=is_evaluation_due,
        )

    def _run_iteration(self, progress: float) -> MetricsRow:
        start_seconds = self._elapsed_seconds
        with self._name_last_checkpoint():
            step_metrics = self._run_phases(progress)
            self._iteration += 1
            _check_step_metrics(step_metrics, self._iteration)
        duration = self._elapsed_seconds - start_seconds
        self._iteration_seconds = duration

        metrics: MetricsRow = {"iteration": self._iteration, "seconds": self._elapsed_seconds}
        if num_games := getattr(self._trainer, "num_games", None):
            moves_per_iteration = num_games * self._trainer.config.num_moves
            metrics["moves"] = moves_per_iteration * self._iteration
            metrics["moves_per_second"] = moves_per_iteration / max(duration, 1e-9)
        if "episodes" in step_metrics:
            metrics["episodes_per_iteration"] = step_metrics.pop("episodes")
        if step_metrics.pop("updates"):
            self._has_updates = True
            for name, value in step_metrics.items():
                if name not in FAULT_MESSAGES:
                    metrics.setdefault(name, value)
        if self._processes.is_primary:
            self._log.add_iteration(metrics)
        return metrics

    def _run_phases(self, progress: float) -> MetricsRow:
        """Dispatches all phases before it waits for any, so that the device is never idle."""
        start_time = time.monotonic()
        readings = {}
        for name, dispatch_phase in self._trainer.phases.items():
            self.state, device_metrics = dispatch_phase(self.state, progress)
            # Another thread sees the end of this phase even if the next dispatch blocks.
            readings[name] = self._metrics_reader.submit(_read_metrics, device_metrics)
        step_metrics: MetricsRow = {}
        for name, reading in readings.items():
            phase_metrics, end_time = reading.result()
            step_metrics |= phase_metrics
            self._timer.add_seconds(name, end_time - start_time)
            start_time = end_time
        return step_metrics

    def _save_checkpoint(self, status: _Status, *, in_background: bool = False) -> None:
        if self._iteration == self._last_save_iteration:
            return
        elapsed_seconds = self._elapsed_seconds
        deadline = self._schedule.budget.deadline
        if status.is_budget_spent and math.isfinite(deadline):
            # The rest is reserved for evaluation, so the same command must find no time left.
            elapsed_seconds = max(elapsed_seconds, deadline)
        with self._name_last_checkpoint(), self._timer.measure("saving"):
            start_time = time.monotonic()
            host_state = serialization.gather_host_state(self._processes, self.state)
            self._writer.copy_seconds = time.monotonic() - start_time
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(host_state.weights)):
                raise RunError(f"the weights diverged in iteration {self._iteration}")

            def log_and_save() -> None:
                # The row comes first, so that no crash leaves a checkpoint without one.
                self._write_row({})
                self._prepare_save()
                run_state = serialization.RunState(
                    host_state, self._iteration, elapsed_seconds, self._has_updates
                )
                self._writer.write(
                    lambda: serialization.save_run_state(self._run_directory, run_state),
                    in_background=in_background,
                )

            self._processes.run_on_primary(log_and_save)
        self._last_save_iteration = self._iteration
        self._last_save_seconds = self._elapsed_seconds

    def _observe_iteration(self, metrics: MetricsRow, status: _Status) -> None:
        """Evaluates, calls back and logs. The run is saved if any of them raises."""
        try:
            self._processes.run_on_primary(functools.partial(self._run_observers, metrics, status))
        except Exception:
            self._save_checkpoint(status)
            raise

    def _run_observers(self, metrics: MetricsRow, status: _Status) -> None:
        with self._name_last_checkpoint():
            self._writer.check_pending(wait=False)
        extra_metrics = {}
        if status.is_evaluation_due or status.is_budget_spent:
            extra_metrics = self._evaluate_network(is_final=status.is_budget_spent)
        if self._observers.callbacks:
            evaluator = self._trainer.evaluator(self.state)
            result = run_callbacks(self._observers.callbacks, metrics | extra_metrics, evaluator)
            extra_metrics |= result.added_metrics
            self._is_stop_requested = result.should_stop
        is_row_due = self._elapsed_seconds - self._last_row_seconds >= _LOG_INTERVAL_SECONDS
        if extra_metrics or is_row_due:
            with self._name_last_checkpoint():
                self._write_row(extra_metrics)
            self._last_row_seconds = self._elapsed_seconds
        if not (status.is_final or self._is_stop_requested):  # The last row has more to come.
            self._log.report_row()

    def _evaluate_network(self, *, is_final: bool) -> MetricsRow:
        if self._iteration == self._last_evaluation_iteration or not self._observers.opponents:
            return {}
        self._last_evaluation_iteration = self._iteration
        with (
            self._name_last_checkpoint(f"in the match after iteration {self._iteration}, "),
            self._timer.measure("evaluation"),
        ):
            metrics = self._evaluation.evaluate(
                self._iteration,
                self._trainer.evaluator(self.state).params,
                is_final=is_final,
                is_cancelled=lambda: self._pending_signal.number != 0,
            )
        self._last_evaluation_seconds = self._elapsed_seconds
        return metrics

    @contextlib.contextmanager
    def _name_last_checkpoint(self, prefix: str = "") -> Iterator[None]:
        """Turns a failure into a `RunError` that says what has been saved."""
        try:
            yield
        except (ValueError, OSError, jax.errors.JaxRuntimeError) as error:
            saved_iterations = store.list_iterations(self._run_directory)
            if saved_iterations:
                outcome = f"checkpoint {saved_iterations[-1]} is intact"
            else:
                outcome = "no checkpoint had been saved"
            raise RunError(f"{prefix}{error}; {outcome}") from error


def _read_metrics(device_metrics: Mapping[str, jax.Array]) -> tuple[MetricsRow, float]:
    """Waits for a phase. Returns its metrics, and the value of `time.monotonic` at its end."""
    host_metrics = jax.device_get(dict(device_metrics))
    return {name: float(value) for name, value in host_metrics.items()}, time.monotonic()


def _check_step_metrics(metrics: MetricsRow, iteration: int) -> None:
    for name, message in FAULT_MESSAGES.items():
        if metrics.get(name):
            raise RunError(f"in iteration {iteration} {message}")
    losses = [metrics.get(name, 0) for name in _LOSS_METRICS]
    if metrics["updates"] and not all(map(math.isfinite, losses)):
        raise RunError(f"the loss diverged in iteration {iteration}; lower the learning rate")
