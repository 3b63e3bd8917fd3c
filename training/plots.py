"""`curves.png`: a run's metrics over time."""

import importlib
import io
import math
from collections.abc import Sequence
from pathlib import Path

from jmcts.training.metrics import MetricsRow
from jmcts.training.run_directory import PLOT_FILE, write_atomically

_MAX_PLOTS = 12
_PLOT_HEIGHT = 3.0  # in inches
_TITLES = {"elo": "Elo above the first network, with 95% interval"}


def import_plotting() -> None:
    """Imports Matplotlib, which is slow, so that `save_plot` does not have to."""
    importlib.import_module("matplotlib.figure")
    importlib.import_module("matplotlib.backends.backend_agg")


def save_plot(run_directory: Path, rows: Sequence[MetricsRow]) -> None:
    """Plots the rating, the scores, the losses and the throughput.

    Args:
        run_directory: The run directory.
        rows: The rows of `metrics.jsonl`.

    Raises:
        OSError: If writing fails.
    """
    # `load` never needs Matplotlib.
    from matplotlib.figure import Figure

    names = _select_plotted_metrics(rows)
    row_count = max(math.ceil(len(names) / 2), 1)
    height = _PLOT_HEIGHT * row_count
    figure = Figure(figsize=(10, height))
    # Automatic layout would draw the figure twice.
    figure.subplots_adjust(0.08, 0.5 / height, 0.98, 1 - 0.35 / height, wspace=0.22, hspace=0.4)
    for index, name in enumerate(names):
        axes = figure.add_subplot(row_count, 2, index + 1)
        plotted_rows = [row for row in rows if name in row]
        minutes = [row["seconds"] / 60 for row in plotted_rows]
        axes.plot(minutes, [row[name] for row in plotted_rows], marker=".")
        if name == "elo":
            # A callback may log a metric of this name, with no interval.
            lower, upper = (
                [row.get(bound, row[name]) for row in plotted_rows]
                for bound in ("elo_lower", "elo_upper")
            )
            axes.fill_between(minutes, lower, upper, alpha=0.15)
            axes.vlines(minutes, lower, upper, alpha=0.4)
        axes.set_title(_TITLES.get(name, name.replace("_", " ").capitalize()), parse_math=False)
        axes.set_xlabel("minutes")
        if name.startswith(("score", "moves")):
            axes.set_ylim(bottom=0)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(run_directory / PLOT_FILE, image.getvalue())


def _select_plotted_metrics(rows: Sequence[MetricsRow]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    losses = [name for name in names if name.endswith("_loss")]
    scores = [name for name in names if name.startswith("score")]
    plotted_names = ["elo", "mean_return", *(losses or ["loss"]), *scores, "moves_per_second"]
    return [name for name in plotted_names if name in names][:_MAX_PLOTS]
