"""The outputs for a run's metrics: `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from jmcts.training.run_directory import METRICS_FILE, TENSORBOARD_DIRECTORY, write_atomically
from jmcts.utils.optional_imports import import_optional

# One line of `metrics.jsonl`. The values of `iteration` and `moves` are integers.
MetricsRow: TypeAlias = dict[str, float]
Reporter: TypeAlias = Callable[[MetricsRow], None]

_CUMULATIVE_METRICS = ("iteration", "seconds", "moves")


class MetricsLog:
    """The `metrics.jsonl` of a run in progress. A row has the means over one or more iterations.

    Args:
        run_directory: The run directory.
        last_iteration: The iteration that the run resumes from. Later rows are removed, as those
            iterations will be rerun.
        reporters: Called with each row once it is complete.

    Attributes:
        rows: The rows of the file, those of earlier calls included.
    """

    def __init__(
        self, run_directory: Path, last_iteration: int, reporters: Sequence[Reporter]
    ) -> None:
        self._path = run_directory / METRICS_FILE
        self._reporters = reporters
        self.rows = [row for row in _read_rows(self._path) if row["iteration"] <= last_iteration]
        write_atomically(self._path, b"".join(map(_format_row, self.rows)))
        self._pending_iterations: list[MetricsRow] = []
        self._last_row_offset: int | None = None  # until this log has added a row
        self._is_last_row_reported = True

    def add_iteration(self, metrics: MetricsRow) -> None:
        """Adds an iteration to the next row.

        Args:
            metrics: The iteration's metrics.
        """
        self._pending_iterations.append(dict(metrics))

    def write_row(self, extra_metrics: Mapping[str, float]) -> None:
        """Writes the row that ends with the latest iteration, or extends it if it is written.

        Args:
            extra_metrics: Metrics of the latest iteration, which are not averaged.
        """
        if self._pending_iterations:
            self.rows.append(_average_iterations(self._pending_iterations))
            self._pending_iterations = []
            self._last_row_offset = self._path.stat().st_size
        elif not extra_metrics or self._last_row_offset is None:
            return
        # JSON has neither NaN nor infinity.
        row = self.rows[-1] | dict(extra_metrics)
        self.rows[-1] = {name: value for name, value in row.items() if math.isfinite(value)}
        with self._path.open("r+b") as file:
            file.seek(self._last_row_offset)
            file.write(_format_row(self.rows[-1]))
            file.truncate()
        self._is_last_row_reported = False

    def report_row(self) -> None:
        """Passes the last row to the reporters, unless they have had it."""
        if not self._is_last_row_reported:
            self._is_last_row_reported = True
            for report in self._reporters:
                report(dict(self.rows[-1]))


@contextlib.contextmanager
def open_tensorboard(run_directory: Path) -> Iterator[Reporter]:
    """Opens a TensorBoard log for the `with` block.

    Args:
        run_directory: The run directory. Event files go into its `tensorboard` subdirectory.

    Yields:
        A function that logs one row.

    Raises:
        ModuleNotFoundError: If tensorboardX is not installed.
    """
    tensorboard = import_optional("tensorboardX", "tensorboard")
    with tensorboard.SummaryWriter(str(run_directory / TENSORBOARD_DIRECTORY)) as writer:

        def log_row(row: MetricsRow) -> None:
            for name, value in row.items():
                writer.add_scalar(name, value, row["iteration"])
            writer.flush()

        yield log_row


def _read_rows(path: Path) -> Iterator[MetricsRow]:
    for line in path.read_bytes().splitlines() if path.exists() else []:
        # A crash may have left an incomplete line.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            if isinstance(row["iteration"], int) and isinstance(row["seconds"], int | float):
                yield row


def _average_iterations(iterations: Sequence[MetricsRow]) -> MetricsRow:
    """Returns each metric's mean over the iterations in which it is finite."""
    row = {}
    for name in dict.fromkeys(name for metrics in iterations for name in metrics):
        values = [
            metrics[name] for metrics in iterations if math.isfinite(metrics.get(name, math.nan))
        ]
        if name in _CUMULATIVE_METRICS:
            row[name] = values[-1]
        elif name == "moves_per_second":
            row[name] = statistics.harmonic_mean(values)
        elif values:
            row[name] = statistics.fmean(values)
    return row


def _format_row(row: MetricsRow) -> bytes:
    return json.dumps(row).encode() + b"\n"
