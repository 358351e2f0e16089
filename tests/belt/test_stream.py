import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.stream import BeltStream
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import MovingBelt
from coal_d2.structures.masks import CroppedMask
from coal_d2.utils.errors import CoalError

FPS = 25
CALIBRATION = Calibration.from_scale(1)
# The belt's shift in pixels before each frame. 160 pixels per frame is 4 m/s.
MOTION_PROFILES = {
    "slow": [20] * 80,
    "fast": [160] * 30,
    "stop and restart": [120] * 8 + [0] * 70 + [60] * 10,
    "acceleration": list(range(0, 170, 5)),
    "reversal": [60] * 14 + [0] * 3 + [-60] * 10 + [0] * 3 + [60] * 20,
    "deceleration": [30] * 20 + list(range(30, 0, -2)) + [0] * 20 + [30] * 20,
    "dropped frames at low speed": [25] * 21 + [50] + [25] * 13 + [75] + [25] * 20,
    "dropped frames": [100, 100, 200, 100, 100, 300, 100] * 4,
}
JITTER = itertools.cycle([0, 2, 0, -2])
ENCODERS = {
    "jitter": lambda displacement: displacement + next(JITTER),
    "wrap at 65,536": lambda displacement: (displacement + 65_000) % 65_536,
    "wrap at 500": lambda displacement: displacement % 500,
    "counts down": lambda displacement: -displacement,
    "reset": lambda displacement: displacement - 900 * (displacement > 900),
}


def contains_point(crop, x, y):
    x0, y0, x1, y1 = crop.box
    return bool(x0 <= x < x1 and y0 <= y < y1 and crop.mask[y - y0, x - x0])


def count_reports(
    shifts,
    preset="mixed",
    detect=lambda lumps: lumps,
    calibration=CALIBRATION,
    encoder=None,
    keyframes=False,
    **options,
):
    """Stream a simulated belt, and return the number of reported pick points on each ground-truth lump.

    Args:
        detect: maps a frame's ground-truth lumps to its detections.
        encoder: maps the belt's displacement to an encoder reading.
        keyframes: whether to push images, so that the stream selects keyframes, or the lumps of every frame.
    """
    belt = MovingBelt(Simulation(preset, seed=3))
    stream = BeltStream(lambda _: detect(rendered.lumps), calibration, **options)
    belt_masks = {}
    pick_points = []
    for index, displacement in enumerate(np.cumsum(shifts).tolist()):
        rendered = belt.render_frame(displacement)
        for lump_id, crop in zip(rendered.ids, rendered.lumps.crops):
            if crop.y > 2 and crop.box[3] < 478:
                belt_masks[lump_id] = CroppedMask(crop.x, crop.y - displacement, crop.mask)
        position = encoder(displacement) if encoder else None
        if keyframes:
            events = stream.push(rendered.frame, index / FPS, position)
        else:
            events = stream.push_lumps(detect(rendered.lumps), index / FPS, position)
        if index == len(shifts) - 1:
            events += stream.finish()
        pick_points += [np.subtract(event.pick_px, (0, displacement)).astype(int).tolist() for event in events]
    return np.array([sum(contains_point(crop, x, y) for x, y in pick_points) for crop in belt_masks.values()])


@pytest.mark.parametrize("keyframes", [False, True])
@pytest.mark.parametrize("preset", ["mixed", "layer"])
@pytest.mark.parametrize("profile", MOTION_PROFILES)
def test_each_lump_is_reported_once(profile, preset, keyframes):
    counts = count_reports(MOTION_PROFILES[profile], preset, keyframes=keyframes)
    assert len(counts) > 10
    assert np.mean(counts == 1) >= 0.99


@pytest.mark.parametrize(("every_frame", "expected_counts"), [(False, range(15, 40)), (True, [80])])
def test_segmenter_runs_only_on_keyframes(every_frame, expected_counts):
    calls = []

    def record_call(lumps):
        calls.append(lumps)
        return lumps

    count_reports(MOTION_PROFILES["slow"], "layer", record_call, keyframes=True, every_frame=every_frame)
    assert len(calls) in expected_counts


@pytest.mark.parametrize(
    "options",
    [
        {"belt_speed": 4.0},
        {"encoder": float, "calibration": replace(CALIBRATION, direction="down")},
        {"calibration": Calibration(np.array([[0, -2.0, 900], [2, 0, 0], [0, 0, 1]]), "mm")},
    ],
    ids=["nominal speed", "encoder", "rotated axes"],
)
def test_motion_options_report_each_lump_once(options):
    assert set(count_reports(MOTION_PROFILES["fast"], **options)) == {1}


def test_missed_detections_do_not_duplicate_lumps():
    rng = np.random.default_rng(0)
    counts = count_reports([50] * 50, "layer", detect=lambda lumps: lumps[rng.random(len(lumps)) > 0.15])
    assert np.mean(counts == 1) >= 0.98


@pytest.mark.parametrize("direction", ["down", None])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_encoder_faults_do_not_duplicate_lumps(encoder, direction):
    shifts = [40] * 12 + [0] * 120 + MOTION_PROFILES["reversal"]
    counts = count_reports(shifts, encoder=ENCODERS[encoder], calibration=replace(CALIBRATION, direction=direction))
    assert len(counts) > 10
    assert set(counts) == {1}


def test_lump_event_fields():
    stream = BeltStream(None, Calibration.from_scale(2), pick_line=1000)
    events = []
    for index, x in enumerate(range(560, 0, -80)):
        class_id = 0 if index == 1 else 1
        lumps = make_box_lumps([(x, 100, x + 30, 160)], [class_id], [0.8], size=(480, 640))
        events += stream.push_lumps(lumps, 10 + index / 10)
    (event,) = events
    message = event.to_json()
    assert " ".join(message) == (
        "type id frame time class score sightings cut size_mm length_mm area_mm2 mass_g jaw_angle_deg "
        "jaw_opening_mm clearance_mm pick_mm pick_px arrival_time late"
    )
    assert message["class"] == "gangue"
    assert message["time"] == 10.4
    assert message["size_mm"] == 60
    assert message["jaw_angle_deg"] == 0
    assert message["pick_mm"] == pytest.approx([510, 260], abs=1.5)
    # The line is 60% along 1280 mm, at x = 512, and the belt moves at 1600 mm/s.
    assert message["arrival_time"] == pytest.approx(10.4 + 998 / 1600, abs=0.002)


def test_spurious_tracks_on_stopped_belt_expire():
    stream = BeltStream(None, CALIBRATION)
    for index, (x, y) in enumerate(np.random.default_rng(0).integers(100, 900, (400, 2)).tolist()):
        lumps = make_box_lumps([(10, 10, 50, 60), (60, 10, 90, 40), (x, y, x + 6, y + 6)], size=(1000, 1000))
        assert stream.push_lumps(lumps, index / FPS) == []
    assert len(stream.tracker.tracks) < 60


@pytest.fixture(scope="module")
def layer_events():
    belt = MovingBelt(Simulation("layer", seed=3))
    stream = BeltStream(None, CALIBRATION, pick_line=30)
    events = []
    for index in range(12):
        events += stream.push_lumps(belt.render_frame(60 * index).lumps, index / FPS)
    return events


def test_events_are_numbered_in_order_of_arrival(layer_events):
    assert len(layer_events) > 50
    assert np.diff([event.arrival_time for event in layer_events]).min() > -1e-3
    assert [event.id for event in layer_events] == list(range(1, len(layer_events) + 1))


def test_event_is_late_after_its_arrival_time(layer_events):
    assert {event.late for event in layer_events} == {True, False}
    assert all(event.to_json()["late"] == (event.arrival_time < event.time) for event in layer_events)


@pytest.mark.parametrize("capture_fps", [10, 15, 20])
def test_duplicate_frames_do_not_change_speed(capture_fps):
    belt = MovingBelt(Simulation("layer", 320, 240, size_mm=40, seed=3))
    rng = np.random.default_rng(0)
    captures = [belt.render_frame(index * 500 / capture_fps) for index in range(2 * capture_fps)]
    stream = BeltStream(lambda _: rendered.lumps, CALIBRATION)
    speeds = []
    for index in range(2 * FPS):
        rendered = captures[index * capture_fps // FPS]
        stream.push(rendered.frame | rng.integers(0, 2, rendered.frame.shape, np.uint8), index / FPS)
        speeds.append(stream.speed)
    assert speeds[15:] == pytest.approx([500] * 35, rel=0.08)


@pytest.mark.parametrize(
    ("preset", "frame_count", "has_encoder", "direction"),
    [
        ("layer", 5, False, None),
        ("mixed", 12, False, None),
        ("mixed", 3, False, None),
        ("layer", 4, True, "down"),
        ("layer", 4, True, None),
    ],
)
def test_disjoint_frames_report_every_lump(preset, frame_count, has_encoder, direction):
    belt = MovingBelt(Simulation(preset, seed=3))
    stream = BeltStream(None, replace(CALIBRATION, direction=direction))
    events = []
    expected_count = 0
    for index in range(frame_count):
        displacement = 700 * index
        lumps = belt.render_frame(displacement).lumps
        expected_count += len(lumps)
        events += stream.push_lumps(lumps, index, displacement if has_encoder else None)
    assert len(events + stream.finish()) == expected_count


def test_decreasing_time_is_rejected():
    stream = BeltStream(None)
    stream.push_lumps(make_box_lumps([]), 2)
    with pytest.raises(CoalError, match="got 1 after 2"):
        stream.push_lumps(make_box_lumps([]), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"line": 2}, "--line"),
        ({"pick_line": np.nan}, "--pick-line"),
        ({"belt_speed": 1}, "requires a scale"),
        ({"belt_speed": -1, "calibration": CALIBRATION}, "at least 0"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(CoalError, match=message):
        BeltStream(None, **options)


def test_gap_in_frames_does_not_disable_tracking():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 1, (200, 2)) * (360, 4000)
    belt_boxes = np.c_[corners, corners + rng.uniform(10, 30, (200, 2))].astype(int)
    stream = BeltStream(None)
    events = []
    for index in [0, 1, 2, *range(40, 50)]:
        boxes = belt_boxes - (0, 30 * index, 0, 30 * index)
        is_visible = (boxes[:, 1] > 2) & (boxes[:, 3] < 398)
        events += stream.push_lumps(make_box_lumps(boxes[is_visible], size=(400, 400)), index / FPS)
        assert not stream.tracker.has_disjoint_frames
    assert events
