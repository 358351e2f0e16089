"""Conversion of a camera's frames into one event per physical lump."""

from time import perf_counter

import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import MeasuredLump, compute_border_weight
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.mass import MassModel
from coal_d2.belt.sizing.shape import measure_shape
from coal_d2.belt.tracking.events import LumpEvent
from coal_d2.belt.tracking.keyframes import KeyframeSelector
from coal_d2.belt.tracking.tracker import Track, Tracker
from coal_d2.io.images import BitDepthConverter
from coal_d2.structures.lumps import LumpPredictor, Lumps
from coal_d2.utils.errors import CoalError

_MIN_FORWARD_SPEED = 0.01  # fields of view per second; a slower belt is stopped


class BeltStream:
    """Segments and tracks the frames of any camera, and reports each lump once.

    >>> stream = BeltStream(Segmenter.load(), Calibration.from_scale(0.8), pick_line=1500)
    >>> for event in stream.push(frame, capture_time, position=encoder_mm):
    ...     robot.send(event.to_json())

    Args:
        segmenter: maps a BGR frame to its lumps. It may be None if only `push_lumps` is used.
        calibration: maps pixels to belt units, which are millimeters. Without one, belt units are pixels.
        line: the reporting line's position, from 0 where lumps enter the field of view to 1 where they leave it.
        belt_speed: the nominal speed in m/s, if known.
        pick_line: the distance past the reporting line, in belt units, for which arrival times are computed.
        mass: the model of a lump's mass.
        correction: the sieve correction of its size.
        every_frame: segment every frame, and not only the keyframes after which the belt has advanced.

    Attributes:
        time, frame_index: the capture time and index of the latest frame.
    """

    def __init__(
        self,
        segmenter: LumpPredictor | None,
        calibration: Calibration | None = None,
        *,
        line: float = 0.6,
        belt_speed: float | None = None,
        pick_line: float | None = None,
        mass: MassModel | None = None,
        correction: Correction | None = None,
        every_frame: bool = False,
    ) -> None:
        self.segmenter = segmenter
        self.calibration = calibration or Calibration()
        self.pick_line = pick_line
        self.mass = mass or MassModel()
        self.correction = correction or Correction()
        self.every_frame = every_frame
        if belt_speed is not None and not 0 <= belt_speed < np.inf:
            raise CoalError(f"--belt-speed must be a finite speed of at least 0 m/s, got {belt_speed}")
        if belt_speed is not None and self.calibration.unit != "mm":
            raise CoalError("--belt-speed requires a scale; add --mm-per-pixel or --camera")
        if pick_line is not None and not np.isfinite(pick_line):
            raise CoalError(f"--pick-line must be a finite distance, got {pick_line}")

        self.tracker = Tracker(self.calibration, line, None if belt_speed is None else belt_speed * 1000)
        self.time = -np.inf
        self.frame_index = -1
        self._keyframe_selector = KeyframeSelector(self.calibration, line)
        self._unsegmented_frame: np.ndarray | None = None  # the latest frame, unless it was a keyframe
        self._convert_to_bgr = BitDepthConverter()

    @property
    def speed(self) -> float:
        """The magnitude of the belt's velocity, in belt units per second."""
        return float(np.hypot(*self.tracker.motion.velocity))

    @property
    def is_still(self) -> bool:
        """Whether the image has stopped changing."""
        return self._keyframe_selector.is_still(self.time)

    @property
    def forward_speed(self) -> float | None:
        """Belt units per second along the belt's direction, or None if it is stopped, reversed or unknown."""
        motion = self.tracker.motion
        if motion.direction is None:
            return None
        speed = float(motion.velocity @ motion.direction)
        if self.tracker.has_disjoint_frames:  # The velocity cannot be measured.
            speed = float(motion.nominal_speed or 0)
        return speed if speed >= _MIN_FORWARD_SPEED * motion.min_extent else None

    def compute_pick_line_distances(self, points: np.ndarray) -> np.ndarray | None:
        """Return the (N,) distances from (N, 2) belt points to the pick line, or None if its position is unknown."""
        direction = self.tracker.motion.direction
        line_position = self.tracker.line_position
        if self.pick_line is None or line_position is None or direction is None:
            return None
        return line_position + self.pick_line - points @ direction

    def push(self, frame: np.ndarray, time: float, position: float | None = None) -> list[LumpEvent]:
        """Process a frame, and return an event for each lump that has crossed the reporting line.

        Args:
            frame: an 8- or 16-bit BGR or grayscale image.
            time: its capture time in seconds, which must not decrease.
            position: the belt encoder's reading at that time, in mm. With one, every frame is segmented.
        """
        start_time = perf_counter()
        events, _ = self.step(frame, time, position)
        current_time = time + (perf_counter() - start_time)
        return [event.mark_if_late(current_time) for event in events]

    def step(
        self, frame: np.ndarray, time: float, position: float | None = None
    ) -> tuple[list[LumpEvent], Lumps | None]:
        """Like `push`, but also return the frame's lumps, or None if it was not segmented."""
        if self.segmenter is None:
            raise CoalError("BeltStream was created with segmenter=None; pass a segmenter, or call push_lumps")
        frame = self._convert_to_bgr(frame)
        is_new_frame = self._keyframe_selector.add_frame(frame, time)
        if not is_new_frame:
            self.frame_index += 1
            return [], None
        if not self.every_frame and position is None and self._keyframe_selector.can_extrapolate(self.tracker.motion):
            self._advance_frame(time)
            self._unsegmented_frame = frame.copy()  # A camera's SDK may reuse its buffer.
            return self._create_events(self.tracker.extrapolate(time)), None
        self._keyframe_selector.mark_keyframe()
        lumps = self.segmenter(frame)
        return self.push_lumps(lumps, time, position), lumps

    def push_lumps(self, lumps: Lumps, time: float, position: float | None = None) -> list[LumpEvent]:
        """Like `push`, for a frame that has already been segmented."""
        self._advance_frame(time)
        return self._create_events(self.tracker.update(self.calibration.filter_lumps(lumps), time, position))

    def finish(self) -> list[LumpEvent]:
        """Return the events of the lumps that have not reached the reporting line at the end of a recording."""
        events = []
        if self._unsegmented_frame is not None and self.segmenter is not None:
            self.frame_index -= 1  # The last frame is processed again, as a keyframe.
            events = self.push_lumps(self.segmenter(self._unsegmented_frame), self.time)
        return events + self._create_events(self.tracker.finish())

    def _advance_frame(self, time: float) -> None:
        if not self.time <= time < np.inf:
            raise CoalError(f"time must be finite and must not decrease, got {time} after {self.time}")
        self.time = time
        self.frame_index += 1
        self._unsegmented_frame = None

    def _create_events(self, tracks: list[Track]) -> list[LumpEvent]:
        if not tracks:
            return []
        pick_points = np.array([self.tracker.get_pick_point(track) for track in tracks])
        image_points = self.calibration.to_image(pick_points).tolist()
        arrival_times = self._compute_arrival_times(pick_points)
        border_axes = self._get_border_axes()
        return [
            self._create_event(track, tuple(pick), tuple(pick_px), arrival_time, border_axes)
            for track, pick, pick_px, arrival_time in zip(tracks, pick_points.tolist(), image_points, arrival_times)
        ]

    def _compute_arrival_times(self, points: np.ndarray) -> list[float | None]:
        distances = self.compute_pick_line_distances(points)
        speed = self.forward_speed
        if distances is None or not speed:
            return [None] * len(points)
        return (self.time + distances / speed).tolist()

    def _get_border_axes(self) -> tuple[int, ...]:
        """Return the axes along which the image border biases the sample toward small lumps."""
        direction = self.tracker.motion.direction
        if direction is None or self.tracker.has_disjoint_frames:
            return (0, 1)
        # Every lump passes through the field of view, so only the lateral borders matter.
        return (int(np.abs(direction).argmin()),)

    def _create_event(
        self,
        track: Track,
        pick: tuple[float, float],
        pick_px: tuple[float, float],
        arrival_time: float | None,
        border_axes: tuple[int, ...],
    ) -> LumpEvent:
        observation = track.best_observation
        geometry = observation.geometry
        crop = geometry.get_crop(observation.index)
        hull = geometry.compute_hull(observation.index)
        shift = self.tracker.motion.displacement - observation.displacement
        shape = measure_shape(crop, self.calibration, hull).translate(*shift.tolist())

        class_id = max(track.class_scores, key=track.class_scores.__getitem__)
        class_name = geometry.lumps.class_names[class_id]
        score = track.class_scores[class_id] / track.hit_count
        is_foreign = class_name in geometry.lumps.foreign_names
        weight = (
            0.0 if observation.is_truncated else compute_border_weight(crop.box, geometry.lumps.image_size, border_axes)
        )
        has_mass = self.calibration.unit == "mm" and not is_foreign
        return LumpEvent(
            id=track.id,
            frame=self.frame_index,
            time=self.time,
            lump=MeasuredLump("", class_name, score, shape, weight, is_foreign, self.time),
            size=self.correction(shape.feret_min),
            grams=self.mass.compute_grams(shape, class_name) if has_mass else None,
            pick=pick,
            pick_px=pick_px,
            clearance=geometry.compute_clearance(observation.index),
            arrival_time=arrival_time,
            observation_count=track.hit_count,
            unit=self.calibration.unit,
            hull=hull + shift,
            late=arrival_time is not None and arrival_time < self.time,
        )
