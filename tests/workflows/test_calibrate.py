import cv2
import numpy as np
import pytest

from coal_d2 import CoalError
from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.shape import measure_shape
from coal_d2.structures.masks import crop_mask
from coal_d2.workflows.calibrate import calibrate_camera

CAMERA_DISTANCE_MM = 520  # equal to the focal length, so that a pixel at the center is one millimeter
BOARD_POSITIONS = [(0, 0), (-230, -150), (220, -150), (-230, 160), (220, 160)]
BOARD_OPTIONS = {"checkerboard": (7, 5), "square_mm": 22}


@pytest.fixture(scope="module")
def rays():
    """The (480, 640, 2) normalized coordinates of each pixel of a camera with barrel distortion."""
    matrix = np.array([[520, 0, 325], [0, 520, 236], [0, 0, 1.0]])
    coefficients = np.array([-0.25, 0.06, 0, 0])
    pixels = np.stack(np.meshgrid(np.arange(640.0), np.arange(480.0)), -1).reshape(-1, 1, 2)
    criteria = (cv2.TERM_CRITERIA_COUNT, 40, 0)
    return cv2.undistortPoints(pixels, matrix, coefficients, criteria=criteria).reshape(480, 640, 2)


def write_board_image(path, rays, position, tilt=(0, 0)):
    """Render a board of 8 x 6 squares whose center is at `position` on the belt."""
    rotation, _ = cv2.Rodrigues(np.array([*tilt, 0.1]))
    board_to_camera = np.c_[rotation[:, :2], [*position, CAMERA_DISTANCE_MM]]
    board_points = cv2.perspectiveTransform(rays, np.linalg.inv(board_to_camera)) / 22 + (4, 3)
    pattern = np.tanh(6 * np.sin(np.pi * board_points)).prod(2)
    is_on_board = ((board_points > 0) & (board_points < (8, 6))).all(2)
    cv2.imwrite(str(path), np.where(is_on_board, 128 + 110 * pattern, 238).astype(np.uint8))
    return path


def measure_disc_diameter(calibration, rays, position):
    """Measure a disc whose true diameter is 100 mm."""
    mask = np.linalg.norm(rays * CAMERA_DISTANCE_MM - position, axis=2) < 50
    return measure_shape(crop_mask(mask), calibration).equivalent_diameter


# Boards that are all parallel to the sensor constrain the lens less.
@pytest.mark.parametrize(("max_tilt", "tolerance"), [(0.3, 0.006), (0, 0.02)])
def test_several_images_correct_the_lens(max_tilt, tolerance, rays, tmp_path):
    tilts = [(0, 0), *np.random.default_rng(0).uniform(-max_tilt, max_tilt, (4, 2))]
    paths = []
    for index, (position, tilt) in enumerate(zip(BOARD_POSITIONS, tilts)):
        paths.append(write_board_image(tmp_path / f"{index}.png", rays, position, tilt))
    calibrate_camera(paths, tmp_path / "camera.json", **BOARD_OPTIONS)
    calibration = Calibration.read(tmp_path / "camera.json")

    diameters = [measure_disc_diameter(calibration, rays, position) for position in BOARD_POSITIONS]
    assert diameters == pytest.approx([100] * 5, rel=tolerance)
    points = np.array([[5, 5], [600, 300]])
    assert calibration.to_image(calibration.to_belt(points)) == pytest.approx(points, abs=0.05)


def test_one_image_leaves_the_lens_uncorrected(rays, tmp_path):
    path = write_board_image(tmp_path / "board.png", rays, (0, 0))
    calibration = calibrate_camera(path, tmp_path / "camera.json", **BOARD_OPTIONS)
    assert measure_disc_diameter(calibration, rays, BOARD_POSITIONS[1]) < 92


def test_boards_only_at_the_image_center_are_rejected(rays, tmp_path):
    paths = [write_board_image(tmp_path / f"{x}.png", rays, (x, 0)) for x in (-20, 0, 20)]
    with pytest.raises(CoalError, match="each corner"):
        calibrate_camera(paths, tmp_path / "camera.json", **BOARD_OPTIONS)
    assert not (tmp_path / "camera.json").exists()


def test_camera_file_is_replaced_only_with_overwrite(rays, tmp_path):
    path = write_board_image(tmp_path / "board.png", rays, (0, 0))
    camera_path = tmp_path / "camera.json"
    calibrate_camera(path, camera_path, **BOARD_OPTIONS)
    with pytest.raises(CoalError, match="--overwrite"):
        calibrate_camera(path, camera_path, direction="up", **BOARD_OPTIONS)
    calibrate_camera(path, camera_path, direction="up", overwrite=True, **BOARD_OPTIONS)
    assert Calibration.read(camera_path).direction == "up"


@pytest.fixture
def belt_image_path(tmp_path):
    cv2.imwrite(str(tmp_path / "belt.png"), np.zeros((480, 640), np.uint8))
    return tmp_path / "belt.png"


@pytest.mark.parametrize("points", ["100,50 400,450", [(100, 50), (400, 450)]])
def test_two_points_and_a_length_give_the_scale(points, belt_image_path, tmp_path):
    calibrate_camera(belt_image_path, tmp_path / "camera.json", points=points, length_mm=600)
    calibration = Calibration.read(tmp_path / "camera.json")
    assert calibration.compute_center_scale((480, 640)) == pytest.approx(1.2)
    assert calibration.image_size == (480, 640)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": "1,1 700,1", "length_mm": 600}, "640x480"),
        ({"points": "1,1 nan,1", "length_mm": 600}, "640x480"),
        ({"points": "5,5 5,5", "length_mm": 600}, "pixels apart"),
        ({"points": "1,1 300", "length_mm": 600}, "two points"),
        ({"points": "1,1 300,1", "length_mm": 0}, "--length-mm must"),
        ({"points": "1,1 300,1"}, "--points with --length-mm"),
        ({"points": "1,1 300,1", "length_mm": 600, "aruco_mm": 100}, "either"),
    ],
)
def test_invalid_length_is_rejected(options, message, belt_image_path, tmp_path):
    with pytest.raises(CoalError, match=message):
        calibrate_camera(belt_image_path, tmp_path / "camera.json", **options)
