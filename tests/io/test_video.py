import os
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from coal_d2.io.video import VideoFile, VideoWriter
from coal_d2.utils.errors import CoalError

DISC_BOX = pytest.approx((40, 10, 41, 41), abs=2)


def draw_disc(x=60):
    return cv2.circle(np.full((96, 128, 3), 30, np.uint8), (x, 30), 20, (220, 220, 220), cv2.FILLED)


def find_disc_box(image):
    return cv2.boundingRect((image[..., 0] > 90).view(np.uint8))


def encode_video(path, images, container_format="mp4", options=None, aspect_ratio=None):
    with open(path, "wb") as file, av.open(file, "w", container_format) as container:
        stream = container.add_stream("libx264", 25, {"crf": "10"} | (options or {}))
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        if aspect_ratio:
            stream.codec_context.sample_aspect_ratio = aspect_ratio
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "container_format"),
    [("a.h264", "h264"), ("00001.MTS", "mpegts"), ("a.flv", "flv"), (os.fsdecode(b"\xe9"), "matroska")],
)
def test_any_container_is_read(name, container_format, tmp_path):
    video = VideoFile(encode_video(tmp_path / name, [draw_disc(x) for x in range(30, 90, 5)], container_format))
    frames = list(video)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)
    assert not video.warnings
    assert find_disc_box(frames[6].image) == DISC_BOX


def test_sample_aspect_ratio_is_applied(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [cv2.resize(draw_disc(), (64, 96))], aspect_ratio=Fraction(2))
    (frame,) = VideoFile(path)
    assert frame.image.shape == (96, 128, 3)
    assert find_disc_box(frame.image) == DISC_BOX


@pytest.mark.parametrize("options", [{"flags": "+ildct+ilme"}, {}], ids=["flagged", "not flagged"])
def test_interlaced_frame_is_deinterlaced(options, tmp_path):
    image = draw_disc()
    image[1::2] = draw_disc(90)[1::2]
    (frame,) = VideoFile(encode_video(tmp_path / "a.mp4", [image], options=options))
    assert find_disc_box(frame.image) == DISC_BOX


def test_display_rotation_is_applied(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [draw_disc()])
    content = path.read_bytes()
    identity_matrix = struct.pack(">5i", 65536, 0, 0, 0, 65536)
    clockwise_matrix = struct.pack(">5i", 0, 65536, 0, -65536, 0)
    offset = content.index(identity_matrix, content.index(b"tkhd"))
    path.write_bytes(content[:offset] + clockwise_matrix + content[offset + len(identity_matrix) :])
    (frame,) = VideoFile(path)
    expected = find_disc_box(cv2.rotate(draw_disc(), cv2.ROTATE_90_CLOCKWISE))
    assert find_disc_box(frame.image) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_irregular_timestamps_round_trip(suffix, tmp_path):
    times = [0, 0.04, 0.2, 0.24, 1.5]
    with VideoWriter(tmp_path / f"a{suffix}", 25) as writer:
        for time in times:
            writer.write(draw_disc()[:95, :127], 1e9 + time)
    video = VideoFile(tmp_path / f"a{suffix}")
    assert [frame.time for frame in video] == pytest.approx(times, abs=1e-3)
    assert not video.warnings


@pytest.mark.parametrize(("suffix", "container_format"), [(".mkv", "matroska"), (".avi", "avi")])
def test_truncated_file_has_warning(suffix, container_format, tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (40, 96, 128, 3), np.uint8)
    path = encode_video(tmp_path / f"a{suffix}", images, container_format)
    os.truncate(path, path.stat().st_size // 2)
    video = VideoFile(path)
    assert 10 < len(list(video)) < 30
    assert "cut short" in video.warnings[-1]


def test_playlist_is_rejected(tmp_path):
    encode_video(tmp_path / "other.mp4", [draw_disc()])
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(CoalError, match="not a readable"):
        VideoFile(tmp_path / "a.mp4")


def encode_edited_video(path, start_seconds, duration_seconds):
    """Write 2 s of video whose edit list presents only the specified interval. Its header precedes its frames."""
    images = np.random.default_rng(0).integers(0, 255, (50, 32, 32, 3), np.uint8)
    with av.open(str(path), "w", options={"movflags": "faststart", "movie_timescale": "1000"}) as container:
        stream = container.add_stream("libx264", 25, {"bf": "0"}, width=32, height=32)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
        media_time = round(start_seconds / stream.time_base)
    content = bytearray(path.read_bytes())
    struct.pack_into(">2i", content, content.index(b"elst") + 12, round(duration_seconds * 1000), media_time)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
@pytest.mark.parametrize("start_seconds", [0, 0.6, 1])
def test_edit_list_is_not_truncation(start_seconds, suffix, tmp_path):
    video = VideoFile(encode_edited_video(tmp_path / f"a{suffix}", start_seconds, duration_seconds=1))
    assert len(list(video)) == 25
    assert video.warnings == []


def test_truncated_file_with_edit_list_has_warning(tmp_path):
    path = encode_edited_video(tmp_path / "a.mp4", start_seconds=0.4, duration_seconds=1.6)
    os.truncate(path, path.stat().st_size * 2 // 3)
    video = VideoFile(path)
    list(video)
    assert "of the 1.6 s" in video.warnings[-1]
