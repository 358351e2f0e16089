import io
from pathlib import Path

import pytest

from coal_d2.utils.redaction import RedactingStream, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:secret@cam:554/a", "rtsp://cam:554"),
        ("rtsp://me:se@cr/et#secret@cam", "rtsp://..."),
        ("http://cam/v?pwd=secret", "http://cam"),
        ("http://cam?pwd=secret", "http://cam"),
        ("rtsp://cam/password=secret", "rtsp://cam"),
        ("me:secret@cam", "cam"),
    ],
)
def test_redact_url_removes_password(url, expected):
    assert redact_url(url) == expected


def test_redact_url_keeps_existing_path(tmp_path):
    path = tmp_path / "belt@night.mp4"
    path.touch()
    assert redact_url(str(path)) == str(path)


@pytest.mark.parametrize("format_url", [str, repr, Path])
def test_stream_redacts_url_variants(format_url):
    url = "rtsp://me:se\\cret@cam/a?key=cret"
    output = io.StringIO()
    RedactingStream(output, [f"--data={url}"]).write(f"error: {format_url(url)}")
    assert "cret" not in output.getvalue()
    assert "rtsp://cam" in output.getvalue()
