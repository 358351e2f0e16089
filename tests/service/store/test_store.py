import re
import sqlite3
import subprocess
from contextlib import closing

import pytest
from disc_belt import make_interval_statistics
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from service_helpers import START_TIME, lock_database, make_plant, require_program

from coal_d2 import CoalError
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.tracking.background import BackgroundModel
from coal_d2.service.alarms import Alarm
from coal_d2.service.config.plant import RetentionConfig
from coal_d2.service.store import DATABASE_FILE_NAME, DAY, HOUR, MINUTE, Store

MINUTE_COUNT = 300


@pytest.fixture(scope="module")
def five_hour_store(tmp_path_factory):
    """Minute i has i tonnes. The last minutes are not flushed."""
    store = Store(tmp_path_factory.mktemp("store") / DATABASE_FILE_NAME)
    for minute in range(MINUTE_COUNT):
        store.add_statistics("a", START_TIME + minute * MINUTE, make_interval_statistics(50, tonnes=minute))
        if minute in (100, 250):
            store.flush()
    return store


@given(
    first_minute=st.integers(0, MINUTE_COUNT - 1),
    length=st.integers(1, MINUTE_COUNT),
    step=st.sampled_from([1, 7, 60, 120, 500]),
)
def test_trend_step_is_the_sum_of_its_minutes(five_hour_store, first_minute, length, step):
    start = START_TIME + first_minute * MINUTE
    end = start + length * MINUTE
    trend = five_hour_store.get_trend("a", [*range(start, end, step * MINUTE), end])
    expected = {}
    for minute in range(first_minute, first_minute + length, step):
        end_minute = min(minute + step, first_minute + length, MINUTE_COUNT)
        expected[START_TIME + minute * MINUTE] = sum(range(minute, end_minute))
    assert {timestamp: statistics.tonnes for timestamp, statistics in trend.items()} == expected


NOW = START_TIME + HOUR // 2  # a whole hour in UTC


@pytest.fixture
def ten_day_store(tmp_path):
    """Has a tonne in each hour of the ten days up to NOW, and five alarms with a 0.4 MB snapshot."""
    store = Store(tmp_path / DATABASE_FILE_NAME)
    for timestamp in range(NOW - 10 * DAY, NOW + 1, HOUR):
        store.add_statistics("a", timestamp, make_interval_statistics(50))
    for alarm_id, age_days in enumerate((9, 4, 3, 2, 1), start=1):
        timestamp = NOW - age_days * DAY
        alarm = Alarm(alarm_id, "a", "oversize", "", raised_at=timestamp, cleared_at=timestamp, has_snapshot=True)
        store.put_alarm(alarm, bytes(400_000))
    store.flush()
    return store


@pytest.fixture
def pruned_store(ten_day_store):
    ten_day_store.prune(RetentionConfig(days=5, picture_megabytes=1), NOW)
    return ten_day_store


@pytest.mark.parametrize("step", [HOUR // 2, 10 * DAY], ids=["minutes", "hours"])
def test_prune_deletes_expired_statistics(pruned_store, step):
    trend = pruned_store.get_trend("a", range(NOW - 10 * DAY, NOW + 1, step))
    assert sum(statistics.tonnes for statistics in trend.values()) == 5 * 24


def test_prune_deletes_expired_snapshots(ten_day_store):
    ten_day_store.prune(RetentionConfig(picture_days=2.5), NOW)
    assert [alarm.id for alarm in ten_day_store.get_alarms(limit=9) if alarm.has_snapshot] == [5, 4]


@pytest.mark.parametrize("offset_days", [730, 61, -730])
def test_wrong_clock_expires_nothing(ten_day_store, offset_days):
    for hour in range(3):
        wrong_time = NOW + offset_days * DAY + hour * HOUR
        ten_day_store.add_statistics("a", wrong_time, make_interval_statistics(50))
        ten_day_store.flush()
        ten_day_store.prune(RetentionConfig(), wrong_time)
    ten_day_store.prune(RetentionConfig(), NOW)
    assert ten_day_store.get_total("a", NOW - 10 * DAY, NOW).tonnes == 10 * 24
    assert [alarm.has_snapshot for alarm in ten_day_store.get_alarms(limit=9)] == [True] * 5


def test_prune_deletes_expired_alarms_and_the_oldest_snapshots(pruned_store):
    has_snapshot_by_id = {alarm.id: alarm.has_snapshot for alarm in pruned_store.get_alarms(limit=9)}
    assert list(has_snapshot_by_id.items()) == [(5, True), (4, True), (3, False), (2, False)]
    assert pruned_store.get_snapshot(3) is None


@pytest.fixture
def unflushed_database_path(tmp_path):
    """A database that was locked when a store with a pending tonne, alarm and setting was closed."""
    store = Store(tmp_path / DATABASE_FILE_NAME)
    store.add_statistics("a", START_TIME, make_interval_statistics(50))
    store.put_alarm(Alarm(7, "a", "oversize", "", raised_at=START_TIME), b"jpeg")
    store.put_setting("a", "name", b"value")
    with lock_database(tmp_path):
        with pytest.raises(sqlite3.OperationalError):
            store.flush()
        store.close()
    return tmp_path / DATABASE_FILE_NAME


def test_pending_writes_survive_a_restart(unflushed_database_path):
    store = Store(unflushed_database_path)
    assert store.get_total("a", START_TIME, START_TIME + DAY).tonnes == 1
    assert store.get_last_alarm_id() == 7
    assert store.get_snapshot(7) == b"jpeg"
    assert store.get_setting("a", "name") == b"value"


def test_pending_writes_are_added_once_if_their_file_outlives_the_commit(unflushed_database_path):
    buffer_path = unflushed_database_path.with_name("history.pending.sqlite")
    content = buffer_path.read_bytes()
    Store(unflushed_database_path).flush()
    assert not buffer_path.exists()
    buffer_path.write_bytes(content)
    assert Store(unflushed_database_path).get_total("a", START_TIME, START_TIME + DAY).tonnes == 1


def test_damaged_file_of_pending_writes_is_reported(unflushed_database_path):
    unflushed_database_path.with_name("history.pending.sqlite").write_bytes(b"x" * 4096)
    assert "history.pending.damaged-1.sqlite" in Store(unflushed_database_path).pop_damage_message()


def test_lock_at_startup_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("coal_d2.service.store.store._OPEN_TIMEOUT_SECONDS", 0)
    Store(tmp_path / DATABASE_FILE_NAME).close()
    with lock_database(tmp_path), pytest.raises(CoalError, match=r"history\.sqlite: is locked by another program"):
        Store(tmp_path / DATABASE_FILE_NAME)


def test_documented_backup_waits_for_a_write_and_opens_as_a_history(ten_day_store, tmp_path):
    require_program("sqlite3")
    command = re.search(r"^sqlite3 .*", (ROOT / "docs/service.md").read_text(), re.MULTILINE)[0]
    with lock_database(tmp_path):
        process = subprocess.Popen(command, shell=True, cwd=tmp_path)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
    assert process.wait() == 0
    assert Store(tmp_path / "backup.sqlite").get_total("a", NOW - 10 * DAY, NOW).tonnes == 10 * 24


def test_statistics_fields_are_written_to_their_version_1_columns(tmp_path):
    statistics = IntervalStatistics(
        seconds=1,
        bad_seconds=2,
        lump_count=3,
        oversize_count=4,
        foreign_count=5,
        tonnes=6,
        distance=7,
        classified_seconds=8,
        load_seconds=9,
        fines_seconds=10,
        fines_tonnes=11,
        min_resolved_size=12,
    )
    with closing(Store(tmp_path / DATABASE_FILE_NAME)) as store:
        store.add_statistics("a", START_TIME, statistics)
        store.flush()
    query = """SELECT seconds, bad_seconds, lumps, oversize, "foreign", tonnes, distance, judged, loaded, fine,
        fine_tonnes, finest FROM minutes"""
    with closing(sqlite3.connect(tmp_path / DATABASE_FILE_NAME)) as connection:
        assert connection.execute(query).fetchall() == [tuple(range(1, 13))]


@pytest.fixture
def version_1_plant(tmp_path):
    with closing(sqlite3.connect(tmp_path / DATABASE_FILE_NAME)) as connection:
        connection.executescript((ROOT / "tests/service/history_v1.sql").read_text())
    return make_plant(tmp_path)


def test_version_1_statistics_are_read(version_1_plant):
    metrics = version_1_plant.store.get_total("a", START_TIME, START_TIME + DAY).compute_metrics()
    assert metrics["d50_mm"] == pytest.approx(50, rel=0.06)
    assert metrics["tonnes"] == 1
    assert metrics["gangue_percent"] == 0


def test_version_1_alarms_are_read(version_1_plant):
    expected = Alarm(1, "a", "oversize", "big", raised_at=1898533800, cleared_at=1898533810, has_snapshot=True)
    assert version_1_plant.store.get_alarms(limit=1) == [expected]
    assert version_1_plant.store.get_snapshot(1) == b"jpeg"


def test_version_1_settings_are_read(version_1_plant):
    spec = version_1_plant.cameras["a"].build_worker_spec()
    assert spec.calibration.homography[0, 0] == 2
    assert BackgroundModel.from_bytes(spec.background_model).frame_size.tolist() == [240, 320]


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 2", "format version 2"), ("PRAGMA application_id = 7", "another program")],
)
def test_unsupported_database_is_rejected_unmodified(statement, message, tmp_path):
    path = tmp_path / DATABASE_FILE_NAME
    Store(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    original_content = path.read_bytes()
    with pytest.raises(CoalError, match=message):
        Store(path)
    assert path.read_bytes() == original_content
