"""Starting, monitoring and restarting a camera's worker process."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from coal_d2.service.messages import FrameRequests, WorkerFailed, WorkerSpec
from coal_d2.service.worker import run_worker

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # a forked child would inherit held locks and open sockets
_STARTUP_TIMEOUT_SECONDS = 180.0
_MESSAGE_TIMEOUT_SECONDS = 30.0
_SHUTDOWN_TIMEOUT_SECONDS = 7.0
_POLL_SECONDS = 0.1
_MIN_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 30.0
_BACKOFF_RESET_SECONDS = 60.0  # a worker that ran this long resets the backoff
_SIGNAL_GRACE_SECONDS = 0.3


class Supervisor:
    """Runs one worker at a time, and restarts it with exponential backoff when it exits or hangs.

    Args:
        build_spec: called before each start, to obtain the worker's arguments.
        on_message: called with each message of the worker. Both callbacks run in the supervisor's thread.
    """

    def __init__(self, build_spec: Callable[[], WorkerSpec], on_message: Callable[[object], None]) -> None:
        self.frame_requests: FrameRequests = _SPAWN_CONTEXT.RawValue(FrameRequests)
        self._build_spec = build_spec
        self._on_message = on_message
        self._stop_event = threading.Event()
        self._restart_event = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def restart(self) -> None:
        """Replace the worker with one that has a new spec. Returns immediately."""
        self._restart_event.set()

    def stop(self) -> None:
        """Request the worker to stop. `join` waits for it."""
        self._stop_event.set()
        self._restart_event.set()  # interrupts the backoff

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while not self._stop_event.is_set():
            self._restart_event.clear()
            start_time = time.monotonic()
            try:
                exit_reason = self._run_process()
            except Exception as error:  # may be transient, such as a lack of memory for a new process
                exit_reason = f"{type(error).__name__}: {error}"
            if time.monotonic() - start_time > _BACKOFF_RESET_SECONDS:
                backoff_seconds = _MIN_BACKOFF_SECONDS
            # A signal to the process group may reach the worker just before it reaches the service.
            was_exit_requested = self._restart_event.wait(_SIGNAL_GRACE_SECONDS)
            if not was_exit_requested:
                self._on_message(WorkerFailed(exit_reason))
                self._restart_event.wait(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _run_process(self) -> str:
        """Run one worker until it exits, and return the reason."""
        reader, writer = _SPAWN_CONTEXT.Pipe(duplex=False)
        with reader:
            with writer:
                arguments = (self._build_spec(), writer, self.frame_requests)
                process = _SPAWN_CONTEXT.Process(target=run_worker, args=arguments, daemon=True)
                process.start()
            try:
                failure_reason = self._forward_messages(reader, process.terminate)
                process.join(timeout=1)
            finally:
                process.kill()
                process.join()
        return failure_reason or f"the worker process exited with status {process.exitcode}"

    def _forward_messages(self, reader: Connection, terminate: Callable[[], None]) -> str | None:
        """Forward messages until the worker fails, and return the reason, or None if it closed the pipe."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        is_terminating = False
        with suppress(EOFError, OSError):
            while time.monotonic() < deadline:
                if not is_terminating and (self._restart_event.is_set() or self._stop_event.is_set()):
                    terminate()
                    is_terminating = True
                    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
                if not reader.poll(_POLL_SECONDS):
                    continue
                message = reader.recv()
                if isinstance(message, WorkerFailed):
                    return message.reason
                self._on_message(message)
                if not is_terminating:
                    deadline = time.monotonic() + _MESSAGE_TIMEOUT_SECONDS
            return "the worker process timed out"
        return None
