"""Pick commands for a sorter: the arrival times, lateral position and encoder counts of each selected lump."""

import math
import threading
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import LumpEvent
from coal_d2.structures.classes import is_class_selected

_POINT_NAMES = ("leading", "pick", "trailing")
_LUMP_KEYS = ("class", "score", "size_mm", "mass_g", "jaw_angle_deg", "clearance_mm")
_MAX_READINGS = 500
_READING_TIMEOUT = 1.0  # seconds
_RATE_WINDOW = 0.2  # seconds over which the encoder's rate is estimated


@dataclass(frozen=True)
class Nozzles:
    """A row of air nozzles across the belt, numbered from 1.

    Attributes:
        count: the number of nozzles.
        first_position: the lateral position of the center of nozzle 1, in mm.
        pitch: the signed distance from each nozzle to the next, in mm.
    """

    count: int
    first_position: float
    pitch: float

    def select_range(self, min_position: float, max_position: float) -> list[int]:
        """Return the numbers of the nozzles under a lateral range in mm."""
        first, last = sorted((self._find_nearest(min_position), self._find_nearest(max_position)))
        return list(range(max(first, 1), min(last, self.count) + 1))

    def _find_nearest(self, position: float) -> int:
        return math.floor((position - self.first_position) / self.pitch + 0.5) + 1


@dataclass(frozen=True)
class Pick:
    """A command to remove one lump.

    Attributes:
        lump: the lump's event.
        time: the reference time of `remaining_distances`, in seconds.
        remaining_distances: mm from its leading edge, pick point and trailing edge to the sorter, less the distance
            that the belt moves during the sorter's latency.
        speed: in mm/s, or None if the belt is stopped.
        lateral_positions: mm across the belt of one side, the pick point and the other side, in ascending order.
        nozzles: the numbers of the nozzles under it, if the sorter has nozzles.
        encoder_counts: the encoder's readings at which the three points arrive, if known.
    """

    lump: LumpEvent
    time: float
    remaining_distances: tuple[float, ...]
    speed: float | None
    lateral_positions: tuple[float, float, float]
    nozzles: list[int] | None
    encoder_counts: tuple[int, ...] | None = None

    def to_json(self, current_time: float) -> dict[str, Any]:
        """Return the message for the sorter. It is `late` if the leading edge arrives before `current_time`."""
        lump_message = self.lump.to_json()
        message = {"type": "pick", "id": self.lump.id, "time": round(self.time, 4)}
        message |= {key: lump_message[key] for key in _LUMP_KEYS}
        arrival_times = [self._compute_arrival_time(distance) for distance in self.remaining_distances]
        for name, arrival_time in zip(_POINT_NAMES, arrival_times):
            message[f"{name}_time"] = arrival_time
        for name, count in zip(_POINT_NAMES, self.encoder_counts or ()):
            message[f"{name}_count"] = count
        min_position, pick_position, max_position = self.lateral_positions
        message["across_mm"] = [round(min_position, 1), round(max_position, 1)]
        message["pick_across_mm"] = round(pick_position, 1)
        message["nozzles"] = self.nozzles
        message["late"] = arrival_times[0] is not None and arrival_times[0] < current_time
        return message

    def _compute_arrival_time(self, distance: float) -> float | None:
        return round(self.time + distance / self.speed, 4) if self.speed else None


@dataclass(frozen=True)
class Sorter:
    """Selects lumps and computes their pick commands.

    Attributes:
        classes: the class names to select, or empty for all classes.
        min_size, max_size: the inclusive size range to select, in mm.
        latency: the actuator's delay in seconds.
        nozzles: the sorter's nozzles, if it has any.
    """

    classes: Collection[str] = ()
    min_size: float = 0.0
    max_size: float = math.inf
    latency: float = 0.0
    nozzles: Nozzles | None = None

    def create_pick(self, event: LumpEvent, stream: BeltStream) -> Pick | None:
        """Return the command for a lump, or None if it is not selected or its distance is unknown.

        It must be called before `stream`, which emitted `event`, receives another frame.
        """
        direction = stream.tracker.motion.direction
        if direction is None or not self._is_selected(event):
            return None
        points = np.vstack([event.pick, event.hull])
        distances = stream.compute_pick_line_distances(points)
        if distances is None:
            return None
        speed = stream.forward_speed
        distances -= self.latency * (speed or 0)

        # The lateral axis points along the positive x or y axis, whichever way the belt moves.
        normal = direction[::-1] * (1, -1)
        lateral_positions = points @ (normal * np.sign(normal[np.abs(normal).argmax()]))
        min_position = float(lateral_positions.min())
        max_position = float(lateral_positions.max())
        return Pick(
            lump=event,
            time=event.time,
            remaining_distances=(float(distances.min()), float(distances[0]), float(distances.max())),
            speed=speed,
            lateral_positions=(min_position, float(lateral_positions[0]), max_position),
            nozzles=self.nozzles.select_range(min_position, max_position) if self.nozzles else None,
        )

    def _is_selected(self, event: LumpEvent) -> bool:
        if self.classes and not any(is_class_selected(event.lump.class_name, name) for name in self.classes):
            return False
        return self.min_size <= event.size <= self.max_size


class Encoder:
    """The thread-safe history of a sorter's belt encoder.

    Args:
        counts_per_mm: the resolution, which is negative if the encoder counts down.
        wrap: the count at which it restarts from 0, if any.
    """

    def __init__(self, counts_per_mm: float, wrap: int | None = None) -> None:
        self.counts_per_mm = counts_per_mm
        self.wrap = wrap
        self._readings: deque[tuple[float, float]] = deque(maxlen=_MAX_READINGS)  # (time, unwrapped count)
        self._lock = threading.Lock()

    def record_reading(self, time: float, count: float) -> None:
        """Add a reading taken at `time`, in seconds. One that is slightly out of order is ignored."""
        with self._lock:
            if self._readings:
                last_time, last_count = self._readings[-1]
                if time <= last_time - _READING_TIMEOUT:  # The clock has been set back.
                    self._readings.clear()
                elif time <= last_time:
                    return
                elif self.wrap:
                    count += round((last_count - count) / self.wrap) * self.wrap
            self._readings.append((time, count))

    def add_counts(self, pick: Pick) -> Pick:
        """Return `pick` with `encoder_counts`, or unchanged if there are no readings around its time."""
        with self._lock:
            times, counts = np.array(self._readings).reshape(-1, 2).T
        if len(times) < 2 or not times[0] <= pick.time <= times[-1] + _READING_TIMEOUT:
            return pick
        window_start = max(times[0], times[-1] - _RATE_WINDOW)
        rate = (counts[-1] - np.interp(window_start, times, counts)) / (times[-1] - window_start)
        current_count = float(np.interp(pick.time, times, counts) + rate * max(0, pick.time - times[-1]))
        target_counts = [round(current_count + distance * self.counts_per_mm) for distance in pick.remaining_distances]
        if self.wrap:
            target_counts = [count % self.wrap for count in target_counts]
        return replace(pick, encoder_counts=tuple(target_counts))
