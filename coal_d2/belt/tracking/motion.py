"""The belt's displacement and velocity, from the lumps on it and an optional encoder."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from coal_d2.belt.tracking.box_matching import BoxMatcher
from coal_d2.structures.boxes import compute_box_area

_MAX_BOXES = 60  # Only the largest boxes of a frame are matched.
_MAX_STEPS = 8
_MIN_STEADY_STEPS = 3
_MEDIAN_STEP_COUNT = 5
_MAX_BELT_SPEED = 15_000  # mm/s
_MAX_BELT_ACCELERATION = 5000  # mm/s^2
# Frames overlap if at least this fraction of their lumps is reidentified, out of at least this many.
_MIN_REIDENTIFIED_FRACTION = 0.12
_MIN_COMPARED_LUMPS = 20
_OVERLAP_DECAY_PER_LUMP = 0.9995  # slow, so that a few bad frames are not mistaken for a change of camera
# Fractions of the shorter side of the field of view:
_MAX_VERIFIABLE_SHIFT = 0.7  # After a longer shift, the frames overlap too little to measure it.
_MIN_DIRECTION_DISTANCE = 0.05
_MIN_ENCODER_SIGN_DISTANCE = 0.03


class _FrameRecord(NamedTuple):
    boxes: np.ndarray
    time: float
    encoder_position: float | None


class _Step(NamedTuple):
    shift: np.ndarray
    duration: float


class BeltMotion:
    """Estimates the belt's motion in belt units: millimeters, or pixels without a calibration.

    Args:
        field_of_view: (4,) XYXY box of the region that the camera sees.
        direction: (2,) unit vector of the belt's motion, or None to estimate it.
        speed: the nominal speed in belt units per second, if known. It is a prior; a stop is still detected.

    Attributes:
        displacement: (2,) total shift since the first frame. The array is replaced, and never modified in place.
        velocity: (2,) belt units per second.
        min_extent: the shorter side of the field of view.
        max_box_side: the longest box side in the latest segmented frame.
        last_measurement_time: when the lumps or the encoder last confirmed the velocity.
    """

    def __init__(
        self, field_of_view: np.ndarray, direction: np.ndarray | None = None, speed: float | None = None
    ) -> None:
        self.field_of_view = field_of_view
        self.direction = direction
        self.nominal_speed = speed
        self.min_extent = float((field_of_view[2:] - field_of_view[:2]).min())
        self.displacement = np.zeros(2)
        self.velocity = np.zeros(2) if direction is None else direction * (speed or 0)
        self.max_box_side = 0.0
        self.last_measurement_time = -math.inf

        self._has_explicit_direction = direction is not None
        self._keyframe_displacement = self.displacement  # without extrapolation
        self._steps: deque[_Step] = deque(maxlen=_MAX_STEPS)
        self._previous_frame: _FrameRecord | None = None
        self._previous_interval = math.inf
        self._encoder_correlation = 0.0  # positive if the encoder counts up as the belt moves forward
        self._uses_encoder = False
        self._compared_count = 0.0
        self._reidentified_count = 0.0

    @property
    def is_steady(self) -> bool:
        """Whether the velocity is well established from the images, and the latest keyframe confirmed it."""
        if self._previous_frame is None or self.last_measurement_time != self._previous_frame.time:
            return False
        return len(self._steps) >= _MIN_STEADY_STEPS and bool(self.has_frame_overlap()) and not self._uses_encoder

    def compute_extent(self, direction: np.ndarray) -> float:
        """Return the length of the field of view along a (2,) unit vector."""
        return float(np.abs(direction) @ (self.field_of_view[2:] - self.field_of_view[:2]))

    def has_frame_overlap(self, min_lump_count: float = _MIN_COMPARED_LUMPS) -> bool | None:
        """Return whether consecutive frames show the same lumps, or None until `min_lump_count` were compared.

        An encoder locates each frame on the belt, so with one the result is True even for disjoint frames.
        """
        if self._uses_encoder:
            return True
        if self._compared_count < min_lump_count:
            return None
        return self._reidentified_count >= _MIN_REIDENTIFIED_FRACTION * self._compared_count

    def update(self, boxes: np.ndarray, time: float, encoder_position: float | None = None) -> None:
        """Measure the shift since the previous keyframe.

        Args:
            boxes: (N, 4) XYXY boxes of the frame's lumps, in belt units.
            time: the capture time in seconds.
            encoder_position: the encoder's reading in mm. It overrides the images once they have confirmed its sign.
        """
        self.displacement = self._keyframe_displacement
        self.max_box_side = float((boxes[:, 2:] - boxes[:, :2]).max(initial=0))
        if len(boxes) > _MAX_BOXES:
            boxes = boxes[np.argsort(-compute_box_area(boxes))[:_MAX_BOXES]]
        previous_frame = self._previous_frame
        self._previous_frame = _FrameRecord(boxes, time, encoder_position)
        if previous_frame is None:
            return

        interval = time - previous_frame.time
        is_regular_interval = interval < 3 * self._previous_interval
        self._previous_interval = interval
        encoder_step = self._compute_encoder_step(encoder_position, previous_frame.encoder_position, interval)
        expected_shift = self._predict_shift(encoder_step, interval)
        if self._should_trust_encoder(encoder_step):
            self._uses_encoder = True
            shift = expected_shift
            is_measured = True
        else:
            matcher = BoxMatcher(previous_frame.boxes, boxes, self.field_of_view)
            has_prior = bool(self._steps or self.nominal_speed)
            shift, is_measured, reidentified_count = matcher.estimate_shift(expected_shift, self.direction, has_prior)
            is_verifiable = math.hypot(*expected_shift) < _MAX_VERIFIABLE_SHIFT * self.min_extent
            # A gap in the frames is no evidence about whether they usually overlap.
            if not self._steps or is_verifiable or is_regular_interval:
                self._record_overlap(min(len(previous_frame.boxes), len(boxes)), reidentified_count)
            if self.has_frame_overlap() is False:  # Any match was by chance.
                return

        self.displacement = self.displacement + shift
        self._keyframe_displacement = self.displacement
        if is_measured and interval > 0:
            self._update_velocity(_Step(shift, interval))
            self.last_measurement_time = time
        if not self._has_explicit_direction:
            self._update_direction()
        if is_measured and encoder_step is not None and self.direction is not None:
            self._encoder_correlation += encoder_step * float(shift @ self.direction)

    def extrapolate(self, time: float) -> None:
        """Advance `displacement` to `time` at the current velocity, until the next `update` measures it."""
        self.displacement = self._keyframe_displacement + self.velocity * (time - self.last_measurement_time)

    @property
    def _is_encoder_sign_known(self) -> bool:
        return abs(self._encoder_correlation) > (_MIN_ENCODER_SIGN_DISTANCE * self.min_extent) ** 2

    def _compute_encoder_step(
        self, position: float | None, previous_position: float | None, interval: float
    ) -> float | None:
        """Return the change in the reading, or None if it is missing or implausible, as after a wrap or a reset."""
        if position is None or previous_position is None:
            return None
        step = position - previous_position
        if not np.isfinite(step):
            return None
        if not (self._steps and self._is_encoder_sign_known and self.direction is not None):
            return step if abs(step) <= _MAX_BELT_SPEED * interval else None
        expected_step = float(self.velocity @ self.direction) * interval * np.sign(self._encoder_correlation)
        tolerance = 0.05 * self.min_extent + 0.5 * abs(expected_step) + _MAX_BELT_ACCELERATION * interval**2 / 2
        return step if abs(step - expected_step) <= tolerance else None

    def _predict_shift(self, encoder_step: float | None, interval: float) -> np.ndarray:
        if encoder_step is None or self.direction is None:
            return self.velocity * interval
        if self._is_encoder_sign_known:
            return self.direction * (encoder_step * np.sign(self._encoder_correlation))
        return self.direction * abs(encoder_step)

    def _should_trust_encoder(self, encoder_step: float | None) -> bool:
        if encoder_step is None or not self._has_explicit_direction:
            return False
        return self._is_encoder_sign_known or abs(encoder_step) > _MAX_VERIFIABLE_SHIFT * self.min_extent

    def _update_velocity(self, new_step: _Step) -> None:
        """Set the velocity to the total shift over the total duration of the recent steps of near-median length.

        Summing averages out timestamps that a recorder has rounded. Rejecting outliers removes the step over a frame
        that was dropped without a gap in the timestamps, and the steps from before a stop.
        """
        self._steps.append(new_step)
        lengths = [math.hypot(*step.shift) for step in self._steps]
        recent_lengths = sorted(lengths[-_MEDIAN_STEP_COUNT:])
        median_length = recent_lengths[(len(recent_lengths) - 1) // 2]
        tolerance = 0.3 * median_length + self.min_extent / 400
        inliers = [step for step, length in zip(self._steps, lengths) if abs(length - median_length) <= tolerance]
        self.velocity = sum(step.shift for step in inliers) / sum(step.duration for step in inliers)

    def _update_direction(self) -> None:
        distance = float(np.hypot(*self.displacement))
        if distance > _MIN_DIRECTION_DISTANCE * self.min_extent:
            if self.direction is not None and self.direction @ self.displacement < 0:
                self._encoder_correlation = -self._encoder_correlation
            self.direction = self.displacement / distance

    def _record_overlap(self, compared_count: int, reidentified_count: int) -> None:
        decay = _OVERLAP_DECAY_PER_LUMP**compared_count
        self._compared_count = self._compared_count * decay + compared_count
        self._reidentified_count = self._reidentified_count * decay + reidentified_count
