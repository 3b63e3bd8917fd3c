"""Where a run's wall-clock time goes."""

import contextlib
import time
from collections.abc import Iterator, Mapping

# `other` is the rest: start-up, logging and callbacks.
ACTIVITIES = ("compilation", "self_play", "learning", "evaluation", "saving", "other")
# The name of each activity's total in `metrics.jsonl`.
TIME_METRICS = {activity: f"{activity}_seconds" for activity in ACTIVITIES}


class ActivityTimer:
    """Adds up the time of the training loop by activity. Work in the background does not count.

    Args:
        start_time: The value of `time.monotonic` at which this call of `train` began.

    Attributes:
        start_time: As given.
    """

    def __init__(self, start_time: float) -> None:
        self.start_time = start_time
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._earlier_seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._open_activities: list[str] = []  # The innermost is last.
        self._switch_time = start_time

    def resume_from(self, row: Mapping[str, float]) -> None:
        """Adds the totals of earlier calls.

        Args:
            row: The last row of `metrics.jsonl`, or an empty mapping. If it has no totals, as in
                a run of an older version, all its `seconds` count as `other`.
        """
        self._earlier_seconds = {name: row.get(TIME_METRICS[name], 0.0) for name in ACTIVITIES}
        if TIME_METRICS["other"] not in row:
            self._earlier_seconds["other"] = row.get("seconds", 0.0)

    def add_seconds(self, activity: str, seconds: float) -> None:
        """Counts time that the caller has measured.

        Args:
            activity: One of `ACTIVITIES`.
            seconds: The duration.
        """
        self._seconds[activity] += seconds

    @contextlib.contextmanager
    def measure(self, activity: str) -> Iterator[None]:
        """Counts the time of the `with` block, except what other measurements in it count.

        Args:
            activity: One of `ACTIVITIES`.
        """
        self._switch_activity()
        self._open_activities.append(activity)
        try:
            yield
        finally:
            self._switch_activity()
            self._open_activities.pop()

    def get_totals(self) -> dict[str, float]:
        """Returns the seconds of each activity in the whole run, by the names in `TIME_METRICS`."""
        self._switch_activity()
        other_seconds = self._switch_time - self.start_time - sum(self._seconds.values())
        seconds = self._seconds | {"other": max(other_seconds, 0.0)}
        return {
            metric: round(self._earlier_seconds[activity] + seconds[activity], 3)
            for activity, metric in TIME_METRICS.items()
        }

    def _switch_activity(self) -> None:
        """Counts the time since the last call for the innermost open measurement."""
        current_time = time.monotonic()
        if self._open_activities:
            self.add_seconds(self._open_activities[-1], current_time - self._switch_time)
        self._switch_time = current_time
