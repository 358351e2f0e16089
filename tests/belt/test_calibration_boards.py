import cv2
import numpy as np
import pytest

from coal_d2 import CoalError
from coal_d2.belt.calibration import Calibration
from coal_d2.belt.calibration_boards import calibrate_from_aruco, calibrate_from_checkerboard
from coal_d2.belt.sizing.shape import measure_shape
from coal_d2.structures.masks import crop_mask

BELT_TO_IMAGE = np.array([[1.0, 0.15, 60], [-0.05, 1.1, 50], [1e-4, 3e-4, 1]])


def make_checkerboard(row_count, column_count, square_px):
    return np.kron(np.indices((row_count, column_count)).sum(0) % 2 * 255, np.ones((square_px, square_px)))


def project_target(top_view):
    image = cv2.warpPerspective(top_view, BELT_TO_IMAGE, (640, 480), borderValue=255)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


@pytest.mark.parametrize("target", ["checkerboard", "aruco"])
def test_calibration_corrects_perspective(target, tmp_path):
    top_view = np.full((400, 400), 255, np.uint8)  # 0.5 mm per pixel
    if target == "aruco":
        dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_5X5_250)
        top_view[50:350, 50:350] = cv2.aruco.generateImageMarker(dictionary, 7, 300)
        calibration = calibrate_from_aruco(project_target(top_view), 150, "marker")
    else:
        top_view[60:340, 40:360] = make_checkerboard(7, 8, 40)
        calibration = calibrate_from_checkerboard(project_target(top_view), (7, 6), 20, "board")
    calibration.write(tmp_path / "camera.json")
    calibration = Calibration.read(tmp_path / "camera.json")

    y, x = np.mgrid[:400, :400] + 0.5
    disc = (np.hypot(x - 290, y - 280) < 100).astype(np.float32)
    mask = cv2.warpPerspective(disc, BELT_TO_IMAGE, (640, 480)) > 0.5
    shape = measure_shape(crop_mask(mask), calibration)
    assert [shape.feret_min, shape.feret_max, shape.equivalent_diameter] == pytest.approx([100] * 3, rel=0.012)
    assert calibration.image_size == (480, 640)


@pytest.mark.parametrize("pattern_size", [(6, 4), (4, 3), (3, 3), (5, 4), (7, 5), (9, 7), (4, 6), (6, 8)])
def test_wrong_pattern_size_yields_the_correct_scale_or_names_the_correct_size(pattern_size):
    image = np.full((300, 360, 3), 255, np.uint8)
    image[50:225, 60:285] = make_checkerboard(7, 9, 25)[..., None]
    try:
        calibration = calibrate_from_checkerboard(cv2.GaussianBlur(image, (0, 0), 0.8), pattern_size, 25, "board")
    except CoalError as error:
        assert "one of 8x6" in str(error) or "one of 6x8" in str(error)
    else:
        assert calibration.compute_pixel_area(180, 150) == pytest.approx(1, rel=0.01)
