"""The `stream` workflow: track the lumps of a video or camera, and report each event as it happens."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from coal_d2.belt.sizing.mass import build_mass_model
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import Event, LumpEvent
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.belt.tracking.sources import open_source
from coal_d2.io.output import stage_file, validate_output_file
from coal_d2.io.video import VideoWriter, validate_video_suffix
from coal_d2.structures.lumps import Lumps
from coal_d2.utils.errors import CoalError
from coal_d2.utils.signals import defer_interrupts
from coal_d2.visualization.overlay import draw_lump_events
from coal_d2.workflows.arguments import (
    PathLike,
    PolygonLike,
    load_calibration,
    load_correction,
    load_segmenter,
    validate_positive,
)

logger = logging.getLogger(__name__)

_COMMAND = "stream"


def stream_events(
    source: str,
    on_event: Callable[[Event], None],
    *,
    mm_per_pixel: float | None = None,
    camera: PathLike | None = None,
    outline: PolygonLike | None = None,
    direction: str | None = None,
    model: PathLike | None = None,
    backend: str = "auto",
    threshold: float | None = None,
    scale: float | None = None,
    line: float = 0.6,
    belt_speed: float | None = None,
    pick_line: float | None = None,
    every_frame: bool = False,
    heartbeat_period: float | None = None,
    statistics_period: float | None = None,
    oversize: float | None = None,
    correction: PathLike | None = None,
    density: Mapping[str, float] | None = None,
    thickness: float = 0.7,
    wait: bool = False,
    video_path: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Process a source until it ends, or until SIGINT or SIGTERM.

    Args:
        source: a video file, a camera index or a URL.
        on_event: called with each event. If it raises BrokenPipeError, the stream ends normally.
        mm_per_pixel, camera, outline, direction: see `load_calibration`.
        model, backend, threshold, scale: see `Segmenter.load`.
        line, belt_speed, pick_line, every_frame: see `BeltStream`.
        heartbeat_period, statistics_period, oversize: see `BeltMonitor`. A period of 0 disables the event.
        correction: the path of a sieve correction file.
        density: t/m3 for each class name that should not have its default.
        thickness: the ratio of a lump's thickness to its minimum Feret diameter.
        wait: retry a camera that is down at the start.
        video_path: where to write an annotated video. Every frame is then segmented.
        overwrite: whether that video may replace one from an earlier run.
    """
    if video_path is not None:
        _validate_video_path(video_path, source, overwrite)
    validate_positive(heartbeat_period or None, "--heartbeat")
    validate_positive(statistics_period or None, "--statistics")
    validate_positive(oversize, "--oversize")
    calibration = load_calibration(mm_per_pixel=mm_per_pixel, camera=camera, direction=direction, outline=outline)
    size_correction = load_correction(correction, calibration)
    if calibration.unit == "px":
        logger.warning("there is no calibration, so lengths are in pixels; add --mm-per-pixel or --camera")

    segmenter = load_segmenter(model, backend, threshold, scale, require_masks=True)
    belt_stream = BeltStream(
        segmenter,
        calibration,
        line=line,
        belt_speed=belt_speed,
        pick_line=pick_line,
        mass=build_mass_model(density or {}, segmenter.classes, thickness=thickness),
        correction=size_correction,
        every_frame=every_frame or video_path is not None,
    )
    frame_source = open_source(source, wait)
    monitor = BeltMonitor(belt_stream, heartbeat_period, statistics_period, oversize)
    with defer_interrupts() as interrupted, ExitStack() as stack, suppress(KeyboardInterrupt, BrokenPipeError):
        if video_path is not None:
            recorder = stack.enter_context(closing(_OverlayRecorder(video_path, frame_source.fps, overwrite)))
            monitor.on_frame = recorder.write_frame
        for event in stack.enter_context(closing(monitor.iterate_events(frame_source, interrupted.is_set))):
            on_event(event)

    for warning in frame_source.warnings:
        logger.warning("%s", warning)
    logger.info(
        "%d lumps in %d frames; %d frames skipped",
        monitor.lump_count,
        monitor.frame_count,
        frame_source.skipped_frame_count,
    )


def _validate_video_path(video_path: Path, source: str, overwrite: bool) -> None:
    if video_path.resolve() == Path(source).resolve():
        raise CoalError(f"{video_path}: is the source; write the annotated video elsewhere")
    validate_video_suffix(video_path)
    validate_output_file(video_path, _COMMAND, overwrite)


class _OverlayRecorder:
    """Writes the annotated video. `close` commits the frames written so far, even if the stream failed."""

    def __init__(self, path: Path, fps: float, overwrite: bool) -> None:
        self._path = path
        self._fps = fps
        self._overwrite = overwrite
        self._exit_stack = ExitStack()
        self._writer: VideoWriter | None = None

    def write_frame(self, image: np.ndarray, time: float, lumps: Lumps | None, events: list[LumpEvent]) -> None:
        if lumps is None:
            return
        if self._writer is None:  # Opened lazily, because without a frame there is no file to commit.
            temporary_path = self._exit_stack.enter_context(stage_file(self._path, _COMMAND, self._overwrite))
            writer = VideoWriter(temporary_path, self._fps, mark_as_visualization=True)
            self._writer = self._exit_stack.enter_context(writer)
        self._writer.write(draw_lump_events(image, lumps, events), time)

    def close(self) -> None:
        self._exit_stack.close()
