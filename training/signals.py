"""Deferring SIGINT and SIGTERM until a run has been saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeAlias

_Handler: TypeAlias = Callable[[int, FrameType | None], object] | int

_TERMINATED_EXIT_STATUS = 128 + signal.SIGTERM


@dataclasses.dataclass
class PendingSignal:
    """The signal that has asked the run to stop.

    Attributes:
        number: `SIGINT`, `SIGTERM`, or 0 if none has arrived.
    """

    number: int = 0


@contextlib.contextmanager
def defer_signals() -> Iterator[PendingSignal]:
    """Records SIGINT and SIGTERM during the `with` block, and acts on them after it.

    A second SIGINT goes to the previous handler at once. A second SIGTERM does not, because a job
    scheduler and a launcher may each send one.

    Yields:
        The signal so far. The caller may set it, to pass on a signal of another process.

    Raises:
        KeyboardInterrupt: After SIGINT.
        SystemExit: With status 143 after SIGTERM, once the previous handler has been called.
    """
    pending = PendingSignal()
    previous_handlers: dict[int, _Handler] = {}

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        pending.number = max(pending.number, signal_number)  # SIGTERM takes precedence
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    # Only the main thread can install a signal handler.
    if threading.current_thread() is threading.main_thread():
        number: int
        for number in (signal.SIGINT, signal.SIGTERM):
            # None stands for a handler that was not installed from Python and cannot be restored.
            if (handler := signal.getsignal(number)) is not None:
                previous_handlers[number] = handler
                signal.signal(number, record_signal)
    try:
        yield pending
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if pending.number == signal.SIGINT:
        raise KeyboardInterrupt
    if pending.number == signal.SIGTERM:
        if callable(previous_handler := previous_handlers.get(signal.SIGTERM)):
            previous_handler(signal.SIGTERM, None)
        raise SystemExit(_TERMINATED_EXIT_STATUS)
