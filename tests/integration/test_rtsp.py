"""Live input from an RTSP server that these tests start on the loopback interface."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress

import av
import numpy as np
import pytest
from helpers import COAL_D2
from recordings import decode_frame_index, detect_nothing, encode_frame_index, list_alarm_states

from coal_d2 import CoalError
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import CameraAlarm
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.belt.tracking.sources import open_source
from coal_d2.io.video import VideoFile

FPS = 25


@pytest.fixture(scope="module")
def rtsp_url(tmp_path_factory):
    if not shutil.which("mediamtx"):
        pytest.skip("mediamtx, an RTSP server, is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    directory = tmp_path_factory.mktemp("mediamtx")
    config = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [
            {"user": "me", "pass": "secret", "permissions": [{"action": "publish"}, {"action": "read"}]}
        ],
        "paths": {"all_others": {}},
    } | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (directory / "mediamtx.yml").write_text(json.dumps(config))
    with subprocess.Popen(["mediamtx"], cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        assert any("[RTSP]" in line for line in server.stdout)
        threading.Thread(target=server.stdout.read, daemon=True).start()
        yield f"rtsp://me:secret@127.0.0.1:{port}/belt"
        server.terminate()


@contextmanager
def run_camera(url, render_frame=encode_frame_index):
    """Publish frames in real time, and yield a list to which each frame's index is appended once it is sent."""
    stop_event = threading.Event()
    sent_indices = []

    def publish_frames():
        with suppress(av.FFmpegError), av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container:
            stream = container.add_stream("libx264", FPS, {"tune": "zerolatency", "g": "10"})
            stream.codec_context.height, stream.codec_context.width = render_frame(0).shape[:2]
            start_time = time.monotonic()
            for index in itertools.count():
                if stop_event.wait(max(0, start_time + index / FPS - time.monotonic())):
                    break
                container.mux(stream.encode(av.VideoFrame.from_ndarray(render_frame(index), "bgr24")))
                sent_indices.append(index)

    thread = threading.Thread(target=publish_frames)
    thread.start()
    try:
        while len(sent_indices) < 3:
            assert thread.is_alive()
            time.sleep(0.01)
        yield sent_indices
    finally:
        stop_event.set()
        thread.join()


def test_url_without_publisher_is_rejected(rtsp_url):
    with pytest.raises(CoalError, match="no stream at this path"):
        open_source(rtsp_url)


def test_frames_have_low_latency_and_no_jitter(rtsp_url):
    records = []
    with run_camera(rtsp_url) as sent_indices, closing(iter(open_source(rtsp_url))) as frames:
        for frame in itertools.islice((frame for frame in frames if frame.image is not None), 60):
            records.append((decode_frame_index(frame.image), sent_indices[-1], frame.time))
    received_indices, latest_indices, times = np.array(records).T
    # Latency is counted in frames and not in seconds, because a busy machine slows the camera too.
    assert np.median(latest_indices - received_indices) < 2
    assert np.median(np.abs(np.diff(times) - np.diff(received_indices) / FPS)) < 0.002


def test_lost_camera_raises_alarm_and_still_camera_does_not(rtsp_url, caplog):
    monitor = BeltMonitor(BeltStream(detect_nothing), heartbeat_period=0.1)
    with run_camera(rtsp_url, lambda _: encode_frame_index(5)):
        events = monitor.iterate_events(open_source(rtsp_url))
        initial_events = list(
            itertools.takewhile(lambda _: monitor.health.state != "still", itertools.islice(events, 300))
        )
    with closing(events):
        assert monitor.health.state == "still"
        assert not list_alarm_states(initial_events)
        states = (event.state for event in itertools.islice(events, 600) if isinstance(event, CameraAlarm))
        assert next(states) == "lost"
        with run_camera(rtsp_url):
            assert next(states) == "ok"
    assert "reconnecting" in caplog.text
    assert "secret" not in caplog.text


def test_sigterm_finalizes_annotated_video_with_camera_timestamps(rtsp_url, tmp_path):
    command = [*COAL_D2, "stream", rtsp_url, "--heartbeat", "1", "--video", tmp_path / "a.mp4"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with run_camera(rtsp_url), subprocess.Popen(command, **options) as process:
        assert any(json.loads(line).get("frames", 0) > FPS for line in process.stdout)
        os.killpg(process.pid, signal.SIGTERM)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 0
    assert "secret" not in stderr
    first_frame, *_, last_frame = VideoFile(tmp_path / "a.mp4")
    expected_duration = (decode_frame_index(last_frame.image) - decode_frame_index(first_frame.image)) / FPS
    assert last_frame.time == pytest.approx(expected_duration, rel=0.1)
