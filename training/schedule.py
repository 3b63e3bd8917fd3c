"""A run's budget, and the intervals of its checkpoints and evaluations."""

import dataclasses
import math
from typing import Self

from jmcts.utils.validation import validate_float, validate_int

# Reserved for the plot and the exit of the process.
_MAX_SHUTDOWN_SECONDS = 1.5
_MAX_SHUTDOWN_SHARE = 0.05
_MIN_SAVE_SECONDS = 30.0
_SAVING_SHARE = 0.01  # of the run's time, unless `save_seconds` is given


@dataclasses.dataclass(frozen=True)
class Budget:
    """The length of a whole run. One of the limits is infinite.

    Attributes:
        max_seconds: The wall-clock time.
        max_iterations: The number of iterations.
    """

    max_seconds: float
    max_iterations: float

    @classmethod
    def from_options(cls, minutes: float | None, iterations: int | None) -> Self:
        """Validates the budget options of `train`.

        Args:
            minutes: The wall-clock time, or None.
            iterations: The number of iterations, or None.

        Returns:
            The budget.

        Raises:
            ValueError: If both or neither is given, or one is out of range.
        """
        if (minutes is None) == (iterations is None):
            raise ValueError(
                "give either minutes or iterations, "
                f"got minutes={minutes} and iterations={iterations}"
            )
        if minutes is None:
            return cls(math.inf, validate_int("iterations", iterations))
        return cls(60 * validate_float("minutes", minutes, above=0), math.inf)

    @property
    def deadline(self) -> float:
        """The elapsed seconds by which training, saving and evaluation must end."""
        shutdown_seconds = min(_MAX_SHUTDOWN_SECONDS, _MAX_SHUTDOWN_SHARE * self.max_seconds)
        return self.max_seconds - shutdown_seconds


@dataclasses.dataclass(frozen=True)
class Interval:
    """How often something is due: at whichever of the two limits comes first.

    Attributes:
        seconds: The time since it was last done. It may be infinite.
        iterations: It is also due after every multiple of this many iterations, unless None.
    """

    seconds: float
    iterations: int | None

    @classmethod
    def from_options(cls, prefix: str, seconds: float | None, iterations: int | None) -> Self:
        """Validates a pair of options of `train`.

        Args:
            prefix: The options are named `<prefix>_seconds` and `<prefix>_iterations`.
            seconds: The interval in seconds, or None for no such limit.
            iterations: The interval in iterations, or None for no such limit.

        Returns:
            The interval.

        Raises:
            ValueError: If an option is out of range.
        """
        if iterations is not None:
            iterations = validate_int(f"{prefix}_iterations", iterations)
        if seconds is None:
            return cls(math.inf, iterations)
        return cls(validate_float(f"{prefix}_seconds", seconds, minimum=0), iterations)

    def is_due(self, iteration: int, seconds_since_last: float) -> bool:
        """Tests whether the interval has passed.

        Args:
            iteration: The number of completed iterations.
            seconds_since_last: The time since it was last done.

        Returns:
            Whether either limit has been reached.
        """
        if self.iterations is not None and iteration % self.iterations == 0:
            return True
        return seconds_since_last >= self.seconds


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When a run ends, saves and evaluates.

    Attributes:
        budget: The length of the whole run.
        save_interval: The interval of checkpoints. If its `seconds` is infinite, their cost
            determines it.
        evaluation_interval: The interval of evaluations, or None if their cost determines it.
    """

    budget: Budget
    save_interval: Interval
    evaluation_interval: Interval | None

    def is_default_checkpoint_due(
        self, *, seconds_since_last: float, remaining_seconds: float, cost_seconds: float
    ) -> bool:
        """Tests whether a checkpoint is due that no explicit interval asks for.

        Args:
            seconds_since_last: The time since the last checkpoint.
            remaining_seconds: The time until the final one, or infinity.
            cost_seconds: The training time that a checkpoint is expected to take.

        Returns:
            False if `save_seconds` was given, or if the final checkpoint is near.
        """
        if math.isfinite(self.save_interval.seconds):
            return False
        interval = max(_MIN_SAVE_SECONDS, cost_seconds / _SAVING_SHARE)
        return seconds_since_last >= interval and remaining_seconds >= interval / 2
