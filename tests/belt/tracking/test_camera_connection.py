"""Opening cameras: TLS against mediamtx, and local devices against a mock of OpenCV's capture."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import cv2
import numpy as np
import pytest
from certificates import create_key_pair
from service_helpers import find_free_port, require_program

from coal_d2 import CoalError
from coal_d2.belt.tracking.camera_connection import ConnectionOptions
from coal_d2.belt.tracking.sources import open_source

# The server has no publisher, so this is its answer to a client that passed TLS and authentication.
NO_STREAM_MESSAGE = "no stream at this path"


@contextmanager
def run_rtsps_server(directory, key_pair):
    port = find_free_port()
    config = {
        "rtspEncryption": "strict",
        "rtspsAddress": f"127.0.0.1:{port}",
        "rtspServerCert": str(key_pair.certificate),
        "rtspServerKey": str(key_pair.key),
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": "me", "pass": "secret", "permissions": [{"action": "read"}]}],
        "paths": {"all_others": {}},
    } | dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (directory / "mediamtx.yml").write_text(json.dumps(config))
    with subprocess.Popen([require_program("mediamtx")], cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("[RTSPS]" in line for line in server.stdout)
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield f"rtsps://me:secret@127.0.0.1:{port}/belt"
        finally:
            server.terminate()


def get_open_error(source, **options):
    with pytest.raises(CoalError) as error_info:
        open_source(source, options=ConnectionOptions(**options))
    assert "secret" not in str(error_info.value)
    return str(error_info.value)


@pytest.fixture(scope="module")
def self_signed_camera(tmp_path_factory):
    """The URL and the certificate of a camera whose certificate does not have its address."""
    directory = tmp_path_factory.mktemp("camera")
    key_pair = create_key_pair(directory, "IPC")
    with run_rtsps_server(directory, key_pair) as url:
        yield url, key_pair.certificate


def test_untrusted_certificate_is_named_as_the_cause(self_signed_camera):
    url, _ = self_signed_camera
    assert "certificate is rejected (self-signed certificate)" in get_open_error(url)


def test_self_signed_certificate_is_trusted_under_any_name(self_signed_camera):
    url, certificate = self_signed_camera
    assert NO_STREAM_MESSAGE in get_open_error(url, authority=certificate)


def test_other_certificate_of_the_same_name_is_not_trusted(self_signed_camera, tmp_path):
    url, _ = self_signed_camera
    assert "certificate is rejected" in get_open_error(url, authority=create_key_pair(tmp_path, "IPC").certificate)


def test_system_certificates_are_trusted(self_signed_camera, monkeypatch):
    url, certificate = self_signed_camera
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert NO_STREAM_MESSAGE in get_open_error(url)


def test_wrong_password_is_named_as_the_cause(self_signed_camera):
    url, certificate = self_signed_camera
    assert "rejects the user or the password" in get_open_error(url.replace("me:", "me:x"), authority=certificate)


@pytest.mark.parametrize(("address", "message"), [("127.0.0.1", NO_STREAM_MESSAGE), ("127.0.0.2", "address mismatch")])
def test_certificate_from_a_ca_must_have_the_address(tmp_path, address, message):
    authority = create_key_pair(tmp_path, "ca")
    with run_rtsps_server(tmp_path, create_key_pair(tmp_path, "camera", f"IP:{address}", authority)) as url:
        assert message in get_open_error(url, authority=authority.certificate)


def test_closed_port_is_named_as_the_cause():
    assert "Connection refused" in get_open_error(f"rtsp://me:secret@127.0.0.1:{find_free_port()}/")


class MockCapture:
    """A V4L2 device that starts at 640x480, and supports sizes up to 1280x720."""

    def __init__(self, _source, api_preference):
        assert api_preference == cv2.CAP_V4L2
        self._properties = {cv2.CAP_PROP_FRAME_WIDTH: 640, cv2.CAP_PROP_FRAME_HEIGHT: 480, cv2.CAP_PROP_FPS: 30}

    def isOpened(self):
        return True

    def set(self, key, value):
        limits = {cv2.CAP_PROP_FRAME_WIDTH: 1280, cv2.CAP_PROP_FRAME_HEIGHT: 720}
        self._properties[key] = min(value, limits.get(key, value))

    def get(self, key):
        return self._properties[key]

    def read(self):
        return True, np.zeros((self.get(cv2.CAP_PROP_FRAME_HEIGHT), self.get(cv2.CAP_PROP_FRAME_WIDTH), 3), np.uint8)

    def release(self):
        pass


@pytest.mark.parametrize(("resolution", "shape"), [(None, (480, 640, 3)), ((1280, 720), (720, 1280, 3))])
def test_device_path_is_opened_at_the_resolution(monkeypatch, resolution, shape):
    monkeypatch.setattr(cv2, "VideoCapture", MockCapture)
    source = open_source("/dev/v4l/by-id/mock", options=ConnectionOptions(resolution=resolution))
    with closing(iter(source)) as frames:
        assert next(frame for frame in frames if frame.image is not None).image.shape == shape


def test_unsupported_resolution_is_rejected(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", MockCapture)
    assert "1280x720 instead of 1920x1080" in get_open_error("/dev/v4l/by-id/mock", resolution=(1920, 1080))


@pytest.mark.skipif(sys.platform != "linux", reason="V4L2 is specific to Linux")
def test_device_errors_name_the_cause(monkeypatch):
    assert "does not exist" in get_open_error("/dev/v4l/by-id/unplugged")
    assert "not a video capture device" in get_open_error(os.devnull)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open any device
    assert "group `video`" in get_open_error(os.devnull)
