"""Shift boundaries and local times in the plant's time zone."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from coal_d2.service.config import PlantConfig


class Shift(NamedTuple):
    """One occurrence of a shift, over the Unix times [start, end)."""

    name: str
    start: int
    end: int


def iter_shifts_backward(config: PlantConfig, timestamp: float) -> Iterator[Shift]:
    """Yield the shift that contains the Unix time `timestamp`, and then every earlier shift, without end."""
    # A shift ends when the next one starts, so the iteration starts a day later to find the first end.
    date = datetime.fromtimestamp(timestamp, config.timezone).date() + timedelta(days=1)
    end = None
    while True:
        for shift in reversed(config.shifts):
            start = int(datetime.combine(date, shift.start, config.timezone).timestamp())
            if end is not None and start >= end:
                continue  # a daylight saving transition left this shift with no duration
            if end is not None and start <= timestamp:
                yield Shift(shift.name, start, end)
            end = start
        date -= timedelta(days=1)


def to_local_time(config: PlantConfig, timestamp: float) -> datetime:
    """Convert a Unix time to the plant's time zone, rounded to a second."""
    return datetime.fromtimestamp(round(timestamp)).astimezone(config.timezone)
