from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from disc_belt import make_interval_statistics
from helpers import make_box_lumps
from service_helpers import START_TIME, make_plant

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import LumpEvent
from coal_d2.belt.tracking.health import CameraHealth
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.io.video import Frame
from coal_d2.service.store import DAY, HOUR, MINUTE
from coal_d2.service.web import history


class DayLongRecording:
    """A slow belt with one frame every 20 seconds, as a frame source and its ground-truth segmenter."""

    LUMP_COUNT = 5000
    PIXELS_PER_SECOND = 3
    name = "day"
    skipped_frame_count = 0
    warnings = ()

    def __init__(self):
        self._rng = np.random.default_rng(0)
        x = self._rng.uniform(5, 150, self.LUMP_COUNT)
        y = np.arange(self.LUMP_COUNT) * DAY * self.PIXELS_PER_SECOND / self.LUMP_COUNT
        top_left = np.column_stack([x, y])
        bottom_right = top_left + self._rng.uniform(10, 45, (self.LUMP_COUNT, 2))
        self._boxes = np.hstack([top_left, bottom_right]).astype(int)
        self._elapsed_seconds = 0

    def get_current_time(self):
        return None

    def __iter__(self):
        for elapsed_seconds in range(0, DAY, 20):
            self._elapsed_seconds = elapsed_seconds
            yield Frame(self._rng.integers(20, 255, (16, 16, 3), np.uint8), START_TIME + elapsed_seconds)

    def segment(self, image):
        displacement = self._elapsed_seconds * self.PIXELS_PER_SECOND
        boxes = self._boxes - np.array([0, displacement, 0, displacement])
        is_visible = (boxes[:, 1] > 2) & (boxes[:, 3] < 398)
        return make_box_lumps(boxes[is_visible], size=(400, 200))


def test_shift_totals_equal_the_sum_of_the_tracked_lumps(tmp_path):
    plant = make_plant(tmp_path)
    oversize_mm = 40

    def store_interval(start_time, statistics):
        plant.store.add_statistics("a", start_time, statistics)
        if start_time % 1000 == 0:
            plant.store.flush()

    recording = DayLongRecording()
    stream = BeltStream(recording.segment, Calibration.from_scale(1))
    monitor = BeltMonitor(stream, oversize=oversize_mm, on_interval=store_interval, health=CameraHealth(()))
    events = [event for event in monitor.iterate_events(recording) if isinstance(event, LumpEvent)]
    totals = history.get_shift_totals(plant, "a", count=4, end=START_TIME + DAY - 1)

    assert len(events) == pytest.approx(recording.LUMP_COUNT, abs=10)
    assert sum(total.lump_count for _, total in totals) == len(events)
    for shift, total in totals:
        shift_events = [event for event in events if shift.start <= event.time < shift.end]
        assert total.lump_count == len(shift_events)
        assert total.oversize_count == sum(event.size > oversize_mm for event in shift_events)
        assert total.tonnes == pytest.approx(sum(event.grams for event in shift_events) / 1e6, rel=1e-9)
        assert total.histogram.sum() == pytest.approx(total.tonnes, rel=1e-5)


def test_trend_step_without_records_is_bad_and_null(tmp_path):
    plant = make_plant(tmp_path)
    for minute in (0, 2):
        plant.store.add_statistics("a", START_TIME + minute * MINUTE, make_interval_statistics(50))
    trend_range = history.resolve_trend_range(plant.config.timezone, START_TIME, START_TIME + 3 * MINUTE)
    points = history.build_trend_json(plant, "a", trend_range)["points"]
    assert [point["quality"] for point in points] == ["good", "bad", "good"]
    assert [point["tonnes_per_hour"] for point in points] == [60, None, 60]


def compute_timestamp(local_time, timezone):
    return int(datetime.fromisoformat(local_time).replace(tzinfo=timezone).timestamp())


@pytest.mark.parametrize("step", [None, HOUR, DAY])
@pytest.mark.parametrize("day_count", [7, 14, 60])
def test_trend_of_local_days_excludes_their_neighbors_in_a_half_hour_time_zone(tmp_path, day_count, step):
    plant = make_plant(tmp_path)
    end = START_TIME + day_count * DAY
    for timestamp, tonnes in ((START_TIME - MINUTE, 100), (START_TIME, 1), (end - MINUTE, 2), (end, 100)):
        plant.store.add_statistics("a", timestamp, make_interval_statistics(50, tonnes))
    plant.store.flush()
    trend_range = history.resolve_trend_range(plant.config.timezone, START_TIME, end, step)
    points = history.build_trend_json(plant, "a", trend_range)["points"]
    assert [point["tonnes"] for point in points if point["quality"] == "good"] == [1, 2]


def test_default_steps_start_on_local_hours():
    timezone = ZoneInfo("Asia/Kathmandu")
    start = compute_timestamp("2030-03-01T06:20", timezone)
    trend_range = history.resolve_trend_range(timezone, start, start + 7 * DAY)
    assert trend_range.boundaries[:2] == [start, compute_timestamp("2030-03-01T07:00", timezone)]


@pytest.mark.parametrize(("date", "hour_count"), [("2030-03-30", 23), ("2030-10-26", 25)])
def test_daily_steps_follow_daylight_saving_time(date, hour_count):
    timezone = ZoneInfo("Europe/Warsaw")
    start = compute_timestamp(date, timezone)
    trend_range = history.resolve_trend_range(timezone, start, start + (48 + hour_count) * HOUR, DAY)
    assert (np.diff(trend_range.boundaries) / HOUR).tolist() == [24, hour_count, 24]
