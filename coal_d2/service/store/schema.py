"""The tables of the history database, and the conversion of their rows."""

import json
import math
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.belt.sizing.interval_statistics import BIN_COUNT, SCALAR_COLUMNS, IntervalStatistics
from coal_d2.io.files import validate_format_version
from coal_d2.service.alarms import ALARM_FIELD_BY_EXTERNAL_NAME, Alarm

FORMAT_VERSION = 1
DATABASE_FILE_NAME = "history.sqlite"
MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_APPLICATION_ID = 0x436F616C  # "Coal" in ASCII
_HISTOGRAM_DTYPE = "<f4"
# `hours` holds the sums of `minutes`, which makes queries over long ranges fast.
TABLE_BY_PERIOD = {MINUTE: "minutes", HOUR: "hours"}

_STATISTICS_COLUMNS = ", ".join(
    f'"{column}"' for column in (*SCALAR_COLUMNS.values(), "classes", "first_bin", "histogram")
)
_ALARM_COLUMNS = ", ".join(ALARM_FIELD_BY_EXTERNAL_NAME)

_STATISTICS_TABLE_DEFINITION = """(
    camera TEXT, start INTEGER, seconds REAL, bad_seconds REAL, lumps INTEGER, oversize INTEGER, "foreign" INTEGER,
    tonnes REAL, distance REAL, judged REAL, loaded REAL, fine REAL, fine_tonnes REAL, finest REAL, classes TEXT,
    first_bin INTEGER, histogram BLOB, PRIMARY KEY (camera, start)
) WITHOUT ROWID"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE minutes {_STATISTICS_TABLE_DEFINITION};
CREATE TABLE hours {_STATISTICS_TABLE_DEFINITION};
CREATE TABLE alarms (
    id INTEGER PRIMARY KEY, camera TEXT, kind TEXT, message TEXT, raised REAL, cleared REAL, acknowledged REAL,
    count INTEGER, has_picture INTEGER
);
CREATE INDEX alarms_by_time ON alarms (raised);
CREATE INDEX unacknowledged_alarms ON alarms (camera) WHERE acknowledged IS NULL;
CREATE TABLE pictures (alarm INTEGER PRIMARY KEY, time REAL, jpeg BLOB);
CREATE TABLE settings (camera TEXT, name TEXT, value BLOB, PRIMARY KEY (camera, name));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

Settings = dict[tuple[str, str], bytes | None]  # by camera name and setting name


class InvalidRowError(sqlite3.DatabaseError):
    """A row of a damaged database that SQLite reads without an error, but that cannot be deserialized."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def connect_database(path: Path, timeout: float = 0) -> sqlite3.Connection:
    """Return a connection that any thread may use, and that waits `timeout` seconds for a lock."""
    # With the default rollback journal, unlike WAL, the database opens on a full disk and is a single file.
    connection = sqlite3.connect(path, timeout=timeout, check_same_thread=False)
    connection.text_factory = lambda content: content.decode(errors="replace")  # damaged text must not fail a query
    return connection


def create_database(path: Path) -> sqlite3.Connection:
    """Return a connection to a new, empty history database, which replaces any file at `path`."""
    path.unlink(missing_ok=True)
    connection = connect_database(path)
    connection.executescript(_SCHEMA)
    return connection


def ensure_schema(connection: sqlite3.Connection, path: Path) -> None:
    """Create the tables if the database at `path` is empty, and reject one of another program or version."""
    if not connection.execute("SELECT name FROM sqlite_master").fetchall():
        connection.executescript(_SCHEMA)
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise sqlite3.DatabaseError("it is another program's database")
    validate_format_version(path, connection.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)


def write_row(connection: sqlite3.Connection, table: str, values: Sequence[Any]) -> None:
    placeholders = ", ".join("?" * len(values))
    connection.execute(f"REPLACE INTO {table} VALUES ({placeholders})", values)


def read_statistics(
    connection: sqlite3.Connection, period: int, camera_name: str, start: int, end: int
) -> list[IntervalStatistics]:
    """Return the rows of the table for `period` whose start is in [start, end)."""
    query = f"SELECT {_STATISTICS_COLUMNS} FROM {TABLE_BY_PERIOD[period]} WHERE camera = ? AND start >= ? AND start < ?"
    rows = connection.execute(query, (camera_name, start, end)).fetchall()
    return [deserialize_statistics(row) for row in rows]


def write_statistics(
    connection: sqlite3.Connection, period: int, camera_name: str, start: int, statistics: IntervalStatistics
) -> None:
    write_row(connection, TABLE_BY_PERIOD[period], (camera_name, start, *_serialize_statistics(statistics)))


def read_alarms(connection: sqlite3.Connection, where_clause: str, *parameters: Any) -> dict[int, Alarm]:
    """Return the alarms that match, by id."""
    rows = connection.execute(f"SELECT {_ALARM_COLUMNS} FROM alarms WHERE {where_clause}", parameters).fetchall()
    return {alarm.id: alarm for alarm in map(_deserialize_alarm, rows)}


def read_settings(connection: sqlite3.Connection) -> Settings:
    rows = connection.execute("SELECT camera, name, value FROM settings").fetchall()
    return {(camera_name, setting_name): value for camera_name, setting_name, value in rows}


def round_down(timestamp: float, period: int) -> int:
    return int(timestamp // period) * period


def round_up(timestamp: float, period: int) -> int:
    return math.ceil(timestamp / period) * period


def serialize_alarm(alarm: Alarm) -> list[Any]:
    return [getattr(alarm, field) for field in ALARM_FIELD_BY_EXTERNAL_NAME.values()]


def _deserialize_alarm(row: tuple[Any, ...]) -> Alarm:
    fields = dict(zip(ALARM_FIELD_BY_EXTERNAL_NAME.values(), row))
    fields["has_snapshot"] = bool(fields["has_snapshot"])
    return Alarm(**fields)


def _serialize_statistics(statistics: IntervalStatistics) -> list[Any]:
    """Return the column values. The histogram is stored without its leading and trailing empty bins."""
    scalars = [getattr(statistics, field) for field in SCALAR_COLUMNS]
    first_bin = int((statistics.histogram > 0).argmax())
    bins = np.trim_zeros(statistics.histogram[first_bin:], "b")
    return [*scalars, json.dumps(statistics.class_tonnes), first_bin, bins.astype(_HISTOGRAM_DTYPE).tobytes()]


def deserialize_statistics(row: Sequence[Any]) -> IntervalStatistics:
    *scalars, class_tonnes_json, first_bin, histogram_bytes = row
    try:
        bins = np.frombuffer(histogram_bytes, _HISTOGRAM_DTYPE)
        histogram = np.zeros(BIN_COUNT)
        histogram[first_bin : first_bin + len(bins)] = bins
        class_tonnes = dict(json.loads(class_tonnes_json))
        math.fsum(scalars)  # raises TypeError unless all are numbers
    except (TypeError, ValueError):
        raise InvalidRowError("a row of statistics is malformed") from None
    fields = dict(zip(SCALAR_COLUMNS, scalars))
    return IntervalStatistics(**fields, class_tonnes=class_tonnes, histogram=histogram)
