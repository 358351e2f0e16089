"""The table of live values (tags) that the REST API and every protocol publish."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coal_d2.belt.sizing.interval_statistics import Quality

# The index of a state or a quality is its published numeric code, so new entries must be appended.
STATES = ("ok", "still", "dark", "frozen", "lost", "blurred", "fouled", "moved", "starting", "down")
QUALITIES: tuple[Quality, ...] = ("good", "stale", "bad")
STATE_MESSAGES = {
    "ok": "The camera works.",
    "still": "The belt has stopped, or is empty.",
    "dark": "The picture is dark. Check the lamps.",
    "frozen": "The picture is frozen. Restart the camera.",
    "lost": "The camera does not answer. Check its power and its connection.",
    "blurred": "The picture is out of focus.",
    "fouled": "The lens is fouled or covered. Clean it.",
    "moved": "The camera has moved. Put it back, or check the scale and accept the new view.",
    "starting": "The camera is starting.",
    "down": "Measuring has failed, and is being restarted.",
}


class Tag(NamedTuple):
    """The definition of a live value. A counter starts from 0 when the service starts."""

    name: str
    label: str
    unit: str = ""
    is_integer: bool = False
    is_counter: bool = False


# The index of a tag determines its Modbus address, so new tags must be appended.
TAGS = (
    Tag("state_code", "The camera's state", is_integer=True),
    Tag("d10_mm", "D10", "mm"),
    Tag("d50_mm", "D50", "mm"),
    Tag("d80_mm", "D80", "mm"),
    Tag("d10_under_mm", "The bound of a D10 that is among the fines", "mm"),
    Tag("d50_under_mm", "The bound of a D50 that is among the fines", "mm"),
    Tag("d80_under_mm", "The bound of a D80 that is among the fines", "mm"),
    Tag("fines_area_percent", "Fines", "%"),
    Tag("load_area_percent", "Load", "%"),
    Tag("gangue_percent", "Gangue", "%"),
    Tag("speed_m_s", "Belt speed", "m/s"),
    Tag("tonnes_per_hour", "Flow", "t/h"),
    Tag("shift_tonnes", "Tonnes in this shift", "t"),
    Tag("lumps", "Lumps", is_integer=True, is_counter=True),
    Tag("oversize", "Oversize lumps", is_integer=True, is_counter=True),
    Tag("foreign", "Foreign objects", is_integer=True, is_counter=True),
    Tag("camera_alarm", "Active camera alarms", is_integer=True),
    Tag("oversize_alarm", "Active oversize alarms", is_integer=True),
    Tag("foreign_alarm", "Active alarms for foreign objects", is_integer=True),
    Tag("band_alarm", "Active alarms for figures outside their bands", is_integer=True),
    Tag("unacknowledged", "Alarms that are not acknowledged", is_integer=True),
)
TAGS_BY_NAME = {tag.name: tag for tag in TAGS}
CLASS_PERCENT_TAG = Tag("class_percent", "A class's share of the lumps by mass", "%")  # one value per class
WATCHDOG_TAG = Tag("watchdog", "Goes up once a second", is_integer=True, is_counter=True)
SERVICE_ALARMS_TAG = Tag("service_alarms", "Active alarms of the service itself", is_integer=True)


class Reading(NamedTuple):
    """A tag's value and quality. `value` is None if the quality is bad or the quantity is undefined."""

    value: float | None
    quality: Quality


BAD_READING = Reading(None, "bad")


@dataclass(frozen=True)
class CameraReadings:
    """The live values of one camera: `tags` by tag name, and `class_percent` by class name."""

    name: str
    state: str
    message: str
    tags: Mapping[str, Reading]
    class_percent: Mapping[str, Reading]

    def to_json(self) -> dict[str, Any]:
        values = {name: reading.value for name, reading in self.tags.items()}
        qualities = {name: reading.quality for name, reading in self.tags.items()}
        class_values = {name: reading.value for name, reading in self.class_percent.items()}
        # All classes have the same quality.
        qualities[CLASS_PERCENT_TAG.name] = next(iter(self.class_percent.values()), BAD_READING).quality
        return {
            "name": self.name,
            "state": self.state,
            "message": self.message,
            **values,
            CLASS_PERCENT_TAG.name: class_values,
            "quality": qualities,
        }


class PlantReadings(NamedTuple):
    """All live values at one Unix time. `watchdog` increments once per second while they are being updated."""

    time: float
    watchdog: int
    service_alarm_count: int
    cameras: Sequence[CameraReadings]
