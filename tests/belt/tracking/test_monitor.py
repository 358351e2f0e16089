from dataclasses import replace

import numpy as np
import pytest
from helpers import make_box_lumps
from recordings import MockRecording, detect_nothing

from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import CameraAlarm, ForeignAlarm
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.io.video import Frame, VideoFile, VideoWriter


def test_camera_alarms_are_emitted_by_default(tmp_path):
    with VideoWriter(tmp_path / "a.mp4", 10) as writer:
        for index, gray_level in enumerate([80] * 20 + [0] * 20 + [80] * 5):
            writer.write(np.full((32, 32, 3), gray_level, np.uint8), index / 10)
    events = list(BeltMonitor(BeltStream(detect_nothing)).iterate_events(VideoFile(tmp_path / "a.mp4")))
    assert events == [CameraAlarm(pytest.approx(2.95, abs=0.06), "dark"), CameraAlarm(pytest.approx(4), "ok")]


def test_heartbeat_fields_and_period():
    frames = MockRecording(Frame(np.full((32, 32, 3), 80 + time, np.uint8), time) for time in range(4))
    (heartbeat,) = BeltMonitor(BeltStream(detect_nothing), heartbeat_period=2).iterate_events(frames)
    assert heartbeat.to_json() == {
        "type": "heartbeat",
        "time": 2,
        "camera": "ok",
        "frames": 3,
        "skipped_frames": 0,
        "lumps": 0,
        "speed_px_s": 0,
    }


def test_foreign_object_raises_one_alarm():
    def detect_lump_and_rod(image):
        y = int(image[0, 0, 0])
        lumps = make_box_lumps([(10, y, 30, y + 20), (40, y, 160, y + 8)], [0, 1], size=(300, 200))
        return replace(lumps, class_names=("lump", "rod"), foreign_names=("rod",))

    frames = MockRecording(Frame(np.full((300, 200, 3), y, np.uint8), y / 500) for y in range(30, 250, 20))
    events = list(BeltMonitor(BeltStream(detect_lump_and_rod)).iterate_events(frames))
    assert sorted(type(event).__name__ for event in events) == ["ForeignAlarm", "LumpEvent"]
    (alarm,) = (event.to_json() for event in events if isinstance(event, ForeignAlarm))
    assert [alarm[key] for key in ("type", "alarm", "class", "mass_g")] == ["alarm", "foreign", "rod", None]
    assert alarm["length_px"] == pytest.approx(120, abs=2)
    assert alarm["pick_px"][0] == pytest.approx(100, abs=2)
