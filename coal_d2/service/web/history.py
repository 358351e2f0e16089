"""Queries of the history, as JSON for the REST API. Times are Unix timestamps."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from coal_d2.belt.sizing.interval_statistics import BIN_EDGES, IntervalStatistics
from coal_d2.service.plant import Plant
from coal_d2.service.shifts import Shift, iter_shifts_backward
from coal_d2.service.store import DAY, HOUR, MINUTE, round_down, round_up
from coal_d2.utils.errors import CoalError

_MAX_RANGE_DAYS = 732
_MAX_TREND_POINTS = 3000
# The default step is the smallest of these that yields at most _TARGET_POINT_COUNT points.
_DEFAULT_STEPS = (MINUTE, 2 * MINUTE, 5 * MINUTE, 10 * MINUTE, HOUR, 2 * HOUR, 6 * HOUR, 12 * HOUR, DAY)
_TARGET_POINT_COUNT = 750


class TrendRange(NamedTuple):
    """The times [start, end), divided into steps. All values are in seconds, and multiples of a minute.

    Attributes:
        step: the nominal duration of a step. The first, the last and one with a clock change may differ from it.
        boundaries: the start of each step, followed by `end`.
    """

    start: int
    end: int
    step: int
    boundaries: list[int]

    @property
    def duration(self) -> int:
        return self.end - self.start


def resolve_time_range(start: float | None, end: float | None) -> tuple[int, int]:
    """Validate a time range and widen it to whole minutes. By default it ends now and lasts an hour."""
    if end is None:
        end = time.time()
    if start is None:
        start = end - HOUR
    if not 0 < end - start <= _MAX_RANGE_DAYS * DAY:
        raise CoalError(f"start must be before end, by at most {_MAX_RANGE_DAYS} days")
    return round_down(start, MINUTE), round_up(end, MINUTE)


def resolve_trend_range(
    timezone: ZoneInfo | None,
    start: float | None,
    end: float | None,
    step: int | None = None,
    max_points: int = _MAX_TREND_POINTS,
) -> TrendRange:
    """Validate the parameters of a trend, and divide its range into steps.

    Args:
        timezone: the plant's time zone, or None for the machine's.
        start, end: see `resolve_time_range`.
        step: seconds, counted from `start`. If None, a step is selected, and counted from local midnight.
        max_points: the maximum number of steps.
    """
    start, end = resolve_time_range(start, end)
    origin = datetime.fromtimestamp(start, timezone)
    if step is None:
        step = _select_step(end - start)
        origin = origin.replace(hour=0, minute=0, fold=0)
    if step % MINUTE != 0 or (end - start) / step > max_points:
        raise CoalError(f"step must be a multiple of {MINUTE} and yield at most {max_points} rows, got {step}")
    step_starts = itertools.takewhile(lambda timestamp: timestamp < end, _iter_step_starts(origin, step))
    inner_boundaries = {timestamp for timestamp in step_starts if timestamp > start}
    return TrendRange(start, end, step, [start, *sorted(inner_boundaries), end])


def _iter_step_starts(origin: datetime, step: int) -> Iterator[int]:
    """Yield the times that are whole steps after the local time `origin`, without end.

    A step of over an hour is measured on the local clock, so that days start at the same local time all year.
    """
    for offset in itertools.count(step, step):
        timestamp = (origin + timedelta(seconds=offset)).timestamp() if step > HOUR else origin.timestamp() + offset
        yield round_down(timestamp, MINUTE)


def _select_step(duration: int) -> int:
    for step in _DEFAULT_STEPS:
        if duration / step <= _TARGET_POINT_COUNT:
            return step
    return _DEFAULT_STEPS[-1]


def get_shift_totals(
    plant: Plant, camera_name: str, count: int, end: float | None = None
) -> list[tuple[Shift, IntervalStatistics]]:
    """Return the totals of `count` shifts, from the one that contains `end` (by default, now) backward."""
    shifts = iter_shifts_backward(plant.config, time.time() if end is None else end)
    totals = []
    for shift in itertools.islice(shifts, count):
        total = plant.store.get_total(camera_name, shift.start, shift.end)
        totals.append((shift, exclude_downtime(total)))
    return totals


def exclude_downtime(statistics: IntervalStatistics) -> IntervalStatistics:
    """Keep a total valid however long the camera was faulty. The total reports its measured duration instead."""
    return replace(statistics, bad_seconds=0)


def build_trend_json(plant: Plant, camera_name: str, trend_range: TrendRange) -> dict[str, Any]:
    steps = plant.store.get_trend(camera_name, trend_range.boundaries)
    points = [{"time": start, **statistics.compute_metrics()} for start, statistics in steps.items()]
    return {"start": trend_range.start, "end": trend_range.end, "step": trend_range.step, "points": points}


def build_shifts_json(plant: Plant, camera_name: str, count: int, end: float | None) -> list[dict[str, Any]]:
    return [
        {"name": shift.name, "start": shift.start, "end": shift.end, **total.compute_metrics()}
        for shift, total in get_shift_totals(plant, camera_name, count, end)
    ]


def build_distribution_json(statistics: IntervalStatistics) -> dict[str, Any]:
    """Return the metrics of `statistics`, with its histogram and its passing curve."""
    metrics = statistics.compute_metrics()
    curve = statistics.compute_curve()
    if curve is None or statistics.quality == "bad":
        return {**metrics, "histogram": None, "passing": None}

    nonzero_bins = np.flatnonzero(statistics.histogram)
    first_bin = nonzero_bins[0]
    end_bin = nonzero_bins[-1] + 1
    edges = BIN_EDGES[first_bin : end_bin + 1]
    histogram = {
        "edges_mm": edges.tolist(),
        "tonnes": statistics.histogram[first_bin:end_bin].tolist(),
        "fine_tonnes": statistics.fines_tonnes,
    }
    sizes = edges
    if curve.max_fines_size:  # the curve is undefined below the smallest measurable size
        sizes = np.concatenate([[curve.max_fines_size], edges[edges > curve.max_fines_size]])
    passing = {"size": sizes.tolist(), "mass": (100 * curve.compute_passing(sizes)).tolist()}
    return {**metrics, "histogram": histogram, "passing": passing}
