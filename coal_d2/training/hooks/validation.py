"""The hook that decides when to validate."""

import logging
import time
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from coal_d2.training.hooks.schedule import TimeLimit

logger = logging.getLogger(__name__)
# Without a fixed period, validation takes at most this fraction of the run's time.
_MAX_TIME_FRACTION = 0.1
_LOGGED_METRICS = {
    "segm/AP": "mask AP",
    "segm/AP50": "mask AP50",
    "bbox/AP": "box AP",
    "segm_agnostic/AP": "class-agnostic AP",
    "pixels/mIoU": "mIoU",
}


class ValidationHook(HookBase):
    """Validate during training and after the last iteration, and put the metrics into the trainer's storage."""

    def __init__(
        self,
        validate: Callable[[int], dict[str, float]],
        time_limit: TimeLimit,
        *,
        period: int = 0,
        count: int = 1,
        validate_at_start: bool = False,
    ) -> None:
        """
        Args:
            validate: called in every process with the number of completed iterations. The main process's result is
                used.
            time_limit: is told how long a validation takes.
            period: the number of iterations between validations, or 0 to use `count`.
            count: the number of validations to spread over the run, if time allows.
            validate_at_start: also validate the initial weights.
        """
        self._validate = validate
        self._time_limit = time_limit
        self._period = period
        self._count = count
        self._validate_at_start = validate_at_start
        self._completed_count = 0

    def before_train(self) -> None:
        if self._validate_at_start and self.trainer.start_iter == 0:
            self._run_validation(0)

    def after_step(self) -> None:
        iteration_count = self.trainer.iter + 1
        if self._is_due(iteration_count):
            self._run_validation(iteration_count)
            self._completed_count += 1

    def _is_due(self, iteration_count: int) -> bool:
        if iteration_count >= self.trainer.max_iter:
            return True
        if self._period > 0:
            return iteration_count % self._period == 0
        next_count = self._completed_count + 1
        validation_seconds = next_count * self._time_limit.reserved_seconds
        has_time = validation_seconds < _MAX_TIME_FRACTION * self._time_limit.elapsed_seconds
        return has_time and iteration_count * self._count >= next_count * self.trainer.max_iter

    def _run_validation(self, iteration_count: int) -> None:
        start_time = time.monotonic()
        metrics = self._validate(iteration_count)
        metrics, seconds = comm.all_gather((metrics, time.monotonic() - start_time))[0]
        # A faster final validation must not make a finished run appear to have time left.
        if iteration_count < self.trainer.max_iter:
            self._time_limit.reserved_seconds = seconds
        self.trainer.storage.put_scalars(**metrics, smoothing_hint=False)
        summary = ", ".join(f"{label} {metrics[key]:.1f}" for key, label in _LOGGED_METRICS.items() if key in metrics)
        logger.info("Validation at iter %d: %s", iteration_count, summary)

    def state_dict(self) -> dict[str, Any]:
        return {"completed_count": self._completed_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._completed_count = state["completed_count"]
