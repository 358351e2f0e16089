"""The hook that saves checkpoints, and stops the run on Ctrl-C or SIGTERM."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from detectron2.engine import HookBase
from detectron2.utils import comm

from coal_d2.utils.signals import defer_interrupts

logger = logging.getLogger(__name__)


class CheckpointHook(HookBase):
    """Save a checkpoint at the start, periodically, at the end, and before an interrupt stops the run.

    Register it last, so that the checkpoint has the other hooks' final state for the iteration.
    """

    def __init__(self, save: Callable[[int], None], period: int, period_minutes: float) -> None:
        """
        Args:
            save: called in the main process with the number of completed iterations.
            period: the maximum number of iterations between checkpoints.
            period_minutes: the maximum time between checkpoints.
        """
        self._save = save
        self._period = period
        self._period_seconds = 60 * period_minutes
        self._exit_stack = ExitStack()

    def before_train(self) -> None:
        self._interrupted = self._exit_stack.enter_context(defer_interrupts())
        self._last_save_time = time.monotonic()
        if self.trainer.start_iter == 0:
            self._save_checkpoint(0)

    def after_step(self) -> None:
        iteration_count = self.trainer.iter + 1
        is_last = iteration_count >= self.trainer.max_iter
        # A signal may reach only one process, and all must stop at the same iteration.
        should_stop = any(comm.all_gather(self._interrupted.is_set()))
        is_overdue = time.monotonic() - self._last_save_time >= self._period_seconds
        if is_last or should_stop or is_overdue or iteration_count % self._period == 0:
            self._save_checkpoint(iteration_count)
        if should_stop:
            comm.synchronize()  # a process that exits makes the launcher terminate the others
            logger.info("Saved at iteration %d: add --resume to continue", iteration_count)
            raise KeyboardInterrupt

    def after_train(self) -> None:
        self._exit_stack.close()

    def _save_checkpoint(self, iteration_count: int) -> None:
        if comm.is_main_process():
            self._save(iteration_count)
        self._last_save_time = time.monotonic()
