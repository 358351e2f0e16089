"""Raising, clearing and acknowledging alarms."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from coal_d2.service.config.camera import BandConfig

AlarmKind = Literal["oversize", "foreign", "band", "camera", "storage", "link"]
NO_CAMERA = ""  # the camera name in an alarm of the service itself
DETECTION_HOLD_SECONDS = 10  # a detection alarm clears this long after the last detection
MAX_OPEN_ALARMS = 1000

# The external name of each `Alarm` field, as a SQLite column and in REST and MQTT messages.
ALARM_FIELD_BY_EXTERNAL_NAME = {
    "id": "id",
    "camera": "camera",
    "kind": "kind",
    "message": "message",
    "raised": "raised_at",
    "cleared": "cleared_at",
    "acknowledged": "acknowledged_at",
    "count": "count",
    "has_picture": "has_snapshot",
}


class AlarmKey(NamedTuple):
    """The source of an alarm. At most one alarm is active per key.

    `subtype` distinguishes alarms of the same kind: a class name, a band index or a protocol.
    """

    camera: str
    kind: AlarmKind
    subtype: str = ""


@dataclass(frozen=True)
class Alarm:
    """One state of an alarm. Times are Unix timestamps, and `count` is the number of detections merged into it."""

    id: int
    camera: str
    kind: AlarmKind
    message: str
    raised_at: float
    cleared_at: float | None = None
    acknowledged_at: float | None = None
    count: int = 1
    has_snapshot: bool = False

    @property
    def is_active(self) -> bool:
        return self.cleared_at is None

    @property
    def is_acknowledged(self) -> bool:
        return self.acknowledged_at is not None

    @property
    def is_open(self) -> bool:
        """Whether the alarm still needs an operator's attention."""
        return self.is_active or not self.is_acknowledged

    def to_json(self) -> dict[str, Any]:
        content = {name: getattr(self, field) for name, field in ALARM_FIELD_BY_EXTERNAL_NAME.items()}
        content["active"] = self.is_active
        return content


class _DetectionGroup(NamedTuple):
    last_time: float
    max_size: float


class AlarmManager:
    """The thread-safe state of all open alarms. Every `now` argument is a Unix timestamp.

    Args:
        on_change: called with each new state of an alarm, and with its JPEG snapshot if that changed too.
        last_id: the highest alarm id already in use.
    """

    def __init__(self, on_change: Callable[[Alarm, bytes | None], None], last_id: int = 0) -> None:
        self._on_change = on_change
        self._last_id = last_id
        self._lock = threading.RLock()
        self._open_alarms: dict[int, Alarm] = {}
        self._active_ids: dict[AlarmKey, int] = {}
        self._pending_since: dict[AlarmKey, float] = {}  # when a condition first differed from its alarm's state
        self._detection_groups: dict[AlarmKey, _DetectionGroup] = {}

    def restore(self, alarms: Iterable[Alarm], now: float) -> None:
        """Load the open alarms of a previous run. Active ones are cleared; a condition that persists raises anew."""
        for alarm in alarms:
            self._open_alarms[alarm.id] = alarm
            if alarm.is_active:
                self._apply_change(replace(alarm, cleared_at=now))

    def get_open_alarms(self) -> list[Alarm]:
        with self._lock:
            return list(self._open_alarms.values())

    def is_active(self, key: AlarmKey) -> bool:
        return key in self._active_ids

    def update_condition(
        self,
        key: AlarmKey,
        is_abnormal: bool | None,
        now: float,
        message: str,
        *,
        on_delay: float = 0,
        off_delay: float = 0,
        snapshot: bytes | None = None,
    ) -> None:
        """Raise or clear the alarm of a continuously evaluated condition.

        Args:
            is_abnormal: the current state of the condition. None means unknown, and only restarts the delay.
            on_delay: seconds for which the condition must be abnormal before the alarm is raised.
            off_delay: seconds for which it must be normal before the alarm is cleared.
            snapshot: a JPEG image, stored if this call raises the alarm.
        """
        with self._lock:
            is_active = self.is_active(key)
            if is_abnormal is None or is_abnormal == is_active:
                self._pending_since.pop(key, None)
                # A band alarm's message contains the live value, so it would change on every call.
                if is_abnormal and key.kind != "band":
                    self._update_message(key, message)
                return

            self._pending_since[key] = min(now, self._pending_since.get(key, now))  # the clock may be set back
            pending_seconds = now - self._pending_since[key]
            if pending_seconds < (off_delay if is_active else on_delay):
                return
            del self._pending_since[key]
            if is_active:
                self._clear_alarm(key, now)
            else:
                self._raise_alarm(key, now, message, snapshot)

    def record_detection(self, key: AlarmKey, now: float, size: float, message: str, snapshot: bytes | None) -> None:
        """Raise an alarm for a detected object, or merge it into the active alarm, which shows the largest object."""
        with self._lock:
            if not self.is_active(key):
                self._detection_groups[key] = _DetectionGroup(now, size)
                self._raise_alarm(key, now, message, snapshot)
                return

            previous_max_size = self._detection_groups[key].max_size
            self._detection_groups[key] = _DetectionGroup(now, max(size, previous_max_size))
            alarm = self._get_active_alarm(key)
            alarm = replace(alarm, count=alarm.count + 1)
            if key.kind == "foreign":
                alarm = replace(alarm, acknowledged_at=None)
            if size > previous_max_size and snapshot:
                self._apply_change(replace(alarm, message=message, has_snapshot=True), snapshot)
            else:
                self._apply_change(alarm)

    def expire_detections(self, now: float) -> None:
        """Clear each detection alarm that has had no detection for DETECTION_HOLD_SECONDS."""
        with self._lock:
            for key, group in list(self._detection_groups.items()):
                if abs(now - group.last_time) >= DETECTION_HOLD_SECONDS:  # the clock may be set back
                    del self._detection_groups[key]
                    self._clear_alarm(key, now)

    def acknowledge(self, alarm: Alarm, now: float) -> Alarm:
        """Acknowledge an alarm, and return its current state."""
        with self._lock:
            alarm = self._open_alarms.get(alarm.id, alarm)
            if not alarm.is_acknowledged:
                alarm = replace(alarm, acknowledged_at=now)
                self._apply_change(alarm)
            return alarm

    def record_event(self, key: AlarmKey, now: float, message: str) -> None:
        """Raise a new alarm for a single event. It is active until `clear_acknowledged_event` clears it."""
        with self._lock:
            if self.is_active(key):
                self._clear_alarm(key, now)
            self._raise_alarm(key, now, message, snapshot=None)

    def clear_acknowledged_event(self, key: AlarmKey, now: float) -> None:
        with self._lock:
            if self.is_active(key) and self._get_active_alarm(key).is_acknowledged:
                self._clear_alarm(key, now)

    def _get_active_alarm(self, key: AlarmKey) -> Alarm:
        return self._open_alarms[self._active_ids[key]]

    def _update_message(self, key: AlarmKey, message: str) -> None:
        alarm = self._get_active_alarm(key)
        if alarm.message != message:
            self._apply_change(replace(alarm, message=message))

    def _raise_alarm(self, key: AlarmKey, now: float, message: str, snapshot: bytes | None) -> None:
        self._last_id += 1
        self._active_ids[key] = self._last_id
        alarm = Alarm(self._last_id, key.camera, key.kind, message, raised_at=now, has_snapshot=bool(snapshot))
        self._apply_change(alarm, snapshot)

    def _clear_alarm(self, key: AlarmKey, now: float) -> None:
        alarm = self._get_active_alarm(key)
        del self._active_ids[key]
        self._apply_change(replace(alarm, cleared_at=now))

    def _apply_change(self, alarm: Alarm, snapshot: bytes | None = None) -> None:
        if alarm.is_open:
            self._open_alarms[alarm.id] = alarm
        else:
            self._open_alarms.pop(alarm.id, None)
        while len(self._open_alarms) > MAX_OPEN_ALARMS:
            inactive_ids = (alarm_id for alarm_id in self._open_alarms if alarm_id not in self._active_ids.values())
            del self._open_alarms[next(inactive_ids)]
        self._on_change(alarm, snapshot)


def is_outside_band(band: BandConfig, values: Mapping[str, float | None], is_alarm_active: bool) -> bool | None:
    """Return whether the band's tag is outside its limits, or None if that is unknown.

    Args:
        values: the tag values by name, with None for those that are unavailable.
        is_alarm_active: whether to narrow the limits by the hysteresis.
    """
    hysteresis = band.effective_hysteresis if is_alarm_active else 0
    low = None if band.low is None else band.low + hysteresis
    high = None if band.high is None else band.high - hysteresis
    value = values[band.figure]
    if value is not None:
        return (low is not None and value < low) or (high is not None and value > high)

    # A percentile that falls among the fines has only an upper bound.
    upper_bound = values.get(band.figure.replace("_mm", "_under_mm"))
    if upper_bound is None:
        return None
    if low is not None:
        return True if upper_bound <= low else None
    if high is not None and upper_bound <= high:
        return False
    return None
