import pytest
from helpers import make_box_lumps

from coal_d2 import CoalError
from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.mass import MassModel, build_mass_model, parse_densities
from coal_d2.belt.sizing.shape import measure_shape


def test_mass_is_that_of_an_ellipsoid_with_the_class_density():
    (crop,) = make_box_lumps([(10, 10, 30, 30)]).crops
    shape = measure_shape(crop, Calibration.from_scale(0.5))
    assert MassModel().compute_grams(shape, "Coal") == pytest.approx(2 / 3 * 100 * 7 * 1.4 / 1000)


def test_densities_are_parsed_with_a_decimal_point_or_comma():
    assert parse_densities(["coal=1.35", "a=b=2,6"]) == {"coal": 1.35, "a=b": 2.6}


@pytest.mark.parametrize("entry", ["1.4", "=1.4", "coal=", "coal=heavy"])
def test_malformed_density_is_rejected(entry):
    with pytest.raises(CoalError, match="CLASS=T_PER_M3"):
        parse_densities([entry])


def test_densities_override_the_defaults_by_normalized_name():
    model = build_mass_model({" Coal": 1.3}, ["COAL", "gangue"])
    assert model.densities == {"coal": 1.3, "gangue": 2.3}


def test_density_of_an_unknown_class_is_rejected():
    with pytest.raises(CoalError, match="no class 'caol'"):
        build_mass_model({"caol": 1.3}, ["coal"])


def test_any_class_is_accepted_if_the_classes_are_unknown():
    assert build_mass_model({"ore": 4.5}, None).densities["ore"] == 4.5


@pytest.mark.parametrize("density", [0, -1, 1400, float("nan")])
def test_density_out_of_range_is_rejected(density):
    with pytest.raises(CoalError, match="t/m3"):
        build_mass_model({"coal": density}, ["coal"])


@pytest.mark.parametrize(("densities", "expected"), [({}, 1.4), ({"coal": 1.3}, 1.3), ({"煤": 1.5}, 1.5)])
def test_density_of_coal_applies_in_any_language(densities, expected):
    model = build_mass_model(densities, ["煤", "矸石"])
    assert model.get_density("煤") == expected
    assert model.fines_density == expected
