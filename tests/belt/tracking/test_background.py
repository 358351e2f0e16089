"""Image faults raise an alarm, and changes of the belt itself do not."""

import copy
import io

import cv2
import numpy as np
import pytest
from disc_belt import FPS, crop_frame, render_disc_belt, segment_discs
from recordings import MockRecording, list_alarm_states

from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.background import BackgroundModel, estimate_blur_sigma
from coal_d2.belt.tracking.events import Statistics
from coal_d2.belt.tracking.health import CameraHealth
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.io.video import Frame

LOADED_BELT = render_disc_belt()
EMPTY_BELT = render_disc_belt(False)
SENSOR_NOISE = np.random.default_rng(0).integers(0, 4, (7, 240, 320, 3), np.uint8)
WARMUP_SECONDS = 16


def run_monitor(monitor, render_frame, start_time, duration):
    frames = MockRecording()
    for index in range(start_time * FPS, (start_time + duration) * FPS):
        image = render_frame(index)
        image = image + cv2.resize(SENSOR_NOISE[index % len(SENSOR_NOISE)], image.shape[1::-1])
        image[0, 0] = index % 20  # A real sensor never repeats a frame exactly.
        frames.append(Frame(image, index / FPS))
    return list(monitor.iterate_events(frames))


def render_normal(index):
    return crop_frame(LOADED_BELT, index)


def render_shifted(index):
    return np.roll(render_normal(index), 45, 1)


def make_occluded_renderer(window):
    def render_occluded(index):
        image = render_normal(index).copy()
        image[window] = 95
        return image

    return render_occluded


@pytest.fixture(scope="module")
def warmed_up_monitor():
    monitor = BeltMonitor(BeltStream(segment_discs), statistics_period=1)
    assert not list_alarm_states(run_monitor(monitor, render_normal, 0, WARMUP_SECONDS))
    return monitor


@pytest.mark.parametrize(
    "render_frame",
    [
        pytest.param(lambda index: crop_frame(EMPTY_BELT, index), id="empty"),
        pytest.param(lambda _: render_normal(WARMUP_SECONDS * FPS), id="stopped"),
        pytest.param(lambda _: EMPTY_BELT[:240], id="stopped and empty"),
        pytest.param(lambda index: render_normal(index) // 5 * 4, id="dimmed"),
    ],
)
def test_belt_change_raises_no_alarm(warmed_up_monitor, render_frame):
    monitor = copy.deepcopy(warmed_up_monitor)
    events = run_monitor(monitor, render_frame, WARMUP_SECONDS, 12)
    events += run_monitor(monitor, render_normal, WARMUP_SECONDS + 12, 7)
    assert not list_alarm_states(events)
    qualities = [event.quality for event in events if isinstance(event, Statistics)]
    assert qualities
    assert "bad" not in qualities


@pytest.mark.parametrize(
    ("state", "render_frame"),
    [
        pytest.param("blurred", lambda index: cv2.GaussianBlur(render_normal(index), (0, 0), 4), id="defocused"),
        pytest.param("fouled", make_occluded_renderer(np.s_[:]), id="fully occluded"),
        pytest.param("fouled", make_occluded_renderer(np.s_[:, :150]), id="one side occluded"),
        pytest.param("fouled", make_occluded_renderer(np.s_[150:]), id="one end occluded"),
        pytest.param("moved", render_shifted, id="shifted"),
        pytest.param("moved", lambda index: render_normal(index)[::-1, ::-1], id="rotated"),
    ],
)
def test_image_fault_suspends_statistics_until_recovery(warmed_up_monitor, state, render_frame):
    monitor = copy.deepcopy(warmed_up_monitor)
    events = run_monitor(monitor, render_frame, WARMUP_SECONDS, 12)
    assert list_alarm_states(events) == [state]
    statistics = [event for event in events if isinstance(event, Statistics)][-1].to_json()
    assert statistics["quality"] == "bad"
    assert statistics["d50_px"] is None
    assert statistics["count"] == 0
    assert list_alarm_states(run_monitor(monitor, render_normal, WARMUP_SECONDS + 12, 7)) == ["ok"]


@pytest.mark.parametrize("render_frame", [render_shifted, lambda index: render_normal(index)[:200]])
def test_stored_background_detects_move_across_restart(warmed_up_monitor, render_frame):
    background = BackgroundModel.from_bytes(warmed_up_monitor.health.fault_detector.background.to_bytes())
    monitor = BeltMonitor(BeltStream(segment_discs), health=CameraHealth(background=background))
    assert list_alarm_states(run_monitor(monitor, render_frame, 0, 8)) == ["moved"]


def test_stored_array_names_are_stable():
    background = BackgroundModel(*map(np.array, range(7)))
    names = ["frame_size", "scene", "weight", "trust", "open_cells", "least_detail", "bare_level"]
    with np.load(io.BytesIO(background.to_bytes())) as arrays:
        assert dict(arrays) == dict(zip(names, range(7)))


@pytest.mark.parametrize(("options", "expected"), [({}, ["fouled"]), ({"checks": ["moved", "blurred"]}, [])])
def test_check_can_be_disabled(options, expected):
    monitor = BeltMonitor(BeltStream(segment_discs), health=CameraHealth(**options))
    assert list_alarm_states(run_monitor(monitor, make_occluded_renderer(np.s_[:]), 0, 8)) == expected


@pytest.mark.parametrize("sigma", [1.5, 3, 6])
def test_blur_sigma_estimate(sigma):
    image = cv2.GaussianBlur(render_normal(0)[..., 0].astype(np.float32), (0, 0), sigma)
    assert estimate_blur_sigma(image) == pytest.approx(sigma, rel=0.25)
