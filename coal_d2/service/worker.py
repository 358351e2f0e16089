"""A camera's worker process. It runs the same pipeline as `stream`, and sends the results to the service."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import cv2
import numpy as np

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.background import BackgroundModel
from coal_d2.belt.tracking.camera_connection import ConnectionOptions
from coal_d2.belt.tracking.events import CameraAlarm, Event, ForeignAlarm, LumpEvent, OversizeAlarm
from coal_d2.belt.tracking.health import HEALTHY_STATES, CameraHealth
from coal_d2.belt.tracking.monitor import INTERVAL_SECONDS, BeltMonitor
from coal_d2.belt.tracking.sorter import Nozzles, Sorter
from coal_d2.belt.tracking.sources import LiveSource, open_endless_source
from coal_d2.inference.segmenter import Segmenter
from coal_d2.processing.preprocessing import resize_image
from coal_d2.service.config.camera import SIMULATED_SOURCE_PREFIX, CameraConfig, SorterConfig
from coal_d2.service.demo import open_simulated_camera
from coal_d2.service.messages import (
    BackgroundUpdate,
    DetectionKind,
    DetectionReport,
    FrameRequests,
    FrameToSave,
    IntervalReport,
    PickReport,
    PreviewFrame,
    StateUpdate,
    WorkerFailed,
    WorkerSpec,
)
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.overlay import draw_lumps
from coal_d2.utils.errors import CoalError
from coal_d2.utils.imports import import_custom_modules
from coal_d2.utils.signals import defer_interrupts

_PREVIEW_PERIOD_SECONDS = 0.2
_IDLE_PREVIEW_PERIOD_SECONDS = 4.0  # while no client requests previews
_SNAPSHOT_PERIOD_SECONDS = 1.0
_SAVE_PERIOD_SECONDS = 1.0
_BACKGROUND_PERIOD_SECONDS = 60.0
_MAX_SPEED_AGE_SECONDS = 10.0
_MAX_PREVIEW_SIDE = 960  # pixels
_PREVIEW_JPEG_QUALITY = 80
_SAVED_JPEG_QUALITY = 97
_HIGHLIGHT_COLOR_BGR = (40, 40, 255)
_MAX_REASON_LENGTH = 500


def load_segmenter(camera: CameraConfig, thread_count: int) -> Segmenter:
    """Load the model that a camera's config names. This is the default `ModelLoader`."""
    segmenter = Segmenter.load(
        camera.model, camera.backend, threshold=camera.threshold, scale=camera.scale, threads=thread_count
    )
    segmenter.require_masks(camera.model)
    return segmenter


def run_worker(spec: WorkerSpec, pipe: Connection, frame_requests: FrameRequests) -> None:
    """Measure a camera until SIGTERM, an error, or the service's end of `pipe` is closed."""
    cv2.setNumThreads(spec.thread_count)
    with defer_interrupts() as stop_event, suppress(BrokenPipeError, KeyboardInterrupt):
        try:
            import_custom_modules(spec.custom_modules)
            _Worker(spec, pipe.send, frame_requests).run(stop_event.is_set)
        except BrokenPipeError:
            raise
        except Exception as error:
            pipe.send(WorkerFailed(_describe_error(error, spec.camera)))


def _describe_error(error: Exception, camera: CameraConfig) -> str:
    """Return the error's message without the camera's URL, which may contain a password."""
    reason = str(error) if isinstance(error, CoalError) else f"{type(error).__name__}: {error}"
    source = camera.source.get_secret_value()
    if "://" in source:
        reason = reason.replace(source, "the camera")
    return reason[:_MAX_REASON_LENGTH]


def _open_source(camera: CameraConfig) -> LiveSource:
    source = camera.source.get_secret_value()
    if source.startswith(SIMULATED_SOURCE_PREFIX):
        return open_simulated_camera(source.removeprefix(SIMULATED_SOURCE_PREFIX))
    return open_endless_source(source, ConnectionOptions(camera.authority, camera.resolution))


def _build_sorter(config: SorterConfig) -> Sorter:
    nozzles = None
    if config.nozzles:
        nozzles = Nozzles(config.nozzles.count, config.nozzles.first_mm, config.nozzles.pitch_mm)
    return Sorter(config.classes, config.min_size_mm, config.max_size_mm, config.latency_ms / 1000, nozzles)


def _drop_scaled_fields(statistics: IntervalStatistics) -> IntervalStatistics:
    histogram = np.zeros_like(statistics.histogram)
    return replace(statistics, tonnes=0, distance=0, fines_tonnes=0, min_resolved_size=0, histogram=histogram)


def _encode_jpeg(image: np.ndarray, quality: int) -> bytes:
    _, buffer = cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))
    return buffer.tobytes()


def _encode_preview(image: np.ndarray) -> bytes:
    scale = min(1, _MAX_PREVIEW_SIDE / max(image.shape))
    return _encode_jpeg(resize_image(image, scale), _PREVIEW_JPEG_QUALITY)


class _RateLimiter:
    """Allows one action per period for each key."""

    def __init__(self) -> None:
        self._last_times: dict[str, float] = {}

    def try_acquire(self, key: str, period_seconds: float) -> bool:
        now = time.monotonic()
        if now - self._last_times.get(key, -math.inf) < period_seconds:
            return False
        self._last_times[key] = now
        return True

    def reset(self, key: str) -> None:
        self._last_times.pop(key, None)


class _Worker:
    """Translates a `BeltMonitor`'s events and callbacks into messages."""

    def __init__(self, spec: WorkerSpec, send: Callable[[object], None], frame_requests: FrameRequests) -> None:
        camera = spec.camera
        self._send = send
        self._frame_requests = frame_requests
        self._calibration = spec.calibration
        self._has_scale = spec.calibration.unit == "mm"
        self._sorter = _build_sorter(camera.sorter) if camera.sorter else None
        self._stream = BeltStream(
            spec.load_model(camera, spec.thread_count),
            spec.calibration,
            line=camera.line,
            belt_speed=camera.belt_speed_m_s if self._has_scale else None,
            pick_line=camera.sorter.distance_mm if camera.sorter else None,
            mass=spec.mass_model,
            correction=spec.correction,
        )
        background_model = BackgroundModel.from_bytes(spec.background_model) if spec.background_model else None
        self._health = CameraHealth(camera.checks, background_model)
        self._monitor = BeltMonitor(
            self._stream,
            oversize=camera.oversize_mm if self._has_scale else None,
            on_frame=self._on_frame,
            on_interval=self._on_interval,
            health=self._health,
        )
        self._source = _open_source(camera)
        self._source.name = camera.name
        self._rate_limiter = _RateLimiter()
        self._last_snapshot_sizes: dict[str, float] = {}
        self._saved_frame_count = frame_requests.save_count
        # Events precede the frame callback, which supplies the image for their snapshots.
        self._pending_detections: list[tuple[DetectionKind, LumpEvent]] = []
        self._has_processed_frame = False

    def run(self, should_stop: Callable[[], bool]) -> None:
        with closing(self._monitor.iterate_events(self._source, should_stop)) as events:
            for event in events:
                self._on_event(event)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, CameraAlarm):
            self._rate_limiter.reset("preview")  # the next preview is the alarm's snapshot
            self._send_state()
        elif isinstance(event, OversizeAlarm):
            self._pending_detections.append(("oversize", event.lump))
        elif isinstance(event, ForeignAlarm):
            self._pending_detections.append(("foreign", event.detection))
            self._send_pick(event.detection)
        elif isinstance(event, LumpEvent):
            self._send_pick(event)

    def _send_state(self) -> None:
        state = self._health.state
        self._send(StateUpdate(state, self._source.connection_error if state == "lost" else ""))

    def _send_pick(self, event: LumpEvent) -> None:
        if self._sorter is None:
            return
        pick = self._sorter.create_pick(event, self._stream)
        if pick is not None:
            offset = self._get_clock_offset()
            self._send(PickReport(replace(pick, time=pick.time + offset), self._source.receive_time + offset))

    def _get_clock_offset(self) -> float:
        """Return the seconds to add to the source's monotonic clock to obtain Unix time."""
        return time.time() - self._source.get_current_time()

    def _on_interval(self, start_time: float, statistics: IntervalStatistics) -> None:
        if self._has_processed_frame or self._health.state == "lost":
            self._send_state()
        if not self._has_scale:  # the history must not mix pixels with millimeters
            statistics = _drop_scaled_fields(statistics)
        tracker = self._stream.tracker
        report = IntervalReport(
            time=start_time + self._get_clock_offset() + INTERVAL_SECONDS / 2,
            statistics=statistics,
            speed_m_s=self._monitor.belt_speed / 1000,
            is_speed_recent=self._stream.time - tracker.motion.last_measurement_time < _MAX_SPEED_AGE_SECONDS,
            frames_overlap=not tracker.has_disjoint_frames,
            measured_frame_count=self._monitor.frame_count,
            skipped_frame_count=self._source.skipped_frame_count,
        )
        self._send(report)
        self._send_background_model()

    def _send_background_model(self) -> None:
        background_model = self._health.fault_detector.background
        if background_model is None or self._health.state not in HEALTHY_STATES:
            return
        if self._rate_limiter.try_acquire("background", _BACKGROUND_PERIOD_SECONDS):
            self._send(BackgroundUpdate(background_model.to_bytes()))

    def _on_frame(self, image: np.ndarray, _time: float, lumps: Lumps | None, _events: list[LumpEvent]) -> None:
        if not self._has_processed_frame:
            self._has_processed_frame = True
            self._send_state()
        for kind, event in self._pending_detections:
            self._send_detection(kind, event, image)
        self._pending_detections.clear()
        if lumps is not None:
            self._send_preview(image, lumps)
        is_save_requested = self._saved_frame_count < self._frame_requests.save_count
        if is_save_requested and self._rate_limiter.try_acquire("save", _SAVE_PERIOD_SECONDS):
            self._saved_frame_count += 1
            self._send(FrameToSave(_encode_jpeg(image, _SAVED_JPEG_QUALITY)))

    def _send_preview(self, image: np.ndarray, lumps: Lumps) -> None:
        is_requested = time.time() < self._frame_requests.preview_until
        period_seconds = _PREVIEW_PERIOD_SECONDS if is_requested else _IDLE_PREVIEW_PERIOD_SECONDS
        if self._rate_limiter.try_acquire("preview", period_seconds):
            overlay = draw_lumps(image, self._calibration.filter_lumps(lumps), captions=False)
            self._send(PreviewFrame(_encode_preview(overlay), lumps.image_size))

    def _send_detection(self, kind: DetectionKind, event: LumpEvent, image: np.ndarray) -> None:
        if kind == "foreign":
            subtype = event.lump.class_name
            size = event.lump.shape.feret_max
            message = f"Foreign object: {subtype}, {size:.0f} {event.unit} long."
        else:
            subtype = ""
            size = event.size
            message = f"Oversize lump of {size:.0f} {event.unit}."

        # Snapshots are rate limited, so that a burst of detections does not delay the next frames.
        key = f"{kind} {subtype}"
        snapshot = None
        if self._rate_limiter.try_acquire(key, _SNAPSHOT_PERIOD_SECONDS) or size > self._last_snapshot_sizes[key]:
            self._last_snapshot_sizes[key] = size
            snapshot = self._render_snapshot(event, image)
        self._send(DetectionReport(kind, subtype, size, message, snapshot))

    def _render_snapshot(self, event: LumpEvent, image: np.ndarray) -> bytes:
        snapshot = image.copy()
        polygon = self._calibration.to_image(event.hull).round().astype(np.int32)
        line_width = max(3, max(image.shape) // 250)
        cv2.polylines(snapshot, [polygon], True, _HIGHLIGHT_COLOR_BGR, line_width, cv2.LINE_AA)
        return _encode_preview(snapshot)
