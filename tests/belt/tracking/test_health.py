import itertools

import av
import numpy as np
import pytest
from disc_belt import FPS, crop_frame, render_disc_belt, segment_discs
from recordings import list_alarm_states

from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.health import CameraHealth
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.io.video import Frame, VideoFile


def test_frozen_dark_and_lost_cameras_are_distinguished_from_empty_belt():
    noisy_images = np.random.default_rng(0).integers(30, 50, (61, 64, 64, 3), np.uint8)
    still_image = noisy_images[60]
    phases = [noisy_images[:30], [still_image] * 30, [still_image // 10] * 30, [None] * 30, noisy_images[30:60]]
    health = CameraHealth()
    times = itertools.count(0, 0.1)
    states = []
    for images in phases:
        for image in images:
            health.update(Frame(image, next(times)))
        states.append(health.state)
    assert states == ["ok", "frozen", "dark", "lost", "ok"]


def test_identical_inter_frames_are_not_a_fault():
    health = CameraHealth()
    image = np.full((64, 64, 3), 40, np.uint8)
    assert not any(health.update(Frame(image, index / 10, has_sensor_noise=False)) for index in range(30))
    assert health.state == "still"


@pytest.mark.parametrize(("max_noise", "expected"), [(0, ["frozen"]), (6, [])])
def test_frozen_sensor_is_distinguished_from_stopped_belt_in_h264(max_noise, expected, tmp_path):
    rng = np.random.default_rng(0)
    still_image = crop_frame(render_disc_belt(), 0)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("libx264", FPS, {"tune": "zerolatency", "g": "10", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = still_image.shape[:2]
        for _ in range(24 * FPS):
            image = still_image + rng.integers(0, max_noise + 1, (240, 320, 1), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
    events = BeltMonitor(BeltStream(segment_discs)).iterate_events(VideoFile(tmp_path / "a.mkv"))
    assert list_alarm_states(events) == expected
