"""CPU counts and worker processes."""

import multiprocessing
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import cv2


def get_cpu_count() -> int:
    """Return the usable CPU count. Unlike `os.cpu_count`, it respects cgroup quotas and the CPU affinity."""
    return cv2.getNumberOfCPUs()


def init_worker_process(*_: object) -> None:
    """Limit OpenCV to one thread in a worker process, and leave SIGINT to the parent process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)


@contextmanager
def create_process_pool() -> Iterator[ProcessPoolExecutor]:
    """Yield a pool with one process per CPU. Pending tasks are canceled when the block exits."""
    # A forked child can deadlock on OpenCV's thread pool.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(get_cpu_count(), context, init_worker_process)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
