"""A damaged database, as the service meets it."""

import os
import sqlite3
from contextlib import closing

import pytest
from disc_belt import make_interval_statistics
from service_helpers import START_TIME, FakeWorker, make_plant

from coal_d2.service.alarms import Alarm
from coal_d2.service.camera_setup import CalibrationOverride
from coal_d2.service.store import DATABASE_FILE_NAME, DAY, HOUR, MINUTE, Store

PAGE_BYTES = 4096
MINUTE_COUNT = 600
HISTORY_START = START_TIME - DAY


@pytest.fixture
def database_path(tmp_path):
    """A database with a tonne in each minute, an alarm with a snapshot, and a scale of 2 mm per pixel."""
    plant = make_plant(tmp_path)
    plant.cameras["a"].setup.set_override(CalibrationOverride(width=320, height=240, mm_per_pixel=2))
    for minute in range(MINUTE_COUNT):
        plant.store.add_statistics("a", HISTORY_START + minute * MINUTE, make_interval_statistics(50))
    plant.store.put_alarm(Alarm(1, "a", "oversize", "", HISTORY_START, HISTORY_START, HISTORY_START), b"jpeg")
    plant.store.flush()
    plant.store.close()
    return tmp_path / DATABASE_FILE_NAME


def clear_page(path, page_index):
    with path.open("r+b") as file:
        file.seek(page_index * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


def clear_root_page(path, name):
    with closing(sqlite3.connect(path)) as connection:
        (page_number,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (name,)).fetchone()
    clear_page(path, page_number - 1)


def get_stored_tonnes(store):
    return store.get_total("a", HISTORY_START - HOUR, START_TIME).tonnes


def count_stored_minutes(store):
    trend = store.get_trend("a", range(HISTORY_START, HISTORY_START + (MINUTE_COUNT + 1) * MINUTE, MINUTE))
    return sum(statistics.seconds > 0 for statistics in trend.values())


def get_storage_alarms(plant):
    return [alarm for alarm in plant.alarms.get_open_alarms() if alarm.kind == "storage"]


@pytest.mark.parametrize("name", ["alarms", "hours", "minutes", "pictures"])
def test_damaged_table_costs_no_tonnes_and_no_scale(database_path, name):
    clear_root_page(database_path, name)
    plant = make_plant(database_path.parent)
    FakeWorker(plant).run(4, size_mm=50)
    plant.stop()
    (alarm,) = get_storage_alarms(plant)
    assert f"tables: {name}." in alarm.message

    restarted_plant = make_plant(database_path.parent)
    assert get_stored_tonnes(restarted_plant.store) == MINUTE_COUNT
    assert restarted_plant.store.get_total("a", START_TIME, START_TIME + HOUR).tonnes == 2
    assert restarted_plant.cameras["a"].setup.calibration.homography[0, 0] == 2


def test_damaged_file_is_kept_unmodified_beside_an_earlier_one(database_path):
    database_path.with_name("history.damaged-1.sqlite").write_bytes(b"earlier")
    clear_root_page(database_path, "alarms")
    damaged_content = database_path.read_bytes()
    (alarm,) = get_storage_alarms(make_plant(database_path.parent))
    assert "history.damaged-2.sqlite" in alarm.message
    assert database_path.with_name("history.damaged-1.sqlite").read_bytes() == b"earlier"
    assert database_path.with_name("history.damaged-2.sqlite").read_bytes() == damaged_content


def test_damage_alarm_is_active_until_it_is_acknowledged(database_path):
    clear_root_page(database_path, "alarms")
    plant = make_plant(database_path.parent)
    worker = FakeWorker(plant)
    worker.run(120)
    assert plant.readings.service_alarm_count == 1
    plant.alarms.acknowledge(get_storage_alarms(plant)[0], worker.now)
    worker.run(2)
    assert plant.readings.service_alarm_count == 0


def test_new_alarm_does_not_get_the_snapshot_of_a_lost_one(database_path):
    clear_root_page(database_path, "alarms")
    plant = make_plant(database_path.parent)
    assert plant.store.get_snapshot(get_storage_alarms(plant)[0].id) is None


def test_alarm_asks_to_check_the_scale_if_the_header_is_damaged(database_path):
    clear_page(database_path, 0)
    (alarm,) = get_storage_alarms(make_plant(database_path.parent))
    assert "scale and outline" in alarm.message


def test_rows_on_both_sides_of_a_damaged_page_are_recovered(database_path):
    middle_row = (HISTORY_START + MINUTE_COUNT // 2 * MINUTE).to_bytes(4)
    clear_page(database_path, database_path.read_bytes().index(middle_row) // PAGE_BYTES)
    store = Store(database_path)
    count_stored_minutes(store)  # finds the damage
    assert 0.75 * MINUTE_COUNT < count_stored_minutes(store) < MINUTE_COUNT
    assert "minutes" in store.pop_damage_message()


def test_truncated_file_is_recovered(database_path):
    os.truncate(database_path, database_path.stat().st_size - PAGE_BYTES)
    assert get_stored_tonnes(Store(database_path)) == MINUTE_COUNT


def test_malformed_row_is_dropped(database_path):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE minutes SET classes = CAST(x'ff' AS TEXT) WHERE start = ?", (HISTORY_START,))
    assert count_stored_minutes(Store(database_path)) == MINUTE_COUNT - 1


def test_running_service_keeps_its_settings_when_the_file_is_overwritten(database_path):
    plant = make_plant(database_path.parent)
    database_path.write_bytes(b"x" * PAGE_BYTES)
    FakeWorker(plant).run(4, size_mm=50)
    plant.stop()
    restarted_plant = make_plant(database_path.parent)
    assert restarted_plant.cameras["a"].setup.calibration.homography[0, 0] == 2
    assert restarted_plant.store.get_total("a", START_TIME, START_TIME + HOUR).tonnes == 2
