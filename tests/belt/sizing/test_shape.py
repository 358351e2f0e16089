import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.shape import find_truncated_sides, measure_shape
from coal_d2.structures.masks import crop_mask

Y, X = np.mgrid[:400, :400] + 0.5
ANGLES = range(0, 180, 7)
SEMI_AXES = [(15, 9.3), (140.2, 61.4)]


def compute_normalized_coordinates(semi_axes, degrees):
    """Return each pixel's coordinates along the rotated axes, in units of the semi-axes."""
    rotated = (X - 200.3 + 1j * (Y - 199.8)) * np.exp(-1j * np.radians(degrees))
    return rotated.real / semi_axes[0], rotated.imag / semi_axes[1]


@pytest.mark.parametrize("degrees", ANGLES)
@pytest.mark.parametrize("semi_axes", SEMI_AXES)
def test_ellipse_diameters_at_any_rotation(semi_axes, degrees):
    u, v = compute_normalized_coordinates(semi_axes, degrees)
    shape = measure_shape(crop_mask(u**2 + v**2 <= 1), Calibration())
    major, minor = semi_axes
    actual = [shape.feret_min, shape.feret_max, shape.equivalent_diameter]
    assert actual == pytest.approx([2 * minor, 2 * major, 2 * (major * minor) ** 0.5], rel=0.01, abs=1)


@pytest.mark.parametrize("degrees", ANGLES)
@pytest.mark.parametrize("semi_axes", SEMI_AXES)
def test_rectangle_min_feret_at_any_rotation(semi_axes, degrees):
    u, v = compute_normalized_coordinates(semi_axes, degrees)
    shape = measure_shape(crop_mask((abs(u) <= 1) & (abs(v) <= 1)), Calibration())
    major, minor = semi_axes
    angle_tolerance = np.degrees(1 / major)  # one pixel at each end
    assert shape.feret_min == pytest.approx(2 * minor, rel=0.01, abs=1)
    assert abs((shape.feret_min_angle - degrees) % 180 - 90) < angle_tolerance


def test_truncated_sides_are_left_top_right_bottom():
    boxes = [(1, 10, 20, 20), (10, 1, 20, 20), (10, 10, 199, 20), (10, 10, 20, 99), (2, 2, 198, 98)]
    sides = find_truncated_sides(make_box_lumps(boxes, size=(100, 200)))
    assert sides.tolist() == np.eye(5, 4, dtype=bool).tolist()
