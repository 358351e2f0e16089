"""Frame sources: video files, local cameras and network streams."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import av
import cv2

from coal_d2.belt.tracking.camera_connection import (
    NETWORK_TIMEOUT,
    CameraConnectionError,
    ConnectionOptions,
    is_device,
    open_device,
    open_url,
)
from coal_d2.io.video import DEFAULT_FPS, Frame, VideoFile, convert_frame
from coal_d2.utils.errors import CoalError
from coal_d2.utils.redaction import redact_url

logger = logging.getLogger(__name__)

# All in seconds:
_RECONNECT_DELAY = 1.0
_FRAME_TIMEOUT = 0.25
_MAX_DELAY = 2.0  # A frame that appears older than this has a new clock.
_MIN_DELAY = -0.02  # A frame that beats the best latency so far by more than this is part of a backlog.

_MAX_CLOCK_DRIFT = 0.001  # seconds that a camera's clock may lose per second
_MAX_FPS = 1000  # A higher rate is the stream's time base.
_FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "h264", "hevc")  # FFmpeg synthesizes their timestamps.
_DEFAULT_OPTIONS = ConnectionOptions()

FrameGenerator = Generator[Frame, None, None]


class Source(Protocol):
    """An iterable of frames.

    Attributes:
        name: the name for log messages, without credentials.
        fps: the nominal frame rate.
        skipped_frame_count: the number of frames dropped because the consumer was too slow.
        warnings: messages about corruption and truncation.
    """

    name: str
    fps: float
    skipped_frame_count: int
    warnings: list[str]

    def __iter__(self) -> Iterator[Frame]: ...

    def get_current_time(self) -> float | None:
        """Return the current time on the frames' clock, or None for a recording."""


class LiveSource:
    """Reads a camera in a thread, reconnects as needed, and yields only the newest frame, with its Unix time.

    Args:
        name, fps: see `Source`.
        connect: opens the camera and yields its frames, timed by `time.monotonic`, until the connection is lost.
            Its generator raises `CameraConnectionError` if the camera cannot be opened.
        initial_frames: the frames of a connection that is already open, if there is one.

    Attributes:
        receive_time: when the most recently yielded frame arrived.
        connection_error: why the camera cannot be opened, or an empty string if it can.
    """

    def __init__(
        self,
        name: str,
        fps: float,
        connect: Callable[[], FrameGenerator],
        initial_frames: FrameGenerator | None = None,
    ) -> None:
        self.name = name
        self.fps = fps
        self.skipped_frame_count = 0
        self.warnings: list[str] = []
        self.receive_time = 0.0
        self.connection_error = ""

        self._connect = connect
        self._initial_frames = initial_frames
        self._pending_frame: Frame | None = None
        self._pending_receive_time = 0.0
        self._reader_error: Exception | None = None
        self._frame_available = threading.Condition()
        self._stop_event = threading.Event()
        # Read once, so that setting the system clock does not make the frame times jump.
        self._epoch_offset = time.time() - time.monotonic()

    def get_current_time(self) -> float:
        return self._epoch_offset + time.monotonic()

    def __iter__(self) -> Iterator[Frame]:
        reader = threading.Thread(target=self._run_reader, daemon=True)
        reader.start()
        last_time = 0.0
        try:
            while self._reader_error is None:
                with self._frame_available:
                    self._frame_available.wait_for(lambda: self._pending_frame is not None, _FRAME_TIMEOUT)
                    frame = self._pending_frame
                    self._pending_frame = None
                    self.receive_time = self._pending_receive_time
                if frame is None:
                    yield Frame(None, self.get_current_time())
                else:
                    last_time = max(last_time, self._epoch_offset + frame.time)
                    yield frame._replace(time=last_time)
            raise self._reader_error
        finally:
            self._stop_event.set()
            reader.join(NETWORK_TIMEOUT + 1)  # A thread that is still inside FFmpeg at exit aborts the process.

    def _run_reader(self) -> None:
        try:
            frames = self._initial_frames or self._connect()
            while True:
                try:
                    frame_count = self._forward_frames(frames)
                    if frame_count and not self._stop_event.is_set():
                        logger.warning("%s: connection lost; reconnecting", self.name)
                except CameraConnectionError as error:
                    self._record_connection_error(str(error))
                if self._stop_event.wait(_RECONNECT_DELAY):
                    return
                frames = self._connect()
        except Exception as error:  # Re-raised by the consumer, which would otherwise report a lost camera forever.
            self._reader_error = error

    def _record_connection_error(self, reason: str) -> None:
        if reason != self.connection_error:
            logger.warning("%s: cannot open the camera: %s", self.name, reason)
        self.connection_error = reason

    def _forward_frames(self, frames: FrameGenerator) -> int:
        """Hand frames to the consumer until the connection ends, and return their number."""
        frame_count = 0
        with closing(frames):
            for frame in frames:
                frame_count += 1
                self.connection_error = ""
                with self._frame_available:
                    if self._pending_frame is not None:
                        self.skipped_frame_count += 1
                    self._pending_frame = frame
                    self._pending_receive_time = self.get_current_time()
                    self._frame_available.notify()
                if self._stop_event.is_set():
                    break
        return frame_count


def open_source(source: str, wait: bool = False, options: ConnectionOptions = _DEFAULT_OPTIONS) -> Source:
    """Open a frame source. A finite clip at a URL is read like a file: every frame, to its end.

    Args:
        source: a video file, a camera index, a V4L2 device or a URL.
        wait: retry a camera that cannot be opened, instead of raising CoalError.
        options: how to open a camera.
    """
    if _is_file_source(source):
        return VideoFile(source)
    if wait:
        return open_endless_source(source, options)
    name = redact_url(source)
    connect = partial(_connect_camera, source, options)
    try:
        if is_device(source):
            capture = open_device(source, options.resolution)
            return LiveSource(name, capture.get(cv2.CAP_PROP_FPS) or DEFAULT_FPS, connect, _read_device_frames(capture))
        container = open_url(source, options.authority)
    except CameraConnectionError as error:
        raise CoalError(f"{name}: cannot open the camera: {error}") from None

    if container.duration or (container.size or 0) > 0:
        return VideoFile(name, container)
    fps = float(container.streams.best("video").guessed_rate or DEFAULT_FPS)
    if fps >= _MAX_FPS:
        fps = DEFAULT_FPS
    return LiveSource(name, fps, connect, _read_network_frames(container))


def open_endless_source(source: str, options: ConnectionOptions = _DEFAULT_OPTIONS) -> LiveSource:
    """Open a camera that is retried until it responds, or a file that loops in real time. See `open_source`."""
    name = redact_url(source)
    if _is_file_source(source):
        return LiveSource(name, DEFAULT_FPS, lambda: replay_in_real_time(_iterate_looped_video(source)))
    return LiveSource(name, DEFAULT_FPS, partial(_connect_camera, source, options))


def replay_in_real_time(frames: Iterable[Frame]) -> FrameGenerator:
    """Yield frames whose times start at 0 as a camera would: each when it is due, timed by `time.monotonic`."""
    start_time = time.monotonic()
    for frame in frames:
        time.sleep(max(0, start_time + frame.time - time.monotonic()))
        yield frame._replace(time=start_time + frame.time)


def _is_file_source(source: str) -> bool:
    """Return False for a device or a URL, and True for an existing path. Raise CoalError otherwise."""
    if is_device(source) or "://" in source:
        return False
    if not Path(source).exists():
        raise CoalError(f"{redact_url(source)}: not found; pass a video file, a camera index or a URL")
    return True


def _iterate_looped_video(path: str) -> Iterator[Frame]:
    time_offset = 0.0
    while True:
        video = VideoFile(path)
        for frame in video:
            yield frame._replace(time=time_offset + frame.time)
        time_offset += frame.time + 1 / video.fps


def _connect_camera(source: str, options: ConnectionOptions) -> FrameGenerator:
    if is_device(source):
        yield from _read_device_frames(open_device(source, options.resolution))
    else:
        yield from _read_network_frames(open_url(source, options.authority))


def _read_device_frames(capture: Any) -> FrameGenerator:
    try:
        while (image := capture.read()[1]) is not None:
            yield Frame(image, time.monotonic())
    finally:
        capture.release()


def _read_network_frames(container: Any) -> FrameGenerator:
    """Yield frames timed by the camera's timestamps, so that network jitter has no effect.

    The offset from the camera's clock to `time.monotonic` is that of the frame with the lowest latency.
    """
    with container, suppress(av.FFmpegError, OSError):
        stream = container.streams.best("video")
        stream.codec_context.thread_type = "SLICE"  # Frame threading adds one frame of latency per thread.
        has_timestamps = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS
        clock_offset = None
        previous_arrival_time = time.monotonic()
        for packet in container.demux(stream):
            arrival_time = time.monotonic()
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # The decoder recovers at the next intra frame.
                continue
            for frame in frames:
                timestamp = frame.time if has_timestamps and frame.time is not None else arrival_time
                # The latency in excess of the lowest so far. The first frame starts a new clock.
                delay = _MAX_DELAY if clock_offset is None else arrival_time - timestamp - clock_offset
                clock_offset = arrival_time - timestamp
                if delay < _MAX_DELAY:
                    max_drift = _MAX_CLOCK_DRIFT * (arrival_time - previous_arrival_time)
                    clock_offset -= max(0, delay - max_drift)
                previous_arrival_time = arrival_time
                if _MIN_DELAY < delay < _MAX_DELAY or not has_timestamps:
                    yield Frame(convert_frame(frame, stream), timestamp + clock_offset, frame.key_frame)
