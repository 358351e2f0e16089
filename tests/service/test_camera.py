import pytest
from service_helpers import FakeWorker, make_plant


@pytest.fixture
def worker(tmp_path):
    """A camera that has measured 50 mm lumps for 10 seconds."""
    worker = FakeWorker(make_plant(tmp_path))
    worker.run(10, size_mm=50)
    return worker


def assert_values(values, *, d50_mm, quality, tonnes_per_hour, camera_alarm=0):
    if d50_mm is None:
        assert values["d50_mm"] is None
    else:
        assert values["d50_mm"] == pytest.approx(d50_mm, rel=0.06)
    assert values["quality"]["d50_mm"] == quality
    assert values["tonnes_per_hour"] == tonnes_per_hour
    assert values["camera_alarm"] == camera_alarm


def test_values_are_good_while_material_passes(worker):
    assert_values(worker.run(2, size_mm=50), d50_mm=50, quality="good", tonnes_per_hour=1800)


def test_sizes_are_stale_on_an_empty_belt(worker):
    assert_values(worker.run(10), d50_mm=50, quality="stale", tonnes_per_hour=0)


def test_values_are_bad_and_empty_during_a_fault(worker):
    assert_values(worker.run(10, state="fouled"), d50_mm=None, quality="bad", tonnes_per_hour=None, camera_alarm=1)


def test_sizes_from_before_a_fault_do_not_reappear(worker):
    worker.run(10, state="fouled")
    assert_values(worker.run(10), d50_mm=None, quality="stale", tonnes_per_hour=0)
    assert_values(worker.run(10, size_mm=80), d50_mm=80, quality="good", tonnes_per_hour=1800)


def test_totals_accumulate_across_a_fault(worker):
    worker.run(10, state="fouled")
    values = worker.run(10, size_mm=80)
    assert values["lumps"] == 100
    assert values["shift_tonnes"] == 10
    assert values["unacknowledged"] == 1
