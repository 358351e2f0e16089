"""The camera's state: whether its frames can be measured, and which fault it has if not."""

import zlib
from collections import deque
from collections.abc import Collection
from typing import Literal, get_args

import cv2
import numpy as np

from coal_d2.belt.tracking.background import CHECK_PERIOD, BackgroundModel, ImageFault, ImageFaultDetector
from coal_d2.belt.tracking.motion import BeltMotion
from coal_d2.io.video import Frame
from coal_d2.structures.lumps import Lumps

CameraState = Literal["ok", "still", "dark", "frozen", "lost", "blurred", "fouled", "moved"]
HEALTHY_STATES: tuple[CameraState, ...] = ("ok", "still")
IMAGE_FAULTS: tuple[ImageFault, ...] = get_args(ImageFault)

_SAMPLE_STRIDE = 16
_MAX_DARK_LEVEL = 12
_MIN_LIT_FRACTION = 0.01  # A burned-in timestamp covers less.
_MIN_MOTION_DIFFERENCE = 30  # gray levels; re-encoding a frame changes it by less
_CHECKSUM_HISTORY_LENGTH = 8
# All in seconds:
_ALARM_DELAY = 1.0
_FRAME_TIMEOUT = 2.0
_CONNECT_TIMEOUT = 8.0
_COMPRESSED_FREEZE_DELAY = 10.0  # long enough to span several intra frames
_IMAGE_FAULT_DELAY = 5.0
_IMAGE_RECOVERY_DELAY = 2.0


class CameraHealth:
    """A debounced state machine over a camera's frames.

    The state is "frozen" if frames that should have sensor noise repeat exactly. H.264 discards that noise between
    its intra frames, so there an unchanging image is at first only "still", which is not a fault.

    Args:
        checks: the image faults to report.
        background: the background model from an earlier run, if any.
    """

    def __init__(
        self, checks: Collection[ImageFault] = IMAGE_FAULTS, background: BackgroundModel | None = None
    ) -> None:
        self.state: CameraState = "ok"
        self.checks = checks
        self.fault_detector = ImageFaultDetector(background)

        self._previous_sample: np.ndarray | None = None
        self._recent_checksums: deque[int] = deque(maxlen=_CHECKSUM_HISTORY_LENGTH)
        self._freeze_delay = _ALARM_DELAY
        self._last_frame_time = np.nan
        self._last_lit_time = np.nan
        self._last_change_time = np.nan
        self._last_unique_time = np.nan
        self._last_duplicate_time = np.nan

        self._image_fault: ImageFault | None = None
        self._last_check_time = -np.inf
        self._debounce_start_time = -np.inf

    @property
    def is_healthy(self) -> bool:
        return self.state in HEALTHY_STATES

    def update(self, frame: Frame) -> bool:
        """Update `state` from every frame of the source. Return True if a fault has started, changed or ended."""
        time = frame.time
        previous_state = self.state
        if np.isnan(self._last_frame_time):
            self._reset_timers(time)

        if frame.image is None:
            timeout = _CONNECT_TIMEOUT if self._previous_sample is None else _FRAME_TIMEOUT
            if time - self._last_frame_time >= timeout:
                self.state = "lost"
            return self.state != previous_state

        self._update_timers(frame.image, time, frame.has_sensor_noise)
        if time - self._last_lit_time >= _ALARM_DELAY:
            self.state = "dark"
        elif self._last_duplicate_time - self._last_unique_time >= self._freeze_delay:
            self.state = "frozen"
        elif self._image_fault is not None:
            self.state = self._image_fault
        elif time - self._last_change_time >= _ALARM_DELAY:
            self.state = "still"
        else:
            self.state = "ok"
        return self.state != previous_state and not (self.is_healthy and previous_state in HEALTHY_STATES)

    def check_keyframe(self, image: np.ndarray, time: float, lumps: Lumps, motion: BeltMotion) -> None:
        """Test a keyframe for image faults. A persistent one enters `state` at the next `update`."""
        is_dark = self._last_lit_time < time
        elapsed = time - self._last_check_time
        if not self.checks or is_dark or elapsed < CHECK_PERIOD:
            return
        fault = self.fault_detector.check_frame(image, lumps, motion)
        if fault not in self.checks:
            fault = None
        delay = _IMAGE_RECOVERY_DELAY if fault is None else _IMAGE_FAULT_DELAY
        if fault == self._image_fault or elapsed > _IMAGE_FAULT_DELAY:
            self._debounce_start_time = time
        elif time - self._debounce_start_time >= delay:
            self._image_fault = fault
            self._debounce_start_time = time
        self._last_check_time = time

    def _reset_timers(self, time: float) -> None:
        self._last_frame_time = time
        self._last_lit_time = time
        self._last_change_time = time
        self._last_unique_time = time
        self._last_duplicate_time = time

    def _update_timers(self, image: np.ndarray, time: float, has_sensor_noise: bool) -> None:
        self._last_frame_time = time
        sample = image[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].copy()
        if np.count_nonzero(sample > _MAX_DARK_LEVEL) > _MIN_LIT_FRACTION * sample.size:
            self._last_lit_time = time

        max_difference = np.inf
        if self._previous_sample is not None and self._previous_sample.shape == sample.shape:
            max_difference = cv2.norm(sample, self._previous_sample, cv2.NORM_INF)
        self._previous_sample = sample
        if max_difference > 0:
            self._last_change_time = time

        if not has_sensor_noise:
            self._freeze_delay = _COMPRESSED_FREEZE_DELAY
        if max_difference > _MIN_MOTION_DIFFERENCE:
            self._last_unique_time = time
        elif has_sensor_noise:
            checksum = zlib.crc32(np.ascontiguousarray(image[::4]).data)
            if checksum in self._recent_checksums:
                self._last_duplicate_time = time
            else:
                self._last_unique_time = time
                self._recent_checksums.append(checksum)
