"""Selection of the keyframes, which are the frames that the model segments.

A lump stays in view for many frames and moves in a straight line. A frame is therefore segmented only after the belt
has advanced, and between keyframes the tracks are extrapolated at the belt's velocity.
"""

import cv2
import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.tracking.motion import BeltMotion
from coal_d2.processing.preprocessing import resize_image

_THUMBNAIL_SCALE = 1 / 8
_MAX_DUPLICATE_DURATION = 0.55  # seconds; an image that persists for longer shows a stopped belt
_MAX_DUPLICATE_DIFFERENCE = 5  # gray levels in the thumbnail; re-encoding a frame changes it by less
_MAX_KEYFRAME_INTERVAL = 0.5  # seconds
# The distance between keyframes, as a fraction of the distance from the entry to the reporting line, is interpolated
# by frame area. Small frames are cheap, so each lump gets three keyframes before the line. In large ones it gets one
# or two.
_FRAME_AREAS = (500_000, 2_000_000)
_STEP_FRACTIONS = (1 / 3, 3 / 4)
# A fraction of the field of view. A belt that is half of this from its predicted position forces a keyframe.
_PROBE_OFFSET = 0.02
_MAX_ERROR_RATIO = 0.98
_SAMPLE_GRID = np.mgrid[0.1:0.9:28j, 0.1:0.9:28j].reshape(2, -1).T  # (784, 2) fractions of a region


class KeyframeSelector:
    """Decides which frames are duplicates, which are keyframes, and which can be extrapolated.

    Args:
        calibration: maps belt units to image pixels.
        line: the reporting line's position, as a fraction of the field of view.
    """

    def __init__(self, calibration: Calibration, line: float) -> None:
        self.calibration = calibration
        self.line = line
        self._thumbnail: np.ndarray | None = None  # of the latest frame that differed from its predecessor
        self._keyframe_thumbnail: np.ndarray | None = None
        self._last_change_time = -np.inf
        self._time = -np.inf
        self._frame_interval = np.inf
        self._frame_size = (0, 0)

    def is_still(self, time: float) -> bool:
        """Return whether the image has stopped changing as of `time`."""
        return time - self._last_change_time >= _MAX_DUPLICATE_DURATION

    def add_frame(self, frame: np.ndarray, time: float) -> bool:
        """Record a frame. Return False if it is a duplicate, which recorders insert to fill a higher frame rate."""
        thumbnail = resize_image(frame, _THUMBNAIL_SCALE)
        if (
            self._thumbnail is None
            or self._thumbnail.shape != thumbnail.shape
            or cv2.norm(thumbnail, self._thumbnail, cv2.NORM_INF) > _MAX_DUPLICATE_DIFFERENCE
        ):
            self._thumbnail = thumbnail
            self._last_change_time = time
        elif 0 <= time - self._last_change_time < _MAX_DUPLICATE_DURATION:
            return False
        self._frame_interval = time - self._time
        self._time = time
        self._frame_size = frame.shape[:2]
        return True

    def mark_keyframe(self) -> None:
        """Record that the latest frame is segmented."""
        self._keyframe_thumbnail = self._thumbnail

    def can_extrapolate(self, motion: BeltMotion) -> bool:
        """Return whether the keyframe can wait for the next frame, and the belt is at its predicted position."""
        if self._keyframe_thumbnail is None or motion.direction is None or not motion.is_steady:
            return False
        extent = motion.compute_extent(motion.direction)
        line_distance = self.line * extent
        # A lump must be completely visible in a keyframe before its center reaches the line.
        visible_distance = min(line_distance, extent - motion.max_box_side) - motion.max_box_side / 2
        step_fraction = np.interp(np.prod(self._frame_size), _FRAME_AREAS, _STEP_FRACTIONS)
        max_distance = min(visible_distance, line_distance * step_fraction)

        elapsed = self._time - motion.last_measurement_time
        next_elapsed = elapsed + self._frame_interval
        next_distance = next_elapsed * np.hypot(*motion.velocity)
        if not (elapsed > 0 and next_elapsed <= _MAX_KEYFRAME_INTERVAL and next_distance <= max_distance):
            return False
        offset = _PROBE_OFFSET * extent * motion.direction
        return self._verify_shift(motion.velocity * elapsed, offset, motion.field_of_view)

    def _verify_shift(self, shift: np.ndarray, offset: np.ndarray, field_of_view: np.ndarray) -> bool:
        """Return whether the latest frame matches the keyframe better at `shift` than at `shift +/- offset`."""
        assert self._keyframe_thumbnail is not None
        assert self._thumbnail is not None
        if self._keyframe_thumbnail.shape != self._thumbnail.shape:
            return False
        min_corner = field_of_view[:2] + np.maximum(-shift, 0)
        max_corner = field_of_view[2:] - np.maximum(shift, 0)
        shifts = np.array([np.zeros(2), shift, shift - offset, shift + offset])
        belt_points = min_corner + _SAMPLE_GRID * (max_corner - min_corner) + shifts[:, None]
        scale_xy = np.divide(self._thumbnail.shape[:2], self._frame_size)[::-1]
        points = self.calibration.to_image(belt_points) * scale_xy - 0.5
        points = points.astype(np.float32).reshape(len(shifts), -1, 2)

        keyframe_samples = _sample_pixels(self._keyframe_thumbnail, points[:1])
        samples = _sample_pixels(self._thumbnail, points[1:])
        error, *offset_errors = np.abs(samples - keyframe_samples).mean(1).tolist()
        return error < _MAX_ERROR_RATIO * min(offset_errors)


def _sample_pixels(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample an (H, W, C) image bilinearly at (N, K, 2) XY points, and return (N, K * C) floats."""
    return cv2.remap(image, points, None, cv2.INTER_LINEAR).reshape(len(points), -1).astype(np.float32)
