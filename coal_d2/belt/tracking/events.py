"""The events of a running belt. Their `to_json` methods define the JSON lines that `coal-d2 stream` prints.

Times are in seconds on the source's clock. Lengths are in belt units, which `unit` names: "mm" or "px".
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from coal_d2.belt.sizing.batch import MeasuredLump
from coal_d2.belt.sizing.interval_statistics import Quality
from coal_d2.belt.tracking.health import CameraState


def _round_optional(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


@dataclass(frozen=True)
class LumpEvent:
    """A lump that has crossed the reporting line. All positions are as of `time`.

    Attributes:
        id: the sequence number, from 1.
        frame, time: the index and capture time of the frame in which it was reported.
        lump: its class, score and shape.
        size: its minimum Feret diameter after the sieve correction.
        grams: its mass, or None without a scale or for a foreign object.
        pick, pick_px: the (x, y) pick point in belt units and in image pixels.
        clearance: the distance to the nearest other lump, or None if it was alone.
        arrival_time: when the pick point reaches the pick line; None without one, or if the belt is stopped.
        observation_count: the number of keyframes in which it was detected.
        unit: the name of the belt unit.
        hull: (K, 2) convex hull.
        late: whether `arrival_time` had already passed when the event was emitted.
    """

    id: int
    frame: int
    time: float
    lump: MeasuredLump
    size: float
    grams: float | None
    pick: tuple[float, float]
    pick_px: tuple[float, float]
    clearance: float | None
    arrival_time: float | None
    observation_count: int
    unit: str
    hull: np.ndarray = field(compare=False, repr=False)
    late: bool = False

    def mark_if_late(self, current_time: float) -> Self:
        """Return the event with `late` set if its arrival time is before `current_time`."""
        if self.arrival_time is not None and self.arrival_time < current_time:
            return replace(self, late=True)
        return self

    def to_json(self) -> dict[str, Any]:
        shape = self.lump.shape
        unit = self.unit
        return {
            "type": "foreign" if self.lump.is_foreign else "lump",
            "id": self.id,
            "frame": self.frame,
            "time": round(self.time, 4),
            "class": self.lump.class_name,
            "score": round(self.lump.score, 3),
            "sightings": self.observation_count,
            "cut": not self.lump.weight,
            f"size_{unit}": round(self.size, 1),
            f"length_{unit}": round(shape.feret_max, 1),
            f"area_{unit}2": round(shape.area, 1),
            "mass_g": _round_optional(self.grams, 1),
            "jaw_angle_deg": round(shape.feret_min_angle, 1),
            f"jaw_opening_{unit}": round(shape.feret_min, 1),
            f"clearance_{unit}": _round_optional(self.clearance, 1),
            f"pick_{unit}": [round(coordinate, 1) for coordinate in self.pick],
            "pick_px": [round(coordinate, 1) for coordinate in self.pick_px],
            "arrival_time": _round_optional(self.arrival_time, 4),
            "late": self.late,
        }


@dataclass(frozen=True)
class CameraAlarm:
    """A camera fault has started, changed or ended."""

    time: float
    state: CameraState

    def to_json(self) -> dict[str, Any]:
        return {"type": "alarm", "time": self.time, "alarm": "camera", "state": self.state}


@dataclass(frozen=True)
class OversizeAlarm:
    """The lump of the preceding event exceeds the oversize limit."""

    lump: LumpEvent

    def to_json(self) -> dict[str, Any]:
        return {"type": "alarm", "time": self.lump.time, "alarm": "oversize", "id": self.lump.id}


@dataclass(frozen=True)
class ForeignAlarm:
    """A foreign object has crossed the reporting line. `detection` holds its class, size and position."""

    detection: LumpEvent

    def to_json(self) -> dict[str, Any]:
        return self.detection.to_json() | {"type": "alarm", "alarm": "foreign"}


@dataclass(frozen=True)
class Heartbeat:
    """A periodic status. The counts are totals since the start, and `speed` is in belt units per second."""

    time: float
    camera_state: CameraState
    frame_count: int
    skipped_frame_count: int
    lump_count: int
    speed: float
    unit: str

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "heartbeat",
            "time": self.time,
            "camera": self.camera_state,
            "frames": self.frame_count,
            "skipped_frames": self.skipped_frame_count,
            "lumps": self.lump_count,
            f"speed_{self.unit}_s": round(self.speed, 1),
        }


@dataclass(frozen=True)
class Statistics:
    """Rolling statistics of the latest `count` lumps.

    Attributes:
        percentiles: sizes, with keys such as "d50_mm".
        gangue_percent: the gangue content on each basis (mass, area and count), if the model has that class.
        area_percentages: the area of load and of fines, over the frames in which those lumps passed.
        quality: "bad" during a camera fault, and "stale" if no lump passed in the last period.
    """

    time: float
    count: int
    percentiles: dict[str, float | None]
    gangue_percent: dict[str, float] | None
    area_percentages: dict[str, float | None]
    quality: Quality

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "statistics",
            "time": self.time,
            "count": self.count,
            "quality": self.quality,
            **self.percentiles,
            **self.area_percentages,
            "gangue_percent": self.gangue_percent,
        }


Event = LumpEvent | CameraAlarm | OversizeAlarm | ForeignAlarm | Heartbeat | Statistics
