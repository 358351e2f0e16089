import numpy as np
import pytest

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.shape import find_truncated_sides, measure_shape
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.loads import PRESETS
from coal_d2.simulation.simulator import Simulation
from coal_d2.utils.errors import CoalError


def render_lumps(preset):
    return Simulation(preset).render_image(0)[1].lumps


@pytest.mark.parametrize("preset", PRESETS)
def test_seed_determines_the_image(preset):
    image, repeated_image, other_image = (Simulation(preset, 200, 160, seed=s).render_image(3)[0] for s in (1, 1, 2))
    assert np.array_equal(image, repeated_image)
    assert not np.array_equal(image, other_image)


@pytest.mark.parametrize("class_name", ["coal", "gangue"])
def test_single_class_preset_has_only_that_class(class_name):
    assert set(render_lumps(class_name).names) == {class_name}


def test_heap_preset_has_hundreds_of_lumps():
    assert len(render_lumps("heap")) > 200


def test_empty_preset_has_no_lumps():
    assert len(render_lumps("empty")) == 0


def test_true_sizes_match_the_minimum_feret_diameters_of_the_masks():
    _, scene = Simulation("layer").render_image(0)
    is_inside = ~find_truncated_sides(scene.lumps).any(1)
    diameters = [measure_shape(crop, Calibration()).feret_min for crop in scene.lumps[is_inside].crops]
    assert len(diameters) > 10
    assert diameters == pytest.approx(scene.sizes[is_inside], abs=1.6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 31}, "--size must be at least 32"),
        ({"mm_per_pixel": 0}, "--mm-per-pixel"),
        ({"uniformity": float("nan")}, "--uniformity"),
        ({"seed": -1}, "--seed"),
        ({"size_mm": 641}, "larger than the frame"),
        ({"size_mm": 0.1}, "raise --size-mm"),
        ({"preset": "unknown"}, "choose one of"),
    ],
)
def test_invalid_parameter_raises_an_error_that_names_the_option(arguments, message):
    with pytest.raises(CoalError, match=message):
        Simulation(**arguments).render_image(0)


def test_texture_directory_changes_the_image(tmp_path):
    write_simulated_dataset(Simulation("gangue"), tmp_path, {"train": 2})
    procedural_image, _ = Simulation("layer", 200, 160).render_image(0)
    textured_image, scene = Simulation("layer", 200, 160, texture_directory=tmp_path).render_image(0)
    assert len(scene.lumps) > 0
    assert not np.array_equal(procedural_image, textured_image)
