"""Opening network cameras and local devices, with errors that name the cause and never a password."""

import errno
import os
import re
import socket
import ssl
import sys
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import av
import cv2

NETWORK_TIMEOUT = 5.0  # seconds

# TCP loses no packets. Frames that arrive while FFmpeg probes the stream become a backlog, so the probe is short.
_NETWORK_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000", "fpsprobesize": "0"}
_DEFAULT_TLS_PORTS = {"rtsps": 322, "https": 443, "rtmps": 443}
_V4L2_PATH_PATTERN = re.compile(r"/dev/(video\d+|v4l/.+)")
_REASON_BY_ERROR_TYPE = {
    av.HTTPUnauthorizedError: "it rejects the user or the password; check them",
    av.HTTPForbiddenError: "it denies this user access to the stream; check the user's permissions",
    av.HTTPNotFoundError: "it has no stream at this path; check the URL",
    av.ProtocolNotFoundError: "the URL's scheme is not supported; use rtsp, rtsps, http or https",
    av.InvalidDataError: "it does not answer with video; check the URL's scheme, port and path",
    av.ExitError: f"it does not answer within {NETWORK_TIMEOUT:g} s; check its power and address",
}
_TRUST_ADVICE = (
    "to trust it, name its certificate or its CA's in `authority` in the plant file, or in the variable SSL_CERT_FILE"
)


class ConnectionOptions(NamedTuple):
    """How to open a camera.

    Attributes:
        authority: a PEM file with the certificates to trust for a TLS URL, or None for those of the system.
        resolution: the (width, height) to request from a local device, or None for OpenCV's default.
    """

    authority: Path | None = None
    resolution: tuple[int, int] | None = None


class CameraConnectionError(Exception):
    """A camera cannot be opened now. The message is the cause and the fix."""


def is_device(source: str) -> bool:
    """Return whether `source` is a camera index or the path of a V4L2 device, which may be unplugged."""
    if "://" in source:
        return False
    return source.isdecimal() or bool(_V4L2_PATH_PATTERN.fullmatch(source)) or Path(source).is_char_device()


def is_tls_url(source: str) -> bool:
    return source.partition("://")[0] in _DEFAULT_TLS_PORTS


def open_device(source: str, resolution: tuple[int, int] | None) -> Any:
    """Return an open `cv2.VideoCapture` of a camera index or a device path."""
    capture = cv2.VideoCapture(int(source)) if source.isdecimal() else cv2.VideoCapture(source, cv2.CAP_V4L2)
    if not capture.isOpened():
        raise CameraConnectionError(_describe_device_error(source))
    if resolution is None:
        return capture

    # Uncompressed HD frames exceed USB 2's bandwidth at the full frame rate. A device without MJPEG ignores this.
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    width, height = resolution
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
    # A driver substitutes the nearest size that it supports, for which the camera's scale would be wrong.
    actual_width = round(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
    actual_height = round(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    if (actual_width, actual_height) != (width, height):
        capture.release()
        raise CameraConnectionError(
            f"it delivers {actual_width}x{actual_height} instead of {width}x{height}; set a resolution that it supports"
        )
    return capture


def _describe_device_error(source: str) -> str:
    """Return why OpenCV, which reports no cause, could not open a device."""
    if sys.platform == "linux":
        path = f"/dev/video{int(source)}" if source.isdecimal() else source
        if not os.path.exists(path):
            return f"{path} does not exist; check the camera's cable"
        if not os.access(path, os.R_OK | os.W_OK):
            return f"this user has no permission to open {path}; add the user to the group `video`"
    return "it is not a video capture device, or another program is using it"


def open_url(url: str, authority: Path | None) -> Any:
    """Return a PyAV container that has a video stream. `authority` is as in `ConnectionOptions`."""
    options = dict(_NETWORK_OPTIONS)
    # PyAV's own TLS library looks for the system's certificates at a path that only some distributions have.
    ca_file = str(authority) if authority else ssl.get_default_verify_paths().cafile
    if ca_file:
        options["ca_file"] = ca_file
    try:
        try:
            container = av.open(url, options=options, timeout=NETWORK_TIMEOUT)
        except OSError as error:
            if error.errno != errno.EIO or not is_tls_url(url):  # FFmpeg reports every TLS failure as EIO.
                raise
            options["verifyhost"] = _fetch_certificate_name(url, ca_file)
            container = av.open(url, options=options, timeout=NETWORK_TIMEOUT)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise CameraConnectionError(_describe_error(error)) from None  # FFmpeg's message quotes the password.
    if not container.streams.video:
        container.close()
        raise CameraConnectionError("its stream has no video; check the URL's path")
    return container


def _fetch_certificate_name(url: str, ca_file: str | None) -> str:
    """Return the name to expect in the camera's certificate, or raise the `ssl.SSLError` that explains its rejection.

    A camera's self-signed certificate seldom has the camera's address. If that very certificate is trusted, it
    identifies the camera under any name.
    """
    certificate = _fetch_certificate(url, ca_file, check_hostname=False)
    if certificate["issuer"] != certificate["subject"]:
        _fetch_certificate(url, ca_file, check_hostname=True)
        return urlsplit(url).hostname or ""
    names = [name for kind, name in certificate.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]
    names += [name for attributes in certificate["subject"] for key, name in attributes if key == "commonName"]
    return names[0] if names else ""


def _fetch_certificate(url: str, ca_file: str | None, check_hostname: bool) -> Any:
    parts = urlsplit(url)
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg does not make these checks.
    context.check_hostname = check_hostname
    address = (parts.hostname, parts.port or _DEFAULT_TLS_PORTS[parts.scheme])
    with (
        socket.create_connection(address, NETWORK_TIMEOUT) as connection,
        context.wrap_socket(connection, server_hostname=parts.hostname) as tls_connection,
    ):
        return tls_connection.getpeercert()


def _describe_error(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is rejected ({error.verify_message.rstrip('.')}); {_TRUST_ADVICE}"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed ({error.reason}); check the URL's scheme and port"
    for error_type, reason in _REASON_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            return reason
    cause = getattr(error, "strerror", None) or type(error).__name__
    return f"it does not answer ({cause}); check its power and address"
