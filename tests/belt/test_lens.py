import json

import numpy as np
import pytest

from coal_d2.belt.lens import Lens

CAMERA_FILE_ENTRY = {"focal_length": 520, "centre": [325, 236], "radial": [-0.25, 0.06]}
BARREL_LENS = Lens(520, (325, 236), (-0.25, 0.06))


def test_camera_file_keys_are_stable():
    assert Lens.from_json(CAMERA_FILE_ENTRY) == BARREL_LENS
    assert json.loads(json.dumps(BARREL_LENS.to_json())) == CAMERA_FILE_ENTRY


def test_distort_points_inverts_undistort_points():
    points = np.array([[5, 5], [600, 300]])
    assert BARREL_LENS.distort_points(BARREL_LENS.undistort_points(points)) == pytest.approx(points, abs=0.05)


def test_non_monotonic_distortion_is_not_invertible():
    assert BARREL_LENS.is_invertible((480, 640))
    assert not Lens(520, (325, 236), (-0.8, 0)).is_invertible((480, 640))
