"""Plotting a study's measurements."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jmcts.studies.experiments import Measurement, Study, group_by_label

_DOTS_PER_INCH = 110


def save_plot(study: Study, measurements: Sequence[Measurement], path: Path) -> None:
    """Draws a study's plot into an image file.

    Args:
        study: The study that was run.
        measurements: One measurement for each of its experiments.
        path: The file to write.
    """
    figure = Figure(layout="constrained")
    study.draw_plot(figure, measurements)
    figure.savefig(path, dpi=_DOTS_PER_INCH)


def compute_error_bars(
    measurements: Sequence[Measurement], metric_name: str
) -> tuple[list[float], list[list[float]]]:
    """Converts one metric's intervals to Matplotlib's error bar format.

    Args:
        measurements: B measurements that have the metric.
        metric_name: The metric's name.

    Returns:
        The means [B], and their distances to the lower and upper bounds [2, B].
    """
    intervals = [measurement.metrics[metric_name] for measurement in measurements]
    lower_errors = [abs(interval["low"] - interval["mean"]) for interval in intervals]
    upper_errors = [abs(interval["high"] - interval["mean"]) for interval in intervals]
    return [interval["mean"] for interval in intervals], [lower_errors, upper_errors]


def plot_lines(
    axes: Axes,
    measurements: Sequence[Measurement],
    *,
    x_label: str,
    metric_name: str,
    line_label: str,
) -> None:
    """Plots a metric against a numeric label, on a base-2 logarithmic x axis.

    Args:
        axes: The axes to draw on.
        measurements: The measurements. Those without the metric are skipped.
        x_label: The name of the label on the x axis.
        metric_name: The name of the metric on the y axis.
        line_label: The name of the label that has one line for each of its values.
    """
    points = [measurement for measurement in measurements if metric_name in measurement.metrics]
    for line_name, group in group_by_label(points, line_label).items():
        x_values = [float(measurement.labels[x_label]) for measurement in group]
        means, errors = compute_error_bars(group, metric_name)
        axes.errorbar(x_values, means, errors, label=line_name, marker=".")
    axes.set_xscale("log", base=2)
    axes.set(xlabel=x_label.replace("_", " "), ylabel=metric_name.replace("_", " "))
