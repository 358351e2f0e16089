import json

import pytest
from helpers import make_box_lumps

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.summary import summarize


@pytest.fixture
def layer_summary():
    """Coal of 10 mm, gangue of 20 mm, and truncated coal of 40 mm."""
    boxes = [(10, 10, 30, 30), (50, 50, 90, 90), (0, 200, 80, 290)]
    batch = Batch(Calibration.from_scale(0.5))
    batch.add_image(make_box_lumps(boxes, [0, 1, 0], size=(10**5, 10**5)), min_size_px=14)
    return summarize(batch, window=(8, 13), oversize=15)


@pytest.fixture
def bed_summary(make_lumps_on_fines):
    """One lump of 1000 mm that covers 35% of a bed of fines, which are smaller than 8 mm."""
    batch = Batch(Calibration.from_scale(0.5))
    batch.add_image(make_lumps_on_fines([(200, 200, 2200, 3000)]))
    return summarize(batch, window=(6, 13))


def test_truncated_lumps_are_counted_but_not_as_complete(layer_summary):
    assert layer_summary["count"] == 3
    assert layer_summary["count_whole"] == 2
    assert layer_summary["oversize"]["count"] == 2


def test_gangue_percentage_for_each_basis(layer_summary):
    assert layer_summary["gangue_percent"] == pytest.approx({"count": 50, "area": 80, "mass": 1840 / 19.8}, rel=1e-3)


def test_window_percentage_is_by_mass(layer_summary):
    assert layer_summary["window"]["mass_percent"] == pytest.approx(140 / 19.8, rel=1e-3)


def test_sieve_below_the_resolution_causes_a_warning(layer_summary):
    assert "resolution limit is 7 mm" in layer_summary["warnings"][-1]


@pytest.mark.parametrize("fixture_name", ["layer_summary", "bed_summary"])
def test_summary_is_strict_json(fixture_name, request):
    summary = request.getfixturevalue(fixture_name)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_area_percentages_of_a_bed(bed_summary):
    assert bed_summary["fines_area_percent"] == pytest.approx(65, abs=0.5)
    assert bed_summary["load_area_percent"] == 100


def test_percentile_within_the_fines_has_only_an_upper_bound(bed_summary):
    assert bed_summary["d10_mm"] is None
    assert bed_summary["d50_mm"] is None
    assert bed_summary["d50_under_mm"] == 8


def test_percentile_above_the_fines_has_a_value(bed_summary):
    assert bed_summary["d80_mm"] == pytest.approx(1000, rel=0.01)
    assert bed_summary["d80_under_mm"] is None


def test_window_that_starts_within_the_fines_has_no_percentage(bed_summary):
    assert bed_summary["window"]["mass_percent"] is None


def test_size_classes_within_the_fines_are_merged(bed_summary):
    rows = bed_summary["size_classes"]
    assert (rows[0]["from"], rows[0]["to"]) == (0, 13)
    assert rows[0]["mass_percent"] == pytest.approx(65, abs=0.5)
    assert sum(row["mass_percent"] for row in rows) == pytest.approx(100)


def test_load_of_only_fines(make_lumps_on_fines):
    batch = Batch(Calibration.from_scale(0.5))
    batch.add_image(make_lumps_on_fines([]))
    summary = summarize(batch)
    assert summary["fines_area_percent"] == 100
    assert summary["d80_mm"] is None
    assert summary["d80_under_mm"] == 8


def test_area_percentages_are_none_without_a_surface_map():
    batch = Batch()
    batch.add_image(make_box_lumps([(10, 10, 30, 30)]))
    summary = summarize(batch)
    assert summary["load_area_percent"] is None
    assert summary["fines_area_percent"] is None


def test_empty_uncalibrated_batch():
    summary = summarize(Batch())
    assert summary["count"] == 0
    assert summary["d50_px"] is None
    assert "pixels" in summary["warnings"][0]
