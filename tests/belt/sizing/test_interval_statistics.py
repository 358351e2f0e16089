from dataclasses import fields, replace

import numpy as np
import pytest

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.coverage import AreaCoverage
from coal_d2.belt.sizing.interval_statistics import BIN_COUNT, BIN_EDGES, SCALAR_COLUMNS, IntervalStatistics
from coal_d2.belt.sizing.mass import MassModel
from coal_d2.belt.sizing.summary import summarize
from coal_d2.simulation.simulator import Simulation


def make_statistics(size, tonnes=1.0, seconds=60.0):
    """Return the statistics of 10 lumps of coal of one size."""
    histogram = np.zeros(BIN_COUNT)
    histogram[np.searchsorted(BIN_EDGES, size) - 1] = tonnes
    return IntervalStatistics(
        seconds=seconds, lump_count=10, tonnes=tonnes, class_tonnes={"coal": tonnes}, histogram=histogram
    )


@pytest.mark.parametrize("coverage", [AreaCoverage(), AreaCoverage(100, 30, 100, 90, 25, 10, 10)], ids=["layer", "bed"])
def test_metrics_match_the_summary_of_the_batch(coverage):
    batch = Batch(Calibration.from_scale(1))
    for index in range(6):
        _, sample = Simulation("layer").render_image(index)
        batch.add_image(sample.lumps)
    batch.coverage = coverage
    batch.min_resolved_size = 16
    metrics = IntervalStatistics.from_batch(batch, seconds=2, distance=1000, belt_width=640).compute_metrics()
    summary = summarize(batch)
    for key in ("d10_mm", "d10_under_mm", "d50_mm", "d80_mm", "fines_area_percent", "load_area_percent"):
        assert (metrics[key] or 0) == pytest.approx(summary[key] or 0, rel=0.015), key
    assert metrics["gangue_percent"] == pytest.approx(summary["gangue_percent"]["mass"])


def test_merged_percentiles_come_from_the_summed_histogram():
    merged = IntervalStatistics.merge([make_statistics(20, tonnes=9), make_statistics(200, tonnes=1)])
    metrics = merged.compute_metrics()
    assert (metrics["d50_mm"], metrics["d80_mm"]) == pytest.approx((20, 20), rel=0.06)
    assert metrics["tonnes"] == 10
    assert metrics["tonnes_per_hour"] == 300


def test_default_class_does_not_dilute_the_gangue_percentage():
    unclassified = replace(make_statistics(50), class_tonnes={"lump": 4})
    classified = replace(make_statistics(50), class_tonnes={"coal": 3, "gangue": 1})
    assert IntervalStatistics.merge([unclassified, classified]).compute_metrics()["gangue_percent"] == 25


@pytest.fixture
def fines_bed_metrics():
    """A bed of fines, 0.5 m wide and 2 m long, with a density of 1.5 and a `tonnes_factor` of 2."""
    batch = Batch(
        Calibration.from_scale(1),
        MassModel(densities={"lump": 1.5}, tonnes_factor=2),
        coverage=AreaCoverage(belt_area=1, classified_area=1, load_area=0.5, fines_area=0.5),
        min_resolved_size=16,
    )
    return IntervalStatistics.from_batch(batch, seconds=1, distance=2000, belt_width=1000).compute_metrics()


def test_bed_mass_follows_from_its_width_and_the_tonnes_factor(fines_bed_metrics):
    assert fines_bed_metrics["tonnes"] == pytest.approx(2 * (0.1 * 0.5**2) * 2 * 0.6 * 1.5)


def test_bed_of_fines_has_good_quality_and_bounded_percentiles(fines_bed_metrics):
    assert fines_bed_metrics["quality"] == "good"
    assert fines_bed_metrics["d50_mm"] is None
    assert fines_bed_metrics["d50_under_mm"] == 16


def test_interval_with_mostly_faults_has_only_counts():
    metrics = replace(make_statistics(50, seconds=20), bad_seconds=40).compute_metrics()
    assert metrics["quality"] == "bad"
    assert metrics["d50_mm"] is None
    assert metrics["tonnes_per_hour"] is None
    assert metrics["lumps"] == 10


def test_empty_belt_is_stale_with_zero_throughput():
    metrics = IntervalStatistics(seconds=60).compute_metrics()
    assert metrics["quality"] == "stale"
    assert metrics["d50_mm"] is None
    assert metrics["tonnes_per_hour"] == 0


def test_database_columns_are_stable():
    expected = "seconds bad_seconds lumps oversize foreign tonnes distance judged loaded fine fine_tonnes finest"
    assert " ".join(SCALAR_COLUMNS.values()) == expected


def test_every_scalar_field_has_a_database_column():
    assert [field.name for field in fields(IntervalStatistics)] == [*SCALAR_COLUMNS, "class_tonnes", "histogram"]


def test_metric_keys_are_stable():
    assert " ".join(IntervalStatistics().compute_metrics()) == (
        "quality d10_mm d10_under_mm d50_mm d50_under_mm d80_mm d80_under_mm fines_area_percent load_area_percent "
        "gangue_percent speed_m_s tonnes_per_hour seconds lumps oversize foreign tonnes class_percent"
    )
