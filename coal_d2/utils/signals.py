"""Deferral of SIGINT and SIGTERM until a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. Once it is set, SIGINT raises KeyboardInterrupt."""
    interrupted = threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        # A repeated SIGTERM is ignored, because process supervisors send it more than once.
        if interrupted.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Only the main thread can install handlers.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield interrupted
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
