from disc_belt import make_interval_statistics
from service_helpers import START_TIME, FakeWorker, lock_database, make_plant

from coal_d2.service.messages import DetectionReport
from coal_d2.service.store import DATABASE_FILE_NAME, HOUR, Store


def test_full_disk_raises_an_alarm_and_loses_no_data(tmp_path):
    plant = make_plant(tmp_path)
    worker = FakeWorker(plant)
    snapshot = bytes(100_000)
    plant.store._connection.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk
    worker.send(DetectionReport("oversize", "", 200, "large", snapshot))
    values = worker.run(120, size_mm=50)
    assert values["quality"]["d50_mm"] == "good"
    assert plant.readings.service_alarm_count == 1
    assert plant.store.get_total("a", START_TIME, START_TIME + HOUR).lump_count == 600
    assert plant.store.get_snapshot(1) == snapshot

    plant.store._connection.execute("PRAGMA max_page_count = 1000000")
    worker.send(DetectionReport("foreign", "rod", 200, "rod", None))  # a new alarm triggers a flush
    worker.run(2, size_mm=50)
    assert plant.readings.service_alarm_count == 0
    plant.stop()

    reopened_store = Store(tmp_path / DATABASE_FILE_NAME)
    assert reopened_store.get_total("a", START_TIME, START_TIME + HOUR).lump_count == 610
    assert reopened_store.get_snapshot(1) == snapshot


def test_locked_database_moves_no_tonnes_into_the_next_shift(tmp_path):
    worker = FakeWorker(make_plant(tmp_path))
    worker.now = START_TIME + 6 * HOUR - 10
    assert worker.run(8, size_mm=50)["shift_tonnes"] == 4
    with lock_database(tmp_path):
        assert worker.run(4, size_mm=50)["shift_tonnes"] == 2


def test_shift_total_is_read_once_the_database_is_unlocked(tmp_path, monkeypatch):
    monkeypatch.setattr("coal_d2.service.plant._FLUSH_PERIOD_SECONDS", 0)
    plant = make_plant(tmp_path)
    plant.store.add_statistics("a", START_TIME, make_interval_statistics(50, tonnes=100))
    plant.store.flush()
    worker = FakeWorker(plant)
    with lock_database(tmp_path):
        worker.run(2, size_mm=50)
    assert worker.run(2, size_mm=50)["shift_tonnes"] == 102


def test_worker_can_start_while_the_database_is_locked(tmp_path):
    plant = make_plant(tmp_path)
    plant.cameras["a"].save_background_model(b"background")
    plant.store.flush()
    with lock_database(tmp_path):
        assert plant.cameras["a"].build_worker_spec().background_model == b"background"
