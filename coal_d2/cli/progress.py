"""Progress reporting on stderr."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic

from coal_d2.workflows.arguments import ProgressWrapper

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30


def show_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yield `items` with a progress bar, or with a periodic log line if stderr is not a terminal.

    Args:
        items: the items to iterate over.
        description: the label of the bar.
        total: the number of items, if `items` is not a sequence and the number is known.
    """
    if isinstance(items, Sequence):
        total = len(items)
    if not sys.stderr.isatty():
        return _log_progress(items, description, total)
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def make_progress_wrapper(description: str) -> ProgressWrapper:
    """Return the `progress` argument of a workflow, which shows a bar with this label."""
    return lambda items, total: show_progress(items, description, total)


def _log_progress[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    total_text = f" of {total}" if total else ""
    last_log_time = monotonic()
    for completed_count, item in enumerate(items):
        if monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            logger.info("%s: %d%s done", description, completed_count, total_text)
            last_log_time = monotonic()
        yield item
