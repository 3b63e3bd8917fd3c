"""Writes a run's checkpoints one at a time, and predicts what the next one costs."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

# A cautious prediction of the first write, which compresses the state and waits for the disk.
_FIXED_WRITE_SECONDS = 0.3
_WRITE_BYTES_PER_SECOND = 2e8
# Bounds how much of the time a write is in progress, where that does not slow training down.
_FREE_WRITE_WEIGHT = 0.05


class CheckpointWriter:
    """Runs the function that writes a checkpoint, in the caller's thread or in the background.

    Args:
        byte_count: The size of the state.
        trains_on_cpu: Whether a write in the background takes cores from training.

    Attributes:
        copy_seconds: The time that the latest copy of the state to the host took.
    """

    def __init__(self, byte_count: int, *, trains_on_cpu: bool) -> None:
        self.copy_seconds = 0.0
        self._write_seconds = _FIXED_WRITE_SECONDS + byte_count / _WRITE_BYTES_PER_SECOND
        self._background_weight = 1.0 if trains_on_cpu else _FREE_WRITE_WEIGHT
        self._executor = ThreadPoolExecutor(1, "jmcts-checkpoint")
        self._pending: Future[None] | None = None

    @property
    def blocking_seconds(self) -> float:
        """The expected duration of a checkpoint that the run waits for."""
        return self.copy_seconds + self._write_seconds

    @property
    def background_seconds(self) -> float:
        """The training time that a checkpoint in the background is expected to cost."""
        return self.copy_seconds + self._background_weight * self._write_seconds

    def write(self, save: Callable[[], None], *, in_background: bool) -> None:
        """Starts a write once the previous one has ended.

        Args:
            save: Writes the checkpoint.
            in_background: Whether to return at once. `check_pending` then raises its errors.
        """

        def run_timed() -> None:
            start_time = time.monotonic()
            save()
            self._write_seconds = time.monotonic() - start_time

        self.check_pending(wait=True)
        if in_background:
            self._pending = self._executor.submit(run_timed)
        else:
            run_timed()

    def check_pending(self, *, wait: bool) -> None:
        """Raises the error of the write in the background, if it has failed.

        Args:
            wait: Whether to wait until it has ended.
        """
        pending = self._pending
        if pending is not None and (wait or pending.done()):
            self._pending = None
            pending.result()

    def close(self) -> None:
        """Waits for the write in the background, which must end while the directory is locked."""
        self._executor.shutdown()
