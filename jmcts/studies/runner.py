"""Running a study's experiments resumably, and writing its output files."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TextIO, TypedDict

import jax

import jmcts
from jmcts import backend
from jmcts.studies.experiments import Experiment, Label, Measurement, Metrics, Study
from jmcts.studies.intervals import Interval
from jmcts.studies.plots import save_plot
from jmcts.studies.tables import build_tables, format_markdown

_MAX_THREADS = 4


class StudyReport(TypedDict):
    """The contents of a study's JSON file.

    Attributes:
        study: The study's name.
        settings: The study's settings.
        rows: The labels and metrics of each experiment.
    """

    study: str
    settings: Mapping[str, Label | None]
    rows: list[dict[str, Label | Interval]]


def run_study(
    study: Study, output_directory: Path, report_progress: Callable[[], None] = lambda: None
) -> list[Measurement]:
    """Runs the experiments that the directory's journal lacks for these settings.

    Args:
        study: The study to run, on the platform of JAX's default device.
        output_directory: Holds the journal, `NAME.cells.jsonl`. It is created if necessary.
        report_progress: Called once for each experiment, when its result is available.

    Returns:
        One measurement for each experiment, in the order of `study.experiments`.

    Raises:
        OSError: If the journal cannot be written.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / f"{study.name}.cells.jsonl").open("a+", encoding="utf-8") as file:
        journal = _Journal(file, study.settings)

        def run_experiment(experiment: Experiment) -> None:
            if not journal.has_metrics(experiment):
                journal.append_metrics(experiment, experiment.measure())
            report_progress()

        _run_concurrently(run_experiment, [e for e in study.experiments if not e.is_timed])
        for experiment in study.experiments:
            if experiment.is_timed:
                run_experiment(experiment)
    return [Measurement(e.labels, journal.get_metrics(e)) for e in study.experiments]


def write_results(
    study: Study, measurements: Sequence[Measurement], output_directory: Path
) -> StudyReport:
    """Writes `NAME.json`, the tables in `NAME.md`, and the plot in `NAME.png`.

    Args:
        study: The study that was run.
        measurements: The result of `run_study`.
        output_directory: An existing directory.

    Returns:
        The contents of the JSON file.

    Raises:
        OSError: If a file cannot be written.
    """
    report = StudyReport(
        study=study.name,
        settings=study.settings,
        rows=[measurement.get_columns() for measurement in measurements],
    )
    (output_directory / f"{study.name}.json").write_text(json.dumps(report, indent=1))
    markdown = format_markdown(build_tables(measurements))
    (output_directory / f"{study.name}.md").write_text(markdown, encoding="utf-8")
    save_plot(study, measurements, output_directory / f"{study.name}.png")
    return report


class _Journal:
    """An append-only file of finished experiments, keyed by version, settings and labels."""

    def __init__(self, file: TextIO, settings: Mapping[str, Label | None]) -> None:
        self._file = file
        self._settings = settings
        self._lock = threading.Lock()
        self._metrics_by_key: dict[str, Metrics] = {}
        file.seek(0)
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A killed process truncated it.
                self._metrics_by_key.update(json.loads(line))

    def has_metrics(self, experiment: Experiment) -> bool:
        return self._make_key(experiment) in self._metrics_by_key

    def get_metrics(self, experiment: Experiment) -> Metrics:
        return self._metrics_by_key[self._make_key(experiment)]

    def append_metrics(self, experiment: Experiment, metrics: Metrics) -> None:
        entry = {self._make_key(experiment): metrics}
        with self._lock:
            self._metrics_by_key.update(entry)
            # The newline comes first, so that it terminates a truncated last line.
            self._file.write("\n" + json.dumps(entry))
            self._file.flush()

    def _make_key(self, experiment: Experiment) -> str:
        return json.dumps([jmcts.__version__, self._settings, experiment.labels])


def _run_concurrently(
    run_experiment: Callable[[Experiment], None], experiments: Sequence[Experiment]
) -> None:
    """Runs different tables in different threads, because compilation takes most of the time.

    The experiments of one table share compiled programs, so they run in sequence. Each is submitted
    only when a thread is free, so an error or Ctrl-C waits for the running ones alone.
    """
    devices = jax.local_devices(backend=backend.get_default_platform())
    thread_count = min(len(devices), _MAX_THREADS)

    def run_in_thread(experiment: Experiment) -> None:
        with jax.default_device(devices[0]):  # The caller's default device is thread-local.
            run_experiment(experiment)

    experiments_by_table: dict[Label, list[Experiment]] = {}
    for experiment in experiments:
        first_label = next(iter(experiment.labels.values()))
        experiments_by_table.setdefault(first_label, []).append(experiment)
    idle_queues = [iter(table) for table in experiments_by_table.values()]
    running_queues: dict[Future[None], Iterator[Experiment]] = {}
    with ThreadPoolExecutor() as pool:
        while idle_queues or running_queues:
            while idle_queues and len(running_queues) < thread_count:
                queue = idle_queues.pop()
                next_experiment = next(queue, None)
                if next_experiment is not None:
                    running_queues[pool.submit(run_in_thread, next_experiment)] = queue
            for future in wait(running_queues, return_when=FIRST_COMPLETED).done:
                idle_queues.append(running_queues.pop(future))
                future.result()
