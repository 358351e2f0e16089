"""The data that the service process and a camera's worker process exchange."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.sizing.mass import MassModel
from coal_d2.belt.tracking.health import CameraState
from coal_d2.belt.tracking.sorter import Pick
from coal_d2.service.config import CameraConfig
from coal_d2.structures.lumps import LumpPredictor

ModelLoader = Callable[[CameraConfig, int], LumpPredictor]  # (camera_config, thread_count) -> model
DetectionKind = Literal["oversize", "foreign"]


@dataclass(frozen=True)
class WorkerSpec:
    """The arguments of a worker. `background_model` is a serialized `BackgroundModel`, or None to learn a new one."""

    camera: CameraConfig
    calibration: Calibration
    correction: Correction
    mass_model: MassModel
    background_model: bytes | None
    load_model: ModelLoader
    thread_count: int
    custom_modules: Sequence[str] = ()


class FrameRequests(ctypes.Structure):
    """Shared memory that the service writes and the worker reads.

    Attributes:
        preview_until: the Unix time until which preview frames are sent at the full rate.
        save_count: the cumulative number of frames that were requested to be saved.
    """

    _fields_ = (("preview_until", ctypes.c_double), ("save_count", ctypes.c_int64))


class WorkerStarting(NamedTuple):
    """Queued by the service itself, so that it is ordered with the messages of the old and the new worker."""

    background_model: bytes | None


class WorkerFailed(NamedTuple):
    reason: str


class StateUpdate(NamedTuple):
    """`connection_error` is why a lost camera cannot be opened, if that is known."""

    state: CameraState
    connection_error: str = ""


class IntervalReport(NamedTuple):
    """The measurements of one statistics interval.

    Attributes:
        time: the Unix time of the middle of the interval.
        is_speed_recent: whether `speed_m_s` was measured recently, rather than carried over.
        frames_overlap: whether consecutive frames show common lumps. If not, material passes unmeasured.
        measured_frame_count, skipped_frame_count: totals since the worker started.
    """

    time: float
    statistics: IntervalStatistics
    speed_m_s: float
    is_speed_recent: bool
    frames_overlap: bool
    measured_frame_count: int
    skipped_frame_count: int


class DetectionReport(NamedTuple):
    """An oversize lump or a foreign object.

    Attributes:
        subtype: the class name of a foreign object, and empty otherwise.
        size: in calibration units.
        snapshot: a JPEG image in which the object is marked, or None if it was rate limited.
    """

    kind: DetectionKind
    subtype: str
    size: float
    message: str
    snapshot: bytes | None


class PickReport(NamedTuple):
    """A pick for the sorter. `received_at` is the Unix time at which its frame arrived."""

    pick: Pick
    received_at: float


class PreviewFrame(NamedTuple):
    """A downscaled frame with its instances drawn. `frame_size` is the original (height, width)."""

    jpeg: bytes
    frame_size: tuple[int, int]


class FrameToSave(NamedTuple):
    jpeg: bytes


class BackgroundUpdate(NamedTuple):
    background_model: bytes
