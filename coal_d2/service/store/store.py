"""The history database behind its write buffer."""

import functools
import logging
import math
import sqlite3
import threading
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Concatenate

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.service.alarms import NO_CAMERA, Alarm
from coal_d2.service.config.plant import RetentionConfig
from coal_d2.service.store import recovery, schema
from coal_d2.service.store.schema import DAY, HOUR, MINUTE, TABLE_BY_PERIOD, round_down, round_up
from coal_d2.service.store.write_buffer import WriteBuffer
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_OPEN_TIMEOUT_SECONDS = 30.0
_BUSY_TIMEOUT_SECONDS = 0.2
# Committed with the rows of a buffer file, so that they are not added twice if the file outlives that commit.
_BUFFER_ID_KEY = (NO_CAMERA, "buffer_id")
_EXPIRED_SNAPSHOTS_QUERY = """
SELECT alarm FROM (SELECT alarm, time, sum(length(jpeg)) OVER (ORDER BY alarm DESC) AS cumulative_bytes FROM pictures)
WHERE time < ? OR cumulative_bytes > ?
"""


def _wrap_database_access[**P, R](method: Callable[Concatenate["Store", P], R]) -> Callable[Concatenate["Store", P], R]:
    """Run a method of `Store` under its lock. If the database is damaged, replace it and run the method again."""

    @functools.wraps(method)
    def run_method(store: "Store", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with store._lock:
            try:
                return method(store, *args, **kwargs)
            except sqlite3.DatabaseError as error:
                if not recovery.is_damage_error(error):
                    raise
            store._replace_database()
            return method(store, *args, **kwargs)

    return run_method


class Store:
    """A thread-safe history database with a write buffer.

    Writes are pending in memory until `flush` succeeds, and reads include the pending writes. A full disk or a lock
    therefore loses nothing until the buffer's limits are reached. A damaged database is replaced as soon as an access
    fails; see `pop_damage_message`. Times are Unix timestamps, and ranges exclude their end.

    The constructor raises `CoalError`, and the other methods raise `sqlite3.Error` on a disk failure or a lock.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buffer_path = path.with_stem(f"{path.stem}.pending")
        self._lock = threading.RLock()
        self._buffer = WriteBuffer()
        self._settings: schema.Settings = {}  # all of them, so that a worker can start while the database is locked
        self._damage_messages: list[str] = []
        try:
            self._connection = schema.connect_database(path, _OPEN_TIMEOUT_SECONDS)
            self._load_settings()
            self._load_buffer_file()
            self._connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1000:.0f}")
        except sqlite3.Error as error:
            raise build_open_error(path, error) from None

    def close(self) -> None:
        """Close the database. Pending writes are saved to a file, from which the next `Store` takes them."""
        with self._lock:
            self._connection.close()
            if not (self._buffer.minutes or self._buffer.alarms or self._buffer.settings):
                return
            self._buffer.settings[_BUFFER_ID_KEY] = uuid.uuid4().bytes
            try:
                self._buffer.write_file(self._buffer_path)
            except (sqlite3.Error, OSError) as error:
                logger.error("%s: cannot be written (%s), so the pending history is lost", self._buffer_path, error)

    def pop_damage_message(self) -> str:
        """Return a description of the damage that was found since the last call, or an empty string."""
        with self._lock:
            message = " ".join(self._damage_messages)
            self._damage_messages.clear()
            return message

    def add_statistics(self, camera_name: str, timestamp: float, statistics: IntervalStatistics) -> None:
        """Add `statistics` to the minute that contains `timestamp`."""
        with self._lock:
            self._buffer.add_statistics(camera_name, timestamp, statistics)

    def put_alarm(self, alarm: Alarm, snapshot: bytes | None = None) -> None:
        """Insert or replace an alarm. Its stored snapshot is unchanged if `snapshot` is None."""
        with self._lock:
            self._buffer.put_alarm(alarm, snapshot)

    def put_setting(self, camera_name: str, setting_name: str, value: bytes | None) -> None:
        with self._lock:
            self._settings[camera_name, setting_name] = value
            self._buffer.settings[camera_name, setting_name] = value

    def get_setting(self, camera_name: str, setting_name: str) -> bytes | None:
        return self._settings.get((camera_name, setting_name))

    @_wrap_database_access
    def flush(self) -> None:
        """Commit all pending writes in one transaction. They stay pending if it fails."""
        self._buffer.write_rows(self._connection)
        self._buffer = WriteBuffer()
        with suppress(OSError):
            self._buffer_path.unlink()

    @_wrap_database_access
    def prune(self, retention: RetentionConfig, now: float) -> None:
        """Delete the statistics, cleared alarms and snapshots that exceed the retention limits.

        A row's age is the number of recorded hours between it and `now`. A clock that jumps ahead records none of the
        hours that it skips, so it expires nothing.
        """
        rows = self._query_rows("SELECT DISTINCT start FROM hours WHERE start <= ? ORDER BY start DESC", now)
        recorded_hours = [start for (start,) in rows]
        cutoff = _find_cutoff(recorded_hours, retention.days)
        snapshot_cutoff = max(cutoff, _find_cutoff(recorded_hours, retention.picture_days))
        max_snapshot_bytes = retention.picture_megabytes * 1e6
        with self._connection as connection:
            # Deleting per camera uses the primary key instead of a table scan.
            for (camera_name,) in self._query_rows("SELECT DISTINCT camera FROM hours"):
                for table in TABLE_BY_PERIOD.values():
                    connection.execute(f"DELETE FROM {table} WHERE camera = ? AND start < ?", (camera_name, cutoff))
            connection.execute("DELETE FROM alarms WHERE raised < ? AND cleared IS NOT NULL", (cutoff,))
            expired_ids = self._query_rows(_EXPIRED_SNAPSHOTS_QUERY, snapshot_cutoff, max_snapshot_bytes)
            connection.executemany("DELETE FROM pictures WHERE alarm = ?", expired_ids)
            connection.executemany("UPDATE alarms SET has_picture = 0 WHERE id = ?", expired_ids)

    def get_trend(self, camera_name: str, boundaries: Iterable[int]) -> dict[int, IntervalStatistics]:
        """Return the sum between each two consecutive `boundaries`, which are multiples of a minute, by start time."""
        return {start: self.get_total(camera_name, start, end) for start, end in pairwise(boundaries)}

    @_wrap_database_access
    def get_total(self, camera_name: str, start: int, end: int) -> IntervalStatistics:
        """Return the sum from `start` to `end`, which must be multiples of a minute."""
        records = self._buffer.get_statistics(camera_name, start, end)
        for period, range_start, range_end in _split_range(start, end):
            records += schema.read_statistics(self._connection, period, camera_name, range_start, range_end)
        return records[0] if len(records) == 1 else IntervalStatistics.merge(records)

    def get_alarms(
        self, limit: int, camera_name: str | None = None, start: float = 0, end: float = math.inf
    ) -> list[Alarm]:
        """Return the last `limit` alarms raised from `start` to `end`, newest first, of one camera or of all."""
        clause = "raised >= ?1 AND raised < ?2 AND (?3 IS NULL OR camera = ?3) ORDER BY raised DESC LIMIT ?4"
        candidates = self._query_alarms_with_pending(clause, start, end, camera_name, limit)
        alarms = [
            alarm
            for alarm in candidates.values()
            if start <= alarm.raised_at < end and camera_name in (None, alarm.camera)
        ]
        alarms.sort(key=lambda alarm: (alarm.raised_at, alarm.id), reverse=True)
        return alarms[:limit]

    def get_alarm(self, alarm_id: int) -> Alarm | None:
        return self._query_alarms_with_pending("id = ?", alarm_id).get(alarm_id)

    def get_open_alarms(self) -> list[Alarm]:
        """Return the alarms that are active or unacknowledged, in order of id."""
        candidates = self._query_alarms_with_pending("cleared IS NULL OR acknowledged IS NULL")
        return [alarm for _, alarm in sorted(candidates.items()) if alarm.is_open]

    @_wrap_database_access
    def get_last_alarm_id(self) -> int:
        # In a recovered database, a snapshot may have outlived its alarm.
        rows = self._query_rows("SELECT max(id) FROM alarms UNION ALL SELECT max(alarm) FROM pictures")
        stored_ids = [alarm_id or 0 for (alarm_id,) in rows]
        return max(*stored_ids, *self._buffer.alarms)

    @_wrap_database_access
    def get_snapshot(self, alarm_id: int) -> bytes | None:
        if alarm_id in self._buffer.snapshots:
            return self._buffer.snapshots[alarm_id].jpeg
        rows = self._query_rows("SELECT jpeg FROM pictures WHERE alarm = ?", alarm_id)
        return rows[0][0] if rows else None

    def _query_rows(self, query: str, *parameters: Any) -> list[Any]:
        return self._connection.execute(query, parameters).fetchall()

    @_wrap_database_access
    def _query_alarms_with_pending(self, where_clause: str, *parameters: Any) -> dict[int, Alarm]:
        """Return, by id, the stored alarms that match and all pending alarms, which the caller must filter."""
        return schema.read_alarms(self._connection, where_clause, *parameters) | self._buffer.alarms

    @_wrap_database_access
    def _load_settings(self) -> None:
        schema.ensure_schema(self._connection, self._path)
        self._settings = schema.read_settings(self._connection)

    def _load_buffer_file(self) -> None:
        """Make the writes pending that the previous run could not commit."""
        if not self._buffer_path.exists():
            return
        try:
            buffer = WriteBuffer.read_file(self._buffer_path)
        except sqlite3.DatabaseError as error:
            if not recovery.is_damage_error(error):
                raise build_open_error(self._buffer_path, error) from None
            damaged_path = recovery.rename_damaged_file(self._buffer_path)
            self._damage_messages.append(f"{self._buffer_path.name} was damaged, and is kept as {damaged_path.name}.")
            return
        if buffer.settings.get(_BUFFER_ID_KEY) != self._settings.get(_BUFFER_ID_KEY):
            self._buffer = buffer
            self._settings.update(buffer.settings)

    def _replace_database(self) -> None:
        self._connection.close()
        try:
            self._damage_messages.append(recovery.replace_damaged_database(self._path))
        except (sqlite3.Error, OSError) as error:
            raise sqlite3.OperationalError(f"it is damaged, and cannot be replaced: {error}") from None
        finally:
            self._connection = schema.connect_database(self._path, _BUSY_TIMEOUT_SECONDS)
        self._buffer.settings.update(self._settings)


def build_open_error(path: Path, error: sqlite3.Error) -> CoalError:
    """Return the error for a database that cannot be read at startup."""
    if recovery.is_lock_error(error):
        return CoalError(f"{path}: is locked by another program; end that program's transaction")
    return CoalError(f"{path}: cannot be opened ({error}); fix it, or set another data directory")


def _find_cutoff(recorded_hours: list[int], days: float) -> float:
    """Return the time before which rows are older than `days`. `recorded_hours` are start times, newest first."""
    hour_count = math.ceil(days * DAY / HOUR)
    return recorded_hours[hour_count] if hour_count < len(recorded_hours) else -math.inf


def _split_range(start: int, end: int) -> list[tuple[int, int, int]]:
    """Return the (period, start, end) queries that cover a range, using the hourly table where possible."""
    hours_start = round_up(start, HOUR)
    hours_end = round_down(end, HOUR)
    if hours_start < hours_end:
        return [(MINUTE, start, hours_start), (HOUR, hours_start, hours_end), (MINUTE, hours_end, end)]
    return [(MINUTE, start, end)]
