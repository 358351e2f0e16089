"""The hook that writes the log lines, metrics.json and the TensorBoard events."""

import logging
import time
from datetime import timedelta
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

logger = logging.getLogger(__name__)
METRICS_FILE = "metrics.json"
_LOG_PERIOD_SECONDS = 15
_SMOOTHING_WINDOW = 20


class MetricWriter(HookBase):
    """Run Detectron2's writers every `period` iterations and after each validation, and log the progress.

    Log lines are spaced by time, because an iteration can take from milliseconds to a minute.
    """

    def __init__(self, output_directory: Path, period: int = 20) -> None:
        self._output_directory = output_directory
        self._period = period
        self._writers: list[EventWriter] = []
        self._last_log_time = time.monotonic() - _LOG_PERIOD_SECONDS

    def before_train(self) -> None:
        if comm.is_main_process():
            self._writers.append(JSONWriter(str(self._output_directory / METRICS_FILE)))
            self._writers.append(TensorboardXWriter(str(self._output_directory)))

    def after_step(self) -> None:
        iteration_count = self.trainer.iter + 1
        is_last = iteration_count >= self.trainer.max_iter
        _, validation_iteration = self.trainer.storage.latest().get("score", (None, None))
        was_validated = validation_iteration == self.trainer.iter
        if is_last or was_validated or iteration_count == 1 or iteration_count % self._period == 0:
            for writer in self._writers:
                writer.write()
        if is_last or time.monotonic() - self._last_log_time >= _LOG_PERIOD_SECONDS:
            self._log_progress(iteration_count)

    def after_train(self) -> None:
        for writer in self._writers:
            writer.close()

    def _log_progress(self, iteration_count: int) -> None:
        self._last_log_time = time.monotonic()
        storage = self.trainer.storage
        remaining_seconds = (self.trainer.max_iter - iteration_count) * storage.history("time").median(1000)
        # The first iteration also builds kernels and starts the loader, so it says little about the others.
        eta = timedelta(seconds=round(remaining_seconds)) if self.trainer.iter > self.trainer.start_iter else "?"
        names = [name for name in storage.histories() if "loss" in name]
        metrics = "  ".join(
            f"{name}: {storage.history(name).median(_SMOOTHING_WINDOW):.3g}" for name in (*names, "time", "data_time")
        )
        percent = 100 * iteration_count / self.trainer.max_iter
        lr = storage.history("lr").latest()
        logger.info("%3.0f%%  eta: %s  iter: %d  %s  lr: %.2g", percent, eta, iteration_count, metrics, lr)
