import json

import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2 import CoalError
from coal_d2.belt.calibration import Calibration

SQUARE = [[0, 0], [100, 0], [100, 100], [0, 100]]
VERSION_1_CAMERA = {
    "format_version": 1,
    "image_size": [100, 100],
    "image_points": SQUARE,
    "belt_points_mm": (2 * np.array(SQUARE)).tolist(),
    "outline": [[0, 0], [50, 0], [50, 100], [0, 100]],
    "direction": "left",
}


@pytest.fixture
def camera_path(tmp_path):
    path = tmp_path / "camera.json"
    path.write_text(json.dumps(VERSION_1_CAMERA))
    return path


def test_version_1_camera_file_has_its_scale_and_direction(camera_path):
    calibration = Calibration.read(camera_path)
    assert calibration.compute_pixel_area(5, 5) == pytest.approx(4)
    assert calibration.compute_belt_direction((100, 100)) == pytest.approx([-1, 0])


def test_lumps_outside_the_roi_are_dropped(camera_path):
    lumps = Calibration.read(camera_path).filter_lumps(make_box_lumps([(10, 10, 20, 20), (70, 10, 80, 20)]))
    assert lumps.boxes.tolist() == [[10, 10, 20, 20]]


def test_image_of_another_size_is_rejected():
    with pytest.raises(CoalError, match="is 100x100, but the camera file is for 640x480"):
        Calibration(image_size=(480, 640)).filter_lumps(make_box_lumps([]))


def test_roi_from_a_larger_image_is_rejected():
    calibration = Calibration(roi_polygon=np.array([[0, 0], [400, 0], [400, 400]], np.float32))
    with pytest.raises(CoalError, match="draw it at this size"):
        calibration.filter_lumps(make_box_lumps([]))


def test_points_in_different_orders_are_rejected(camera_path):
    swapped_points = [SQUARE[index] for index in (0, 1, 3, 2)]
    camera_path.write_text(json.dumps(VERSION_1_CAMERA | {"image_points": swapped_points}))
    with pytest.raises(CoalError, match="different orders"):
        Calibration.read(camera_path)


@pytest.mark.parametrize("value", ["Infinity", "NaN", "1e400"])
@pytest.mark.parametrize("key", ["image_size", "image_points", "belt_points_mm", "outline"])
def test_non_finite_number_is_rejected(key, value, camera_path):
    content = {"image_size": [100, 100], "image_points": SQUARE, "belt_points_mm": SQUARE, "outline": SQUARE}
    content[key] = [100, "X"] if key == "image_size" else [*SQUARE[:3], [0, "X"]]
    camera_path.write_text(json.dumps(content).replace('"X"', value))
    with pytest.raises(CoalError, match="not a usable camera file"):
        Calibration.read(camera_path)
