"""The data types of a study."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from matplotlib.figure import Figure

from jmcts.studies.intervals import Interval

Label: TypeAlias = str | int | float
Metrics: TypeAlias = dict[str, Interval]


class Experiment(NamedTuple):
    """One configuration of a study, which is one row of its tables.

    Attributes:
        labels: The configuration. The first label selects the table.
        measure: Runs the experiment.
        is_timed: Whether it measures time, so that no other experiment may run concurrently.
    """

    labels: dict[str, Label]
    measure: Callable[[], Metrics]
    is_timed: bool = False


class Measurement(NamedTuple):
    """The result of one experiment.

    Attributes:
        labels: The experiment's labels.
        metrics: Its estimates, by name.
    """

    labels: dict[str, Label]
    metrics: Metrics

    def get_columns(self) -> dict[str, Label | Interval]:
        """Returns the labels followed by the metrics, as the output files list them."""
        return {**self.labels, **self.metrics}


class Study(NamedTuple):
    """A set of experiments with one plot.

    Attributes:
        name: The stem of the output files.
        settings: Everything besides the labels that determines the results.
        experiments: The experiments, in the order of the tables' rows.
        draw_plot: Draws the measurements of all experiments on an empty figure.
        batch_size: The number of states that a typical experiment searches at once.
    """

    name: str
    settings: Mapping[str, Label | None]
    experiments: Sequence[Experiment]
    draw_plot: Callable[[Figure, Sequence[Measurement]], None]
    batch_size: int = 1


def group_by_label(
    measurements: Sequence[Measurement], label_name: str
) -> dict[Label, list[Measurement]]:
    """Groups measurements by the value of one label.

    Args:
        measurements: Measurements that all have the label.
        label_name: The label's name.

    Returns:
        The measurements for each value, in the order of first appearance.
    """
    groups: dict[Label, list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault(measurement.labels[label_name], []).append(measurement)
    return groups
