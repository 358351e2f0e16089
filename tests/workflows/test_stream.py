from pathlib import Path

import pytest
from recordings import encode_frame_index

from coal_d2.io.video import VideoFile, VideoWriter
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.stream import stream_events


@pytest.fixture
def source(tmp_path):
    with VideoWriter(tmp_path / "source.mp4", 1) as writer:
        for index in range(4):
            writer.write(encode_frame_index(index), index)
    return str(tmp_path / "source.mp4")


def test_annotated_video_is_replaced_only_with_overwrite(source, tmp_path):
    video_path = tmp_path / "annotated.mp4"
    stream_events(source, print, video_path=video_path)
    with pytest.raises(CoalError, match="--overwrite"):
        stream_events(source, print, video_path=video_path)
    stream_events(source, print, video_path=video_path, overwrite=True)
    video = VideoFile(video_path)
    assert video.is_visualization
    assert len(list(video)) == 4


@pytest.mark.parametrize(
    ("name", "message"), [("source.mp4", "is the source"), ("user.mp4", "not written by"), ("a.gif", "video format")]
)
def test_invalid_video_path_is_rejected(name, message, source, tmp_path):
    (tmp_path / "user.mp4").write_bytes(Path(source).read_bytes())
    with pytest.raises(CoalError, match=message):
        stream_events(source, print, video_path=tmp_path / name, overwrite=True)


def test_annotated_video_survives_error(source, tmp_path):
    def raise_on_heartbeat(event):
        if event.to_json()["type"] == "heartbeat":
            raise RuntimeError

    with pytest.raises(RuntimeError):
        stream_events(source, raise_on_heartbeat, heartbeat_period=2, video_path=tmp_path / "annotated.mp4")
    assert len(list(VideoFile(tmp_path / "annotated.mp4"))) == 3
