"""Writes that are not yet in the history database, and the file that holds them between two runs."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.io.files import write_atomically
from coal_d2.service.alarms import Alarm
from coal_d2.service.store import schema
from coal_d2.service.store.schema import MINUTE, TABLE_BY_PERIOD, round_down, write_row

_MAX_MINUTES = 20_000
_MAX_ALARMS = 2000
_MAX_SNAPSHOTS = 100


class _Snapshot(NamedTuple):
    time: float
    jpeg: bytes


class WriteBuffer:
    """Pending rows. The oldest are dropped at the buffer's limits. It is not thread-safe."""

    def __init__(self) -> None:
        self.minutes: dict[tuple[str, int], IntervalStatistics] = {}  # by camera name and start time
        self.alarms: dict[int, Alarm] = {}
        self.snapshots: dict[int, _Snapshot] = {}  # by alarm id
        self.settings: schema.Settings = {}

    def add_statistics(self, camera_name: str, timestamp: float, statistics: IntervalStatistics) -> None:
        key = (camera_name, round_down(timestamp, MINUTE))
        pending = self.minutes.get(key, IntervalStatistics())
        self.minutes[key] = IntervalStatistics.merge([pending, statistics])
        _drop_oldest(self.minutes, _MAX_MINUTES)

    def put_alarm(self, alarm: Alarm, snapshot: bytes | None) -> None:
        self.alarms[alarm.id] = alarm
        if snapshot:
            self.snapshots[alarm.id] = _Snapshot(alarm.raised_at, snapshot)
        _drop_oldest(self.alarms, _MAX_ALARMS)
        _drop_oldest(self.snapshots, _MAX_SNAPSHOTS)

    def get_statistics(self, camera_name: str, start: int, end: int) -> list[IntervalStatistics]:
        """Return the pending minutes in [start, end), whose limits must be multiples of a minute."""
        keys = ((camera_name, timestamp) for timestamp in range(start, end, MINUTE))
        return [self.minutes[key] for key in keys if key in self.minutes]

    def write_rows(self, connection: sqlite3.Connection) -> None:
        """Write all rows in one transaction. Statistics are added to the stored ones."""
        with connection:
            for period in TABLE_BY_PERIOD:
                self._write_statistics(connection, period)
            for alarm in self.alarms.values():
                write_row(connection, "alarms", schema.serialize_alarm(alarm))
            for alarm_id, snapshot in self.snapshots.items():
                write_row(connection, "pictures", (alarm_id, *snapshot))
            for key, value in self.settings.items():
                write_row(connection, "settings", (*key, value))

    def write_file(self, path: Path) -> None:
        """Replace `path` with a history database that contains only these rows."""
        with write_atomically(path) as temporary_path, closing(schema.create_database(temporary_path)) as connection:
            self.write_rows(connection)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Read a file that `write_file` created."""
        buffer = cls()
        with closing(schema.connect_database(path)) as connection:
            schema.ensure_schema(connection, path)
            for camera_name, start, *values in connection.execute("SELECT * FROM minutes"):
                buffer.minutes[camera_name, start] = schema.deserialize_statistics(values)
            buffer.alarms = schema.read_alarms(connection, "TRUE")
            for alarm_id, timestamp, jpeg in connection.execute("SELECT * FROM pictures"):
                buffer.snapshots[alarm_id] = _Snapshot(timestamp, jpeg)
            buffer.settings = schema.read_settings(connection)
        return buffer

    def _write_statistics(self, connection: sqlite3.Connection, period: int) -> None:
        groups = defaultdict(list)
        for (camera_name, timestamp), statistics in self.minutes.items():
            groups[camera_name, round_down(timestamp, period)].append(statistics)
        for (camera_name, start), pending in groups.items():
            stored = schema.read_statistics(connection, period, camera_name, start, start + 1)
            schema.write_statistics(connection, period, camera_name, start, IntervalStatistics.merge(stored + pending))


def _drop_oldest(buffer: dict[Any, Any], max_length: int) -> None:
    while len(buffer) > max_length:
        del buffer[next(iter(buffer))]
