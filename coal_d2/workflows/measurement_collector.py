"""Collects the measurements of images, videos and labeled samples for `measure_sizes`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from coal_d2.belt.calibration_resolution import ResolutionValidator
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.data.dataset import Sample
from coal_d2.inference.batch import segment_files
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.images import read_header
from coal_d2.io.inputs import ImageSource, Inputs
from coal_d2.structures.lumps import Lumps
from coal_d2.utils.errors import CoalError
from coal_d2.visualization.size_overlays import OverlayGallery
from coal_d2.visualization.size_tables import SourceResult
from coal_d2.workflows.arguments import ProgressWrapper, skip_progress

MAX_OVERLAYS_PER_VIDEO = 4
_VIDEO_OVERLAY_INTERVAL = 25  # segmented frames
_MIN_LABEL_SIZE = 5  # image pixels
_MIN_PREDICTION_SIZE = 10  # network input pixels


@dataclass
class MeasurementCollector:
    """Adds inputs to a batch, and retains what the report shows of them.

    Attributes:
        batch: receives the lumps and the coverage.
        period: the length of one period in `trends`, in seconds.
        oversize: the size above which the lumps of a video are counted as oversize.
        progress: wraps the iteration over images and over video frames.
        resolution_validator: excludes the inputs that the scale is not valid for. None accepts every size.
        gallery: receives the overlays. If it is None, none is drawn.
        sources: the result of each image and video.
        trends: the statistics of each period, by video and then by start time in seconds.
        warnings: messages about the inputs, other than `failures`.
    """

    batch: Batch
    period: int = 60
    oversize: float | None = None
    progress: ProgressWrapper = skip_progress
    resolution_validator: ResolutionValidator | None = None
    gallery: OverlayGallery | None = None
    sources: list[SourceResult] = field(default_factory=list)
    trends: dict[str, dict[int, IntervalStatistics]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        """An error message for each input that could not be measured."""
        return [result.error_message for result in self.sources if result.error_message]

    def add_samples(self, samples: Sequence[tuple[Sample, tuple[str, ...]]]) -> None:
        """Measure labeled samples, each with the class names of its dataset. Their image files need not exist."""
        if self.resolution_validator is not None:
            self.resolution_validator.select_reference([sample.size for sample, _ in samples])
        crowd_count = 0
        for sample, class_names in self.progress(samples, len(samples)):
            lumps = sample.to_lumps(class_names)
            crowd_count += sum(annotation.crowd and not annotation.ignore for annotation in sample.annotations)
            result = self._add_image(lumps, str(sample.path), _MIN_LABEL_SIZE)
            if result.batch is None or self.gallery is None or self.gallery.is_full:
                continue
            if sample.content or sample.path.exists():
                try:
                    self._add_overlay(sample.read_image(), lumps, result)
                except CoalError as error:
                    self.warnings.append(f"No overlay: {error}.")
        if crowd_count:
            self.warnings.append(f"{crowd_count} labels are marked as crowds of lumps, and are left out.")

    def add_inputs(self, segmenter: Segmenter, inputs: Inputs, belt_speed: float | None = None) -> None:
        """Segment and measure images and videos. `belt_speed` is in m/s, or None to estimate it."""
        self.warnings += inputs.warnings
        for message in inputs.failures:
            path, _, _ = message.rpartition(": ")
            self.sources.append(SourceResult(path, error_message=message))
        if self.resolution_validator is not None:
            self.resolution_validator.select_reference(_read_image_sizes(inputs.images))
        self._add_images(segmenter, inputs.images)
        for video_path in inputs.videos:
            self._add_video(segmenter, video_path, belt_speed)

    def _add_images(self, segmenter: Segmenter, sources: list[ImageSource]) -> None:
        outputs = segment_files(segmenter, sources, lambda source, image, lumps: (image, lumps))
        for source, output in self.progress(outputs, len(sources)):
            if isinstance(output, CoalError):
                self.sources.append(SourceResult(str(source), error_message=str(output)))
                continue
            image, lumps = output
            result = self._add_image(lumps, str(source), _compute_min_size_px(segmenter, lumps))
            if result.batch is not None:
                self._add_foreign_overlay(image, lumps, result.source)
                self._add_overlay(image, lumps, result)

    def _add_image(self, lumps: Lumps, source: str, min_size_px: float) -> SourceResult:
        """Measure an image, or record why it is excluded."""
        batch = self.batch.create_empty()
        try:
            self._validate_resolution(lumps.image_size, source)
            batch.add_image(lumps, source, min_size_px)
        except CoalError as error:
            return self._record_source(source, lumps.image_size, None, str(error))
        return self._record_source(source, lumps.image_size, batch)

    def _validate_resolution(self, image_size: tuple[int, int], source: str) -> None:
        if self.resolution_validator is not None:
            self.resolution_validator.validate(image_size, source)

    def _record_source(
        self, source: str, image_size: tuple[int, int] | None, batch: Batch | None, error_message: str | None = None
    ) -> SourceResult:
        result = SourceResult(source, image_size, batch, len(self.batch.lumps) + 1, error_message)
        self.sources.append(result)
        if batch is not None:
            self.batch.extend(batch)
        return result

    def _add_video(self, segmenter: Segmenter, path: Path, belt_speed: float | None) -> None:
        # FFmpeg and the tracker are slow to import, and images do not need them.
        from coal_d2.belt.stream import BeltStream
        from coal_d2.belt.tracking.events import CameraAlarm, ForeignAlarm, LumpEvent
        from coal_d2.belt.tracking.health import HEALTHY_STATES
        from coal_d2.belt.tracking.monitor import BeltMonitor
        from coal_d2.io.video import VideoFile

        batch = self.batch.create_empty()
        source = str(path)
        periods = self.trends.setdefault(source, {})
        image_size = None
        error_message = None
        segmented_frame_count = 0
        overlay_count = 0
        last_foreign_frame: tuple[np.ndarray, Lumps, str, str] | None = None

        def record_frame(image: np.ndarray, time: float, lumps: Lumps | None, events: object) -> None:
            nonlocal image_size, segmented_frame_count, overlay_count, last_foreign_frame
            image_size = (image.shape[0], image.shape[1])
            self._validate_resolution(image_size, source)
            batch.frame_count += 1
            if lumps is None:
                return
            lumps = batch.calibration.filter_lumps(lumps)
            if monitor.recent_coverages:
                coverage_time, coverage = monitor.recent_coverages[-1]
                if coverage_time == time:  # the monitor measures the coverage of only some frames
                    batch.record_coverage(coverage, lumps, _compute_min_size_px(segmenter, lumps))
            details = f"at {time:.1f} s"
            if lumps.is_foreign.any():
                last_foreign_frame = (image, lumps, source, details)
            is_overlay_due = segmented_frame_count % _VIDEO_OVERLAY_INTERVAL == 0 and (len(lumps) or not overlay_count)
            if is_overlay_due and overlay_count < MAX_OVERLAYS_PER_VIDEO and self.gallery is not None:
                self.gallery.add_overlay(image, lumps, source, details)
                overlay_count += 1
            segmented_frame_count += 1

        def record_interval(start_time: float, statistics: IntervalStatistics) -> None:
            period_start = int(start_time // self.period * self.period)
            previous = periods.get(period_start, IntervalStatistics())
            periods[period_start] = IntervalStatistics.merge([previous, statistics])

        stream = BeltStream(
            segmenter, batch.calibration, belt_speed=belt_speed, mass=batch.mass_model, correction=batch.correction
        )
        monitor = BeltMonitor(stream, oversize=self.oversize, on_frame=record_frame, on_interval=record_interval)
        measured_lumps = []
        first_fault_times: dict[str, float] = {}
        try:
            with VideoFile(path) as video:
                for event in monitor.iterate_events(video, frames=self.progress(video, None)):
                    if isinstance(event, CameraAlarm) and event.state not in HEALTHY_STATES:
                        first_fault_times.setdefault(event.state, event.time)
                    elif isinstance(event, LumpEvent):
                        measured_lumps.append(event.lump)
                    elif isinstance(event, ForeignAlarm):
                        measured_lumps.append(event.detection.lump)
                        if last_foreign_frame is not None:
                            self._add_foreign_overlay(*last_foreign_frame)
                            last_foreign_frame = None
            self.warnings += video.warnings
        except CoalError as error:
            message = str(error)
            error_message = message if message.startswith(source) else f"{source}: {message}"
            measured_lumps += [event.lump for event in stream.finish()]

        for lump in measured_lumps:
            batch.add_lump(replace(lump, source=source))
        self._record_source(source, image_size, batch if batch.frame_count else None, error_message)
        if not batch.frame_count:
            del self.trends[source]
            return
        for state, time in first_fault_times.items():
            self.warnings.append(f"{source}: the image is {state} at {time:.0f} s; trend.csv shows for how long.")
        if stream.tracker.has_disjoint_frames:
            self.warnings.append(f"{source}: its frames do not overlap, so each is measured as a still image.")

    def _add_overlay(self, image: np.ndarray, lumps: Lumps, result: SourceResult) -> None:
        if self.gallery is None or result.batch is None:
            return
        lump_count = len(result.batch.lumps)
        details = "no lumps"
        if lump_count:
            details = f"ids {result.first_lump_id} to {result.first_lump_id + lump_count - 1}"
        lumps = self.batch.calibration.filter_lumps(lumps)
        self.gallery.add_overlay(image, lumps, result.source, details, result.first_lump_id)

    def _add_foreign_overlay(self, image: np.ndarray, lumps: Lumps, source: str, details: str = "") -> None:
        objects = replace(lumps[lumps.is_foreign], ground=None)
        objects = self.batch.calibration.filter_lumps(objects)
        if len(objects) and self.gallery is not None:
            self.gallery.add_foreign_overlay(image, objects, source, f"{', '.join(objects.names)} {details}".strip())


def _read_image_sizes(sources: list[ImageSource]) -> list[tuple[int, int]]:
    """Return the (height, width) of each image that has a readable header."""
    image_sizes = []
    for source in sources:
        with suppress(CoalError):  # The error is reported when the image is read.
            header = read_header(source.path)
            image_sizes.append((header.height, header.width))
    return image_sizes


def _compute_min_size_px(segmenter: Segmenter, lumps: Lumps) -> float:
    """Return the size, in image pixels, of the smallest lump that the model detects reliably."""
    scale = segmenter.spec.preprocessing.get_scale(*lumps.image_size)
    return _MIN_PREDICTION_SIZE / min(1, scale)
