import pytest
from service_helpers import FakeWorker, make_plant

from coal_d2.service.alarms import Alarm, is_outside_band
from coal_d2.service.config.camera import BandConfig
from coal_d2.service.messages import DetectionReport


def test_alarm_json_has_the_published_field_names():
    alarm = Alarm(7, "a", "oversize", "large", raised_at=1, cleared_at=2, acknowledged_at=3, count=4, has_snapshot=True)
    assert alarm.to_json() == {
        "id": 7,
        "camera": "a",
        "kind": "oversize",
        "message": "large",
        "raised": 1,
        "cleared": 2,
        "acknowledged": 3,
        "count": 4,
        "has_picture": True,
        "active": False,
    }


def test_band_alarm_has_a_delay_and_hysteresis(tmp_path):
    band = {"figure": "d50_mm", "high": 60, "seconds": 20, "hysteresis": 10}
    worker = FakeWorker(make_plant(tmp_path, bands=[band]))
    assert worker.run(14, size_mm=80)["band_alarm"] == 0
    assert worker.run(10, size_mm=40)["band_alarm"] == 0  # restarts the delay
    assert worker.run(14, size_mm=80)["band_alarm"] == 0
    assert worker.run(14, size_mm=80)["band_alarm"] == 1
    assert worker.run(60, size_mm=55)["band_alarm"] == 1  # within the hysteresis
    assert worker.run(60, size_mm=None)["band_alarm"] == 1  # the value is stale
    assert worker.run(20, size_mm=40)["band_alarm"] == 0
    assert worker.run(60, size_mm=55)["band_alarm"] == 0


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"low": 10}, True), ({"low": 5}, None), ({"high": 10}, False), ({"high": 5}, None)],
)
def test_percentile_among_the_fines_is_compared_by_its_upper_bound(limits, expected):
    band = BandConfig(figure="d50_mm", **limits)
    assert is_outside_band(band, {"d50_mm": None, "d50_under_mm": 8}, is_alarm_active=False) is expected


def test_consecutive_detections_merge_into_one_alarm_with_the_largest_snapshot(tmp_path):
    plant = make_plant(tmp_path)
    worker = FakeWorker(plant)
    for size in (200, 300, 250):
        worker.send(DetectionReport("oversize", "", size, message=str(size), snapshot=b"%d" % size))
        assert worker.run(4, size_mm=50)["oversize_alarm"] == 1
    assert worker.run(10, size_mm=50)["oversize_alarm"] == 0
    plant.stop()

    store = make_plant(tmp_path).store
    (alarm,) = store.get_alarms(limit=10)
    assert (alarm.count, alarm.message) == (3, "300")
    assert store.get_snapshot(alarm.id) == b"300"


def test_restart_clears_active_alarms_but_keeps_them_open_until_acknowledged(tmp_path):
    worker = FakeWorker(make_plant(tmp_path))
    worker.send(DetectionReport("oversize", "", 200, "large", None))
    worker.send(DetectionReport("foreign", "rod", 900, "rod", None))
    worker.plant.stop()

    restarted_plant = make_plant(tmp_path)
    foreign_alarm, oversize_alarm = restarted_plant.store.get_alarms(limit=10)
    assert not foreign_alarm.is_active
    restarted_plant.alarms.acknowledge(oversize_alarm, worker.now)
    assert restarted_plant.alarms.get_open_alarms() == [foreign_alarm]


def test_alarm_delay_is_not_extended_when_the_clock_is_set_back(tmp_path):
    worker = FakeWorker(make_plant(tmp_path, bands=[{"figure": "d50_mm", "high": 60, "seconds": 20}]))
    worker.run(10, size_mm=80)
    worker.now -= 3600
    assert worker.run(24, size_mm=80)["band_alarm"] == 1
