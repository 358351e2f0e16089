import numpy as np
import pytest

from coal_d2.structures.feret import compute_max_feret, compute_min_feret

RIGHT_TRIANGLE = np.array([[0, 0], [4, 0], [0, 3]], np.float32)


def test_min_feret_of_a_right_triangle_is_its_altitude():
    diameter, angle = compute_min_feret(RIGHT_TRIANGLE)
    assert diameter == pytest.approx(2.4)
    assert angle == pytest.approx(np.degrees(np.arctan2(4, 3)))


def test_max_feret_of_a_right_triangle_is_its_hypotenuse():
    assert compute_max_feret(RIGHT_TRIANGLE) == pytest.approx(5)
