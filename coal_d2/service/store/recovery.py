"""Replacement of a damaged history database with a copy of its readable rows."""

import itertools
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.io.files import write_atomically
from coal_d2.service.store import schema
from coal_d2.service.store.schema import HOUR, MINUTE, TABLE_BY_PERIOD

# In order of importance, because the disk may fill up during the copy.
_KEY_COLUMNS_BY_TABLE = {
    "settings": ("camera", "name"),
    "alarms": ("id",),
    "hours": ("camera", "start"),
    "minutes": ("camera", "start"),
    "pictures": ("alarm",),
}
_MISSING_HOURS_QUERY = f"SELECT camera, start - start % {HOUR} FROM minutes EXCEPT SELECT camera, start FROM hours"
_PRIMARY_ERROR_CODE_MASK = 0xFF


def is_damage_error(error: Exception | None) -> bool:
    return _get_primary_error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_lock_error(error: Exception | None) -> bool:
    return _get_primary_error_code(error) == sqlite3.SQLITE_BUSY


def _get_primary_error_code(error: Exception | None) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_OK) & _PRIMARY_ERROR_CODE_MASK


def replace_damaged_database(path: Path) -> str:
    """Rename the database at `path`, and create a new one there with the rows that can still be read.

    Returns:
        A message for the operator, which names the renamed file and the tables that lost rows.
    """
    with write_atomically(path) as temporary_path:
        with (
            closing(schema.connect_database(path)) as source,
            closing(schema.create_database(temporary_path)) as target,
        ):
            source.execute("PRAGMA writable_schema = ON")  # without this, SQLite reads nothing from a truncated file
            incomplete_tables = [table for table in _KEY_COLUMNS_BY_TABLE if not _copy_table(source, target, table)]
            _write_missing_hours(target)
        damaged_path = rename_damaged_file(path)

    message = f"{path.name} was damaged, and is kept as {damaged_path.name}. Its readable rows are in a new database."
    if incomplete_tables:
        message += f" Rows are missing from these tables: {', '.join(incomplete_tables)}."
    if "settings" in incomplete_tables:
        message += " Check each camera's scale and outline."
    return message


def rename_damaged_file(path: Path) -> Path:
    """Rename a database and its journal to the first unused name of the form `NAME.damaged-N.sqlite`."""
    candidates = (path.with_stem(f"{path.stem}.damaged-{number}") for number in itertools.count(1))
    damaged_path = next(candidate for candidate in candidates if not candidate.exists())
    with suppress(FileNotFoundError):
        Path(f"{path}-journal").rename(f"{damaged_path}-journal")
    return path.rename(damaged_path)


def _copy_table(source: sqlite3.Connection, target: sqlite3.Connection, table: str) -> bool:
    """Copy the rows before the first damaged page and after the last. Return whether all rows were copied."""
    is_complete = _copy_rows(source, target, table, "ASC")
    if not is_complete:
        _copy_rows(source, target, table, "DESC")
    return is_complete


def _copy_rows(source: sqlite3.Connection, target: sqlite3.Connection, table: str, direction: str) -> bool:
    """Copy rows in the order of their keys until an error occurs. Return whether all rows were copied."""
    order = ", ".join(f"{column} {direction}" for column in _KEY_COLUMNS_BY_TABLE[table])
    is_complete = True
    try:
        for row in source.execute(f"SELECT * FROM {table} ORDER BY {order}"):
            if table in TABLE_BY_PERIOD.values() and not _is_valid_statistics_row(row):
                is_complete = False
            else:
                schema.write_row(target, table, row)
    except sqlite3.DatabaseError as error:
        if is_lock_error(error):
            raise
        is_complete = False
    try:
        target.commit()
    except sqlite3.OperationalError:  # the disk is full
        target.rollback()
        is_complete = False
    return is_complete


def _is_valid_statistics_row(row: tuple[object, ...]) -> bool:
    _camera_name, start, *values = row
    try:
        schema.deserialize_statistics(values)
    except schema.InvalidRowError:
        return False
    return isinstance(start, int)


def _write_missing_hours(connection: sqlite3.Connection) -> None:
    with connection:
        for camera_name, start in connection.execute(_MISSING_HOURS_QUERY).fetchall():
            minutes = schema.read_statistics(connection, MINUTE, camera_name, start, start + HOUR)
            schema.write_statistics(connection, HOUR, camera_name, start, IntervalStatistics.merge(minutes))
