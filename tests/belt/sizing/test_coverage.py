import numpy as np
import pytest

from coal_d2 import Segmenter
from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.coverage import measure_coverage
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.surface import EMPTY_BELT, FINES


def test_areas_match_a_manual_calculation(make_lumps_on_fines):
    lumps = make_lumps_on_fines([(400, 400, 1400, 2400)], loaded_fraction=0.5)
    coverage = measure_coverage(lumps, Calibration.from_scale(2))
    assert coverage.belt_area == pytest.approx(8000**2, rel=0.01)
    assert coverage.load_fraction == pytest.approx(0.5, rel=0.01)
    assert coverage.fines_fraction == pytest.approx(0.75, rel=0.01)


def test_load_is_relative_to_the_roi(make_lumps_on_fines):
    calibration = Calibration(roi_polygon=np.array([[0, 0], [2500, 0], [2500, 4000], [0, 4000]], np.float32))
    coverage = measure_coverage(make_lumps_on_fines([], loaded_fraction=0.5), calibration)
    assert coverage.load_fraction == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("model", ["rt", "dirunet"])
def test_pretrained_models_measure_load_and_fines(model):
    segmenter = Segmenter.load(model)
    for preset, tolerance in {"run-of-mine": 0.15, "layer": 0.06, "empty": 0.02}.items():
        batch = Batch()
        surface_labels = []
        for index in range(3):
            image, sample = Simulation(preset, 384, 288, seed=77).render_image(index)
            batch.add_image(segmenter(image))
            surface_labels.append(sample.surface)
        expected_load = np.mean(np.not_equal(surface_labels, EMPTY_BELT))
        expected_fines = np.mean(np.equal(surface_labels, FINES))
        coverage = batch.coverage
        assert coverage.load_area / coverage.belt_area == pytest.approx(expected_load, abs=tolerance), preset
        assert coverage.fines_area / coverage.belt_area == pytest.approx(expected_fines, abs=tolerance), preset
