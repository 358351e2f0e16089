"""Calibration from images of a checkerboard or an ArUco marker that lies on the belt."""

import itertools
from collections.abc import Iterable

import cv2
import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.lens import Lens
from coal_d2.utils.errors import CoalError

_PIXEL_CENTER_OFFSET = 0.5  # OpenCV's integer coordinates are pixel centers, and those of masks are pixel corners
_ARUCO_DICTIONARIES = ("DICT_4X4_250", "DICT_5X5_250", "DICT_6X6_250", "DICT_7X7_250", "DICT_ARUCO_ORIGINAL")
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])

_MIN_LENS_IMAGE_COUNT = 3
_MIN_LENS_COVERAGE = 0.6  # the fraction of the image's width and height that the boards must span together
_MAX_REPROJECTION_ERROR = 1.0  # pixels, in an image whose longer side is at most _REFERENCE_IMAGE_SIDE
_REFERENCE_IMAGE_SIDE = 1500
_LENS_FLAGS = (
    cv2.CALIB_USE_INTRINSIC_GUESS | cv2.CALIB_FIX_ASPECT_RATIO | cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K3
)
# Tried in order. Boards that are all parallel to the sensor do not determine the focal length. Any value serves then,
# because it only scales the distortion coefficients.
_LENS_CONSTRAINTS = (0, cv2.CALIB_FIX_FOCAL_LENGTH, cv2.CALIB_FIX_FOCAL_LENGTH | cv2.CALIB_FIX_K2)

_CELL_SAMPLE_POSITIONS = (0.25, 0.5, 0.75)
_MIN_RELATIVE_CONTRAST = 0.3  # between adjacent cells, relative to the mean contrast
_MIN_ALTERNATING_FRACTION = 0.9
_MIN_PATTERN_SIZES = ((3, 3), (4, 4), (5, 5))  # seeds of the search for a board of unknown size


def calibrate_from_checkerboard(
    image: np.ndarray, pattern_size: tuple[int, int], square_mm: float, source: object, lens: Lens | None = None
) -> Calibration:
    """Calibrate from a checkerboard that lies flat on the belt.

    Args:
        image: (H, W, 3) BGR.
        pattern_size: the number of inner corners, as (columns, rows).
        square_mm: the side of one square.
        source: the name of the image, for error messages.
        lens: the result of `calibrate_lens`, if distortion is corrected.
    """
    image_points = _find_checkerboard_corners(image, pattern_size, source)
    return _fit_calibration(image, image_points, _make_corner_grid(pattern_size) * square_mm, lens)


def calibrate_from_aruco(image: np.ndarray, side_mm: float, source: object) -> Calibration:
    """Calibrate from the largest ArUco marker in the image.

    Args:
        image: (H, W, 3) BGR.
        side_mm: the side of the marker's black square.
        source: the name of the image, for error messages.
    """
    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    markers = []
    for name in _ARUCO_DICTIONARIES:
        dictionary = cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, name))
        detections, _, _ = cv2.aruco.ArucoDetector(dictionary, parameters).detectMarkers(image)
        markers += [corners.reshape(4, 2) for corners in detections]
    if not markers:
        raise CoalError(f"{source}: no ArUco marker detected; lay one flat on the belt, with a white margin")
    return _fit_calibration(image, max(markers, key=cv2.contourArea), _UNIT_SQUARE * side_mm)


def calibrate_lens(images: Iterable[tuple[np.ndarray, object]], pattern_size: tuple[int, int]) -> Lens:
    """Estimate the distortion from images of one checkerboard, in different parts of the image and at any tilt.

    Args:
        images: pairs of an (H, W, 3) BGR image and its name for error messages.
        pattern_size: the number of inner corners, as (columns, rows).
    """
    image_points = []
    image_size = None
    for image, source in images:
        if image_size is not None and image.shape[:2] != image_size:
            raise CoalError(f"{source}: its size differs from the first image's; take all images with one camera")
        image_size = image.shape[:2]
        corners = _find_checkerboard_corners(image, pattern_size, source)
        image_points.append(corners.astype(np.float32) + _PIXEL_CENTER_OFFSET)
    if image_size is None or not _has_lens_coverage(image_points, image_size):
        raise CoalError(
            f"calibrate: a lens needs at least {_MIN_LENS_IMAGE_COUNT} images, with the board near each corner of the "
            "image in one of them; take more, or pass one image to leave the lens uncorrected"
        )
    return _fit_lens(image_points, pattern_size, image_size)


def _has_lens_coverage(image_points: list[np.ndarray], image_size: tuple[int, int]) -> bool:
    if len(image_points) < _MIN_LENS_IMAGE_COUNT:
        return False
    height, width = image_size
    extent = np.ptp(np.concatenate(image_points), axis=0)
    return bool((extent >= _MIN_LENS_COVERAGE * np.array([width, height])).all())


def _fit_lens(image_points: list[np.ndarray], pattern_size: tuple[int, int], image_size: tuple[int, int]) -> Lens:
    height, width = image_size
    longer_side = max(image_size)
    max_error = _MAX_REPROJECTION_ERROR * max(1.0, longer_side / _REFERENCE_IMAGE_SIDE)
    board_points = np.pad(_make_corner_grid(pattern_size), ((0, 0), (0, 1))).astype(np.float32)  # z = 0
    object_points = [board_points] * len(image_points)
    for constraint in _LENS_CONSTRAINTS:
        initial_matrix = np.array([[longer_side, 0, width / 2], [0, longer_side, height / 2], [0, 0, 1]])
        error, matrix, coefficients, *_ = cv2.calibrateCamera(
            object_points, image_points, (width, height), initial_matrix, np.zeros(5), flags=_LENS_FLAGS | constraint
        )
        k1, k2 = coefficients.ravel()[:2].tolist()
        principal_point = (float(matrix[0, 2]), float(matrix[1, 2]))
        lens = Lens(float(matrix[0, 0]), principal_point, (k1, k2))
        if error < max_error and lens.is_invertible(image_size):
            return lens
    raise CoalError(
        f"calibrate: no lens model fits these images (reprojection error {error:.1f} pixels); use a stiff, flat board, "
        "keep the zoom constant, and move the board into the corners of the image. A fisheye lens cannot be corrected"
    )


def _make_corner_grid(pattern_size: tuple[int, int]) -> np.ndarray:
    """Return the (columns * rows, 2) integer (x, y) positions of the inner corners, in row-major order."""
    column_count, row_count = pattern_size
    x, y = np.meshgrid(np.arange(column_count), np.arange(row_count))
    return np.stack([x.ravel(), y.ravel()], 1)


def _find_checkerboard_corners(image: np.ndarray, pattern_size: tuple[int, int], source: object) -> np.ndarray:
    """Return the (columns * rows, 2) inner corners in OpenCV's coordinates, in row-major order."""
    column_count, row_count = pattern_size
    is_detected, corners = cv2.findChessboardCornersSB(image, pattern_size, flags=cv2.CALIB_CB_ACCURACY)
    # With a wrong pattern size, OpenCV can still detect a grid: along the diagonals, or of every second corner.
    if is_detected and _has_alternating_cells(image, corners.reshape(row_count, column_count, 2)):
        return corners.reshape(-1, 2)
    actual_size = _detect_pattern_size(image)
    hint = "" if actual_size is None else f", but one of {actual_size[0]}x{actual_size[1]}"
    raise CoalError(
        f"{source}: no checkerboard of {column_count}x{row_count} there{hint}; "
        "count all the inner corners, where four squares meet"
    )


def _has_alternating_cells(image: np.ndarray, corners: np.ndarray) -> bool:
    """Return whether each cell of a (rows, columns, 2) grid of corners is one square, alternately dark and light."""
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    samples = []
    for u, v in itertools.product(_CELL_SAMPLE_POSITIONS, repeat=2):
        row_points = corners[:, :-1] * (1 - u) + corners[:, 1:] * u
        cell_points = row_points[:-1] * (1 - v) + row_points[1:] * v
        samples.append(cv2.remap(gray, cell_points.astype(np.float32), None, cv2.INTER_LINEAR))
    differences = np.diff(np.array(samples, float), axis=2)  # between horizontally adjacent cells
    alternating_signs = (-1) ** np.indices(differences.shape[1:]).sum(0)
    contrasts = differences * alternating_signs
    contrasts *= np.sign(contrasts.mean())  # the first square can be dark or light
    is_alternating = contrasts > _MIN_RELATIVE_CONTRAST * np.abs(contrasts).mean()
    return bool(is_alternating.mean() > _MIN_ALTERNATING_FRACTION)


def _detect_pattern_size(image: np.ndarray) -> tuple[int, int] | None:
    """Return the (columns, rows) of inner corners of any checkerboard in the image, or None."""
    for min_size in _MIN_PATTERN_SIZES:
        is_detected, corners, metadata = cv2.findChessboardCornersSBWithMeta(image, min_size, cv2.CALIB_CB_LARGER)
        if is_detected and _has_alternating_cells(image, corners.reshape(*metadata.shape, 2)):
            row_count, column_count = metadata.shape
            return column_count, row_count
    return None


def _fit_calibration(
    image: np.ndarray, image_points: np.ndarray, target_points_mm: np.ndarray, lens: Lens | None = None
) -> Calibration:
    """Fit a homography to (N, 2) pairs of points.

    For any rotation of the target, the belt's axes follow the image's, and its origin is the image's top-left corner.
    """
    image_points = image_points.astype(np.float64) + _PIXEL_CENTER_OFFSET
    if lens is not None:
        image_points = lens.undistort_points(image_points)
    image_to_target, _ = cv2.findHomography(image_points, target_points_mm.astype(np.float64))

    height, width = image.shape[:2]
    probes = [[0, 0], [width / 2, height / 2], [width / 2 + 1, height / 2], [width / 2, height / 2 + 1]]
    origin, center, right, below = Calibration(image_to_target, lens=lens).to_belt(probes)
    y_axis = (below - center) / np.linalg.norm(below - center)
    x_axis = np.array([y_axis[1], -y_axis[0]])
    x_axis *= np.sign(x_axis @ (right - center))
    axes = np.array([x_axis, y_axis])
    target_to_belt = np.eye(3)
    target_to_belt[:2, :2] = axes
    target_to_belt[:2, 2] = -axes @ origin
    return Calibration(target_to_belt @ image_to_target, "mm", (height, width), lens=lens)
