"""Video reading and writing that preserve geometry and timestamps."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import av
import cv2
import numpy as np

from coal_d2.io.files import write_atomically
from coal_d2.io.images import VISUALIZATION_MARKER
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_pixels

DEFAULT_FPS = 25.0
# Any container that FFmpeg opens is read. Failure to open a file with one of these suffixes is an error.
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".m4v", ".mpg", ".mpeg", ".wmv", ".webm", ".ts", ".mts", ".m2ts")
# These demuxers render text as video, or open other files that a playlist names.
_REJECTED_FORMATS = ("tty", "bin", "xbin", "adf", "idf", "concat", "hls", "dash", "sdp")
_OUTPUT_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi"}
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "18", "bf": "0"}
_OUTPUT_TIME_BASE = Fraction(1, 90_000)
_MAX_TIMESTAMP_GAP = 3600  # seconds; a longer gap is a clock discontinuity, as in concatenated recordings
# A file is truncated if it is shorter than its declared duration by more than both tolerances.
_DURATION_TOLERANCE_SECONDS = 0.2
_DURATION_TOLERANCE_FRAMES = 3
_MIN_COMBING_RATIO = 1.15


class Frame(NamedTuple):
    """A video frame.

    Attributes:
        image: (H, W, 3) BGR, or None if a live source timed out, so that its consumer can raise an alarm.
        time: the capture time in seconds.
        has_sensor_noise: False for the inter frames of codecs such as H.264, which discard the sensor's noise.
    """

    image: np.ndarray | None
    time: float
    has_sensor_noise: bool = True


def convert_frame(frame: Any, stream: Any) -> np.ndarray:
    """Convert a PyAV frame of `stream` to BGR as a player displays it: deinterlaced, upright, with square pixels."""
    check_pixels("a frame of the video", frame.width, frame.height)
    image = frame.to_ndarray(format="bgr24")
    height, width = image.shape[:2]
    if frame.interlaced_frame or _has_combing(image):
        image = image[::2]  # The two fields show the belt at different positions.
    width = round(width * (stream.sample_aspect_ratio or 1))
    if image.shape[:2] != (height, width):
        check_pixels("a frame of the video", width, height)
        image = cv2.resize(image, (width, height))
    return np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90)))


def _has_combing(image: np.ndarray) -> bool:
    """Detect interlacing from the pixels, because recorders often drop the flag.

    In a progressive frame, adjacent rows differ less than rows that are two apart.
    """
    rows = np.ascontiguousarray(image[:, ::16, 1])
    if len(rows) < 4:
        return False
    adjacent_difference = cv2.norm(rows[:-2], rows[1:-1], cv2.NORM_L1)
    same_field_difference = cv2.norm(rows[:-2], rows[2:], cv2.NORM_L1)
    return adjacent_difference > _MIN_COMBING_RATIO * same_field_difference + rows.size


class VideoFile:
    """A single-use iterable over all frames of a recording, timed from its start.

    Args:
        path: the file, or only a display name if `container` is passed.
        container: an open PyAV container, which this object then owns.

    Attributes:
        fps: the nominal frame rate.
        is_visualization: whether `VideoWriter` marked the file as a visualization.
        warnings: messages about corruption and truncation, which are complete after iteration.
    """

    skipped_frame_count = 0

    def __init__(self, path: Path | str, container: Any = None) -> None:
        self.name = str(path)
        self.warnings: list[str] = []
        unreadable_message = f"{self.name}: not a readable image or video; copy it again, or convert it to MP4"
        with ExitStack() as stack:
            try:
                if container is None:
                    # A file object supports any file name, and the whitelist keeps FFmpeg from opening other URLs.
                    file = stack.enter_context(open(path, "rb"))
                    container = av.open(_AsciiNamedFile(file), options={"protocol_whitelist": "none"})
                self._container = stack.enter_context(container)
                self._stream = container.streams.best("video")
            except av.FFmpegError:
                raise CoalError(unreadable_message) from None
            except OSError as error:
                raise CoalError(f"{self.name}: {error.strerror}") from None
            if self._stream is None or self._stream.codec_context is None or container.format.name in _REJECTED_FORMATS:
                raise CoalError(unreadable_message)
            check_pixels(self.name, self._stream.codec_context.width, self._stream.codec_context.height)
            self._exit_stack = stack.pop_all()
        self.fps = float(self._stream.guessed_rate or self._stream.average_rate or DEFAULT_FPS)
        self.is_visualization = container.metadata.get("comment") == VISUALIZATION_MARKER

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def get_current_time(self) -> None:
        """Return None: a recording has no real-time clock, so none of its events is late."""

    def __iter__(self) -> Iterator[Frame]:
        frame_period = 1 / self.fps
        time = -frame_period
        time_origin = None
        with self:
            self._stream.codec_context.thread_type = "AUTO"
            for frame in self._decode_frames():
                has_timestamp = frame.time is not None
                if (
                    has_timestamp
                    and time_origin is not None
                    and 0 < frame.time - time_origin - time < _MAX_TIMESTAMP_GAP
                ):
                    time = frame.time - time_origin
                else:
                    time += frame_period
                    time_origin = frame.time - time if has_timestamp else None
                yield Frame(convert_frame(frame, self._stream), time, frame.key_frame)
            declared_duration = self._get_declared_duration()
        if time < 0:
            raise CoalError(f"{self.name}: has no readable frame; copy it again")
        tolerance = max(_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRAMES / self.fps)
        if time + frame_period < declared_duration - tolerance:
            self.warnings.append(
                f"{self.name}: is cut short. It ends after {time:.1f} s "
                f"of the {declared_duration:.1f} s that it states."
            )

    def _decode_frames(self) -> Iterator[Any]:
        error_count = 0
        try:
            for packet in self._container.demux(self._stream):
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames = []
                    error_count += 1
                if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                    error_count += 1
                yield from frames
        except av.FFmpegError:
            error_count += 1
        if error_count:
            self.warnings.append(
                f"{self.name}: is damaged or cut short; {error_count} of its frames were not read whole."
            )

    def _get_declared_duration(self) -> float:
        """Return the duration in the header, in seconds, or 0 if it is unknown."""
        stream = self._stream
        # FFmpeg computes an AVI's `duration` from the truncated file, so the frame count is preferred. That of an MP4
        # or a QuickTime file includes the frames that its edit list hides.
        if stream.frames and stream.average_rate and "mov" not in self._container.format.name.split(","):
            return float(stream.frames / stream.average_rate)
        if stream.duration:
            return float(stream.duration * stream.time_base)
        if len(self._container.streams) > 1:  # An audio stream may continue after the last frame.
            return 0.0
        return (self._container.duration or 0) / av.time_base


class _AsciiNamedFile:
    """A file object with an ASCII name, which FFmpeg always accepts. It keeps the suffix as a format hint."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read
        self.seek = file.seek
        self.tell = file.tell
        self.name = "video" + Path(file.name).suffix.encode("ascii", "ignore").decode()


def validate_video_suffix(path: Path) -> None:
    """Raise CoalError unless `VideoWriter` supports the container that the suffix names."""
    if path.suffix.lower() not in _OUTPUT_FORMATS:
        raise CoalError(f"{path}: unsupported video format; use a file name that ends in .mp4")


class VideoWriter:
    """A context manager that writes H.264 video. The file appears on exit, even after an exception.

    Args:
        path: the output file, whose suffix selects the container. It is not created if no frame is written.
        fps: the nominal frame rate.
        mark_as_visualization: add metadata that makes input discovery skip the file.
    """

    def __init__(self, path: Path, fps: float, mark_as_visualization: bool = False) -> None:
        validate_video_suffix(path)
        self.path = path
        self.fps = fps
        self.mark_as_visualization = mark_as_visualization
        self._exit_stack = ExitStack()
        self._stream: Any = None
        self._start_time = 0.0
        self._last_pts = -1

    def write(self, image: np.ndarray, time: float) -> None:
        """Append a BGR frame. The first frame sets the video's size.

        The frame is presented at `time`, in seconds, so a video with skipped frames still plays in real time.
        """
        if self._stream is None:
            self._open_stream(*image.shape[:2])
            self._start_time = time
        height, width = image.shape[:2]
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)  # H.264 needs even sizes.
        frame = av.VideoFrame.from_ndarray(image, "bgr24")
        frame.time_base = self._stream.codec_context.time_base
        self._last_pts = max(self._last_pts + 1, round((time - self._start_time) / frame.time_base))
        frame.pts = self._last_pts
        self._encode_frame(frame)

    def _open_stream(self, height: int, width: int) -> None:
        container_format = _OUTPUT_FORMATS[self.path.suffix.lower()]
        temporary_path = self._exit_stack.enter_context(write_atomically(self.path))
        file = self._exit_stack.enter_context(temporary_path.open("wb"))
        self._container = self._exit_stack.enter_context(av.open(file, "w", container_format))
        if self.mark_as_visualization:
            self._container.metadata["comment"] = VISUALIZATION_MARKER
        rate = Fraction(self.fps).limit_denominator(1001)  # NTSC rates have this denominator.
        self._stream = self._container.add_stream("libx264", rate, dict(_ENCODER_OPTIONS))
        codec = self._stream.codec_context
        codec.width = 2 * math.ceil(width / 2)
        codec.height = 2 * math.ceil(height / 2)
        codec.time_base = 1 / rate if container_format == "avi" else _OUTPUT_TIME_BASE

    def _encode_frame(self, frame: Any) -> None:
        """Encode and mux a frame. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            packet.duration = round(1 / self.fps / packet.time_base)
            self._container.mux(packet)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            if self._stream is not None:
                self._encode_frame(None)
