"""Hooks that set the length of a run and its learning rate."""

import math
import time
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm


class TimeLimit(HookBase):
    """Keep `trainer.max_iter` at the number of iterations that fit into a time limit.

    Every other hook then sees an ordinary schedule of `max_iter` iterations.

    Attributes:
        elapsed_seconds: the time that the run has used, before and after any resume. All processes have the same value.
        reserved_seconds: the time to leave for the final validation.
    """

    def __init__(self, minutes: float, start_time: float) -> None:
        """
        Args:
            minutes: the limit, or 0 for none.
            start_time: the `time.monotonic()` value from which this process's time counts.
        """
        self._limit_seconds = 60 * minutes if minutes > 0 else math.inf
        self._start_time = start_time
        self._seconds_per_iteration = 0.0
        self.elapsed_seconds = 0.0
        self.reserved_seconds = 0.0

    def before_train(self) -> None:
        self._iteration_limit = self.trainer.max_iter
        self._start_time -= self.elapsed_seconds
        self._loop_start_time: float | None = None
        if self._seconds_per_iteration:
            self._update_max_iter(self.trainer.start_iter)
        else:  # the first checkpoint records the time that was spent before the loop
            self.elapsed_seconds = time.monotonic() - self._start_time

    def before_step(self) -> None:
        if self._loop_start_time is None:
            self._loop_start_time = time.monotonic()

    def after_step(self) -> None:
        assert self._loop_start_time is not None
        now = time.monotonic()
        completed_count = self.trainer.iter + 1
        seconds_per_iteration = (now - self._loop_start_time) / (completed_count - self.trainer.start_iter)
        # All processes must stop at the same iteration, so all use the main process's clock.
        timings = comm.all_gather((now - self._start_time, seconds_per_iteration))
        self.elapsed_seconds, self._seconds_per_iteration = timings[0]
        self._update_max_iter(completed_count)

    def _update_max_iter(self, completed_count: int) -> None:
        remaining_seconds = max(0.0, self._limit_seconds - self.elapsed_seconds - self.reserved_seconds)
        projected_count = completed_count + remaining_seconds / self._seconds_per_iteration
        self.trainer.max_iter = int(min(self._iteration_limit, projected_count))

    def state_dict(self) -> dict[str, Any]:
        return {
            "elapsed_seconds": self.elapsed_seconds,
            "reserved_seconds": self.reserved_seconds,
            "seconds_per_iteration": self._seconds_per_iteration,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.elapsed_seconds = state["elapsed_seconds"]
        self.reserved_seconds = state["reserved_seconds"]
        self._seconds_per_iteration = state["seconds_per_iteration"]


class LearningRateHook(HookBase):
    """Set each parameter group's learning rate to its initial value times a multiplier."""

    def __init__(self, compute_multiplier: Callable[[int, int], float]) -> None:
        """
        Args:
            compute_multiplier: takes the iteration and `max_iter`.
        """
        self._compute_multiplier = compute_multiplier

    def before_train(self) -> None:
        self._base_lrs = [group["lr"] for group in self.trainer.optimizer.param_groups]

    def before_step(self) -> None:
        multiplier = self._compute_multiplier(self.trainer.iter, self.trainer.max_iter)
        for group, base_lr in zip(self.trainer.optimizer.param_groups, self._base_lrs):
            group["lr"] = base_lr * multiplier

    def after_step(self) -> None:
        self.trainer.storage.put_scalar("lr", self.trainer.optimizer.param_groups[0]["lr"], smoothing_hint=False)


class PlateauDecay(HookBase):
    """Multiply the learning rate by `gamma` whenever a validation metric has stopped improving.

    Register it after LearningRateHook and ValidationHook.
    """

    def __init__(self, metric: str, max_stale_iterations: int, gamma: float) -> None:
        """
        Args:
            metric: a scalar in the trainer's storage, for which higher is better.
            max_stale_iterations: the number of iterations without a new best value that triggers a decay.
        """
        self._metric = metric
        self._max_stale_iterations = max_stale_iterations
        self._gamma = gamma
        self._best_value = -1.0
        self._last_change_iteration = 0
        self._decay_count = 0

    def before_step(self) -> None:
        for group in self.trainer.optimizer.param_groups:
            group["lr"] *= self._gamma**self._decay_count

    def after_step(self) -> None:
        value, iteration = self.trainer.storage.latest().get(self._metric, (None, None))
        if iteration != self.trainer.iter:
            return
        completed_count = self.trainer.iter + 1
        if value > self._best_value:
            self._best_value = value
            self._last_change_iteration = completed_count
        elif completed_count - self._last_change_iteration >= self._max_stale_iterations:
            self._decay_count += 1
            self._last_change_iteration = completed_count

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_value": self._best_value,
            "last_change_iteration": self._last_change_iteration,
            "decay_count": self._decay_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best_value = state["best_value"]
        self._last_change_iteration = state["last_change_iteration"]
        self._decay_count = state["decay_count"]
