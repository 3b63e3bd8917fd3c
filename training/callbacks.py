"""The user's functions that run after each iteration."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jmcts.training.adapters.network import NetworkEvaluator
from jmcts.training.errors import StopTraining
from jmcts.training.metrics import MetricsRow

Callback: TypeAlias = Callable[[MetricsRow, NetworkEvaluator], Mapping[str, float] | None]

_RESERVED_METRICS = ("iteration", "seconds")


class CallbackResult(NamedTuple):
    """What the callbacks of one iteration ask for.

    Attributes:
        added_metrics: The metrics that they returned, or set in their argument.
        should_stop: Whether one of them raised `StopTraining`.
    """

    added_metrics: MetricsRow
    should_stop: bool


def validate_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    """Checks the `callbacks` option of `train`.

    Args:
        callbacks: One function, or several.

    Returns:
        The functions.

    Raises:
        TypeError: If one of them is not callable.
    """
    callback_list = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in callback_list:
        if not callable(callback):
            raise TypeError(
                "callbacks must be functions of (metrics, evaluator), "
                f"got a {type(callback).__name__}"
            )
    return callback_list


def run_callbacks(
    callbacks: Iterable[Callback], metrics: MetricsRow, evaluator: NetworkEvaluator
) -> CallbackResult:
    """Calls every callback in order. Each sees the metrics that the earlier ones added.

    Args:
        callbacks: The callbacks.
        metrics: The metrics of the iteration.
        evaluator: The current network.

    Returns:
        The added metrics, and whether to stop.

    Raises:
        TypeError: If a callback returns anything but None or a mapping from names to numbers.
        ValueError: If a callback changes `iteration` or `seconds`.
    """
    added_metrics: MetricsRow = {}
    should_stop = False
    for callback in callbacks:
        known_metrics = metrics | added_metrics
        argument = dict(known_metrics)
        try:
            result = callback(argument, evaluator)
        except StopTraining:
            result = None
            should_stop = True
        if not isinstance(result, Mapping | None):
            raise TypeError(
                f"a callback must return None or a dictionary of metrics, got {result!r}; "
                "to stop the run, raise training.StopTraining"
            )
        for name, value in (argument | dict(result or {})).items():
            if name not in known_metrics or value is not known_metrics[name]:
                added_metrics[name] = _validate_metric(name, value)
    return CallbackResult(added_metrics, should_stop)


def _validate_metric(name: object, value: object) -> float:
    if name in _RESERVED_METRICS:
        raise ValueError(f"a callback must not change the metric {name!r}, got {value!r}")
    array = np.asarray(value)
    if not isinstance(name, str) or array.shape != () or array.dtype.kind in "OSUc":
        raise TypeError(
            f"a callback's metrics must be numbers with string names, got {name!r}: {value!r}"
        )
    return float(array)
