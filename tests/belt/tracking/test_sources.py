import itertools
import threading
import time
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from recordings import decode_frame_index, encode_frame_index

from coal_d2.belt.tracking import sources
from coal_d2.io.video import Frame, VideoWriter


def test_slow_consumer_skips_frames_across_reconnects_and_clock_changes(monkeypatch, caplog):
    frame_indices = itertools.count()

    def connect():
        for _ in range(40):
            time.sleep(0.002)
            yield Frame(encode_frame_index(next(frame_indices)), time.monotonic())

    monkeypatch.setattr(sources, "_RECONNECT_DELAY", 0.01)
    source = sources.LiveSource("camera", 25, connect, connect())
    times = []
    with closing(iter(source)) as frames:
        for frame in frames:
            times.append(frame.time)
            monkeypatch.setattr(time, "time", lambda: 0)
            time.sleep(0.03)
            if frame.image is not None and decode_frame_index(frame.image) > 100:
                break
    assert source.skipped_frame_count > len(times)
    assert "reconnecting" in caplog.text
    assert times == sorted(times)
    assert times[0] > 1e9


def test_reader_error_reaches_consumer():
    def connect():
        raise ValueError("invalid camera")

    with pytest.raises(ValueError, match="invalid camera"):
        list(itertools.islice(sources.LiveSource("camera", 25, connect), 100))


def test_clip_at_url_is_read_to_its_end(tmp_path):
    with VideoWriter(tmp_path / "a.mkv", 25) as writer:
        for index in range(30):
            writer.write(encode_frame_index(index), index / 25)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = sources.open_source(f"http://127.0.0.1:{server.server_port}/a.mkv")
        indices = [decode_frame_index(frame.image) for frame in itertools.islice(source, 100)]
        server.shutdown()
    assert indices == list(range(30))
