"""Conversion of a frame source into events: lumps, alarms, heartbeats and statistics."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from coal_d2.belt.sizing.batch import Batch, MeasuredLump
from coal_d2.belt.sizing.coverage import AreaCoverage
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics, Quality
from coal_d2.belt.sizing.summary import summarize_classes, summarize_coverage, summarize_percentiles
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import (
    CameraAlarm,
    Event,
    ForeignAlarm,
    Heartbeat,
    LumpEvent,
    OversizeAlarm,
    Statistics,
)
from coal_d2.belt.tracking.health import CameraHealth
from coal_d2.belt.tracking.sources import Source
from coal_d2.io.video import Frame
from coal_d2.structures.lumps import Lumps

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 2
_MAX_RECENT_LUMPS = 2000
_MAX_RECENT_COVERAGES = 3000
_COVERAGE_PERIOD = 0.2  # seconds
_DEFAULT_DIRECTION = np.array([0, 1])

FrameCallback = Callable[[np.ndarray, float, Lumps | None, list[LumpEvent]], None]
IntervalCallback = Callable[[float, IntervalStatistics], None]


@dataclass
class _IntervalAccumulator:
    start_time: float
    batch: Batch
    healthy_seconds: float = 0.0
    fault_seconds: float = 0.0
    distance: float = 0.0
    oversize_count: int = 0


class _PeriodicTimer:
    """Fires at most once per `period` seconds of the source's clock, or never if `period` is None or 0."""

    def __init__(self, period: float | None, fire_immediately: bool = False) -> None:
        self.period = period
        self._next_time = -math.inf if fire_immediately else None

    def poll(self, time: float) -> bool:
        if not self.period:
            return False
        if self._next_time is None:
            self._next_time = time + self.period
        if time < self._next_time:
            return False
        self._next_time = time + self.period
        return True


class BeltMonitor:
    """Runs a `BeltStream` over a source. Lump events, foreign object alarms and camera alarms are always emitted.

    Args:
        stream: the stream that tracks the lumps.
        heartbeat_period: seconds of the source's clock between `Heartbeat` events.
        statistics_period: seconds of the source's clock between `Statistics` events.
        oversize: the size, in belt units, above which a lump raises an `OversizeAlarm`.
        on_frame: called with each image, its time, its lumps (None unless it is a keyframe) and its lump events.
        on_interval: called every INTERVAL_SECONDS with the interval's start time and its statistics.
        health: the camera's state machine; one with all checks by default.

    Attributes:
        frame_count, lump_count: totals since the start.
        recent_coverages: the time and area coverage of recently sampled keyframes.
    """

    def __init__(
        self,
        stream: BeltStream,
        heartbeat_period: float | None = None,
        statistics_period: float | None = None,
        oversize: float | None = None,
        on_frame: FrameCallback | None = None,
        on_interval: IntervalCallback | None = None,
        health: CameraHealth | None = None,
    ) -> None:
        self.stream = stream
        self.oversize = oversize
        self.on_frame = on_frame
        self.on_interval = on_interval
        self.health = health or CameraHealth()
        self.frame_count = 0
        self.lump_count = 0
        self.recent_coverages: deque[tuple[float, AreaCoverage]] = deque(maxlen=_MAX_RECENT_COVERAGES)

        self._recent_lumps: deque[MeasuredLump] = deque(maxlen=_MAX_RECENT_LUMPS)
        self._heartbeat_timer = _PeriodicTimer(heartbeat_period)
        self._statistics_timer = _PeriodicTimer(statistics_period)
        self._coverage_timer = _PeriodicTimer(_COVERAGE_PERIOD, fire_immediately=True)
        self._interval = _IntervalAccumulator(math.nan, self._create_batch())
        self._time = math.nan
        self._last_lump_time = -math.inf
        self._min_resolved_size = 0.0
        self._belt_width = 0.0

    @property
    def belt_speed(self) -> float:
        """The forward speed in belt units per second. On an empty belt it is the last measured, or 0 if still."""
        if self.stream.is_still:
            return 0.0
        return self.stream.forward_speed or 0.0

    def iterate_events(
        self, source: Source, should_stop: Callable[[], bool] = lambda: False, frames: Iterable[Frame] | None = None
    ) -> Generator[Event, None, None]:
        """Yield events until the source ends or `should_stop` returns True.

        Args:
            source: the video or camera.
            should_stop: polled after each frame. Lumps that have not reached the line by then are not reported.
            frames: a wrapper of the source's frames, such as a progress bar, to iterate over in its place.
        """
        for frame in source if frames is None else frames:
            if self.health.update(frame):
                logger.warning("%s: the camera's state is now %s", source.name, self.health.state)
                self._recent_lumps.clear()
                self.recent_coverages.clear()
                yield CameraAlarm(frame.time, self.health.state)
            self._advance_time(frame.time)
            if frame.image is not None:
                yield from self._process_image(source, frame.image, frame.time)
            if self._heartbeat_timer.poll(frame.time):
                yield self._create_heartbeat(source, frame.time)
            if self._statistics_timer.poll(frame.time):
                yield self._compute_statistics(frame.time)
            if should_stop():
                break
        else:
            yield from self._emit_lump_events(source, self.stream.finish())
        self._emit_interval()

    def _process_image(self, source: Source, image: np.ndarray, time: float) -> Iterator[Event]:
        self.frame_count += 1
        if self.frame_count == 1 and source.get_current_time() is not None and self.stream.segmenter:
            # Warm up on the first live frame. That inference is so slow that the next frame would not overlap it.
            self.stream.segmenter(image)
            return
        events, lumps = self.stream.step(image, time)
        yield from self._emit_lump_events(source, events)  # first, because a sorter is waiting for them
        if lumps is not None:
            needs_coverage = self._statistics_timer.period or self.on_interval
            if needs_coverage and self._coverage_timer.poll(time) and self.health.is_healthy:
                self._record_coverage(lumps, time)
            self.health.check_keyframe(image, time, lumps, self.stream.tracker.motion)
        if self.on_frame:
            self.on_frame(image, time, lumps, events)

    def _record_coverage(self, lumps: Lumps, time: float) -> None:
        coverage = self._interval.batch.record_frame(self.stream.calibration.filter_lumps(lumps))
        self.recent_coverages.append((time, coverage))
        self._min_resolved_size = self._interval.batch.min_resolved_size
        motion = self.stream.tracker.motion
        direction = _DEFAULT_DIRECTION if motion.direction is None else motion.direction
        self._belt_width = coverage.belt_area / motion.compute_extent(direction)

    def _emit_lump_events(self, source: Source, events: list[LumpEvent]) -> Iterator[Event]:
        """Yield each event with its alarms. During a camera fault, the lumps are excluded from the statistics."""
        is_healthy = self.health.is_healthy
        for event in events:
            if is_healthy:
                self._interval.batch.add_lump(event.lump)
            current_time = source.get_current_time() or event.time
            if event.lump.is_foreign:
                yield ForeignAlarm(event.mark_if_late(current_time))
                continue
            self.lump_count += 1
            self._last_lump_time = event.time
            if is_healthy:
                self._recent_lumps.append(event.lump)
            yield event.mark_if_late(current_time)
            if self.oversize is not None and event.size > self.oversize:
                if is_healthy:
                    self._interval.oversize_count += 1
                yield OversizeAlarm(event)

    def _advance_time(self, time: float) -> None:
        """Add the time since the previous frame to the current interval, or split it with the next interval."""
        elapsed = time - self._time if time > self._time else 0.0
        self._time = time if math.isnan(self._time) else self._time + elapsed
        start_time = self._time // INTERVAL_SECONDS * INTERVAL_SECONDS
        if start_time != self._interval.start_time:
            remainder = min(elapsed, self._time - start_time)
            self._accumulate_time(elapsed - remainder)
            self._emit_interval()
            self._interval = _IntervalAccumulator(start_time, self._create_batch())
            elapsed = remainder
        self._accumulate_time(elapsed)

    def _accumulate_time(self, seconds: float) -> None:
        if self.health.is_healthy and self.frame_count:
            self._interval.healthy_seconds += seconds
            self._interval.distance += seconds * self.belt_speed
        else:
            self._interval.fault_seconds += seconds

    def _emit_interval(self) -> None:
        interval = self._interval
        if self.on_interval is None or math.isnan(interval.start_time):
            return
        statistics = IntervalStatistics.from_batch(
            interval.batch,
            interval.healthy_seconds,
            interval.distance,
            self._belt_width,
            bad_seconds=interval.fault_seconds,
            oversize_count=interval.oversize_count,
        )
        self.on_interval(interval.start_time, statistics)

    def _create_batch(self) -> Batch:
        return Batch(self.stream.calibration, self.stream.mass, self.stream.correction)

    def _create_heartbeat(self, source: Source, time: float) -> Heartbeat:
        return Heartbeat(
            time=time,
            camera_state=self.health.state,
            frame_count=self.frame_count,
            skipped_frame_count=source.skipped_frame_count,
            lump_count=self.lump_count,
            speed=self.stream.speed,
            unit=self.stream.calibration.unit,
        )

    def _compute_statistics(self, time: float) -> Statistics:
        batch = self._create_batch()
        batch.lumps = list(self._recent_lumps)
        batch.min_resolved_size = self._min_resolved_size
        start_time = -math.inf
        if len(self._recent_lumps) == _MAX_RECENT_LUMPS:
            start_time = (self._recent_lumps[0].time or 0) - _COVERAGE_PERIOD
        for coverage_time, coverage in self.recent_coverages:
            if coverage_time >= start_time:
                batch.coverage = batch.coverage.add(coverage)
        return Statistics(
            time=time,
            count=len(batch.lumps),
            percentiles=summarize_percentiles(batch),
            gangue_percent=summarize_classes(batch)["gangue_percent"],
            area_percentages=summarize_coverage(batch),
            quality=self._get_quality(time),
        )

    def _get_quality(self, time: float) -> Quality:
        if not self.health.is_healthy:
            return "bad"
        has_recent_lump = time - self._last_lump_time <= (self._statistics_timer.period or 0)
        return "good" if has_recent_lump else "stale"
