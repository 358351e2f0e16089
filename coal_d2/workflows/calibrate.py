"""The `calibrate` command: a camera file from images of a checkerboard, an ArUco marker or a known length."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.calibration_boards import calibrate_from_aruco, calibrate_from_checkerboard, calibrate_lens
from coal_d2.io.images import read_image
from coal_d2.io.output import stage_file, validate_output_file
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.arguments import PathLike, PolygonLike, build_roi_polygon, to_path_list, validate_positive

logger = logging.getLogger(__name__)

_COMMAND = "calibrate"
_MIN_CORNER_COUNT = 3  # along each side of a checkerboard
_MIN_POINT_DISTANCE = 20  # pixels; at this distance, an error of one pixel is 5% of the scale


def calibrate_camera(
    images: PathLike | Iterable[PathLike],
    output_file: PathLike,
    *,
    checkerboard: tuple[int, int] | None = None,
    square_mm: float | None = None,
    aruco_mm: float | None = None,
    points: PolygonLike | None = None,
    length_mm: float | None = None,
    outline: PolygonLike | None = None,
    direction: str | None = None,
    overwrite: bool = False,
) -> Calibration:
    """Write a camera file and return its calibration. The keywords are the flags of `coal-d2 calibrate`.

    Args:
        images: the first shows the target flat on the belt. Further images of a checkerboard correct the lens.
        output_file: the path of the camera file.
        checkerboard: the number of the board's inner corners, as (columns, rows).
        square_mm: the side of one square of the checkerboard.
        aruco_mm: the side of the black square of an ArUco marker, instead of `checkerboard`.
        points: two (x, y) image points on the belt, instead of a target. The camera must look straight down.
        length_mm: the distance between `points`.
        outline: the belt's polygon, as (x, y) image points.
        direction: the direction in which the belt moves in the image: "down", "up", "left" or "right".
        overwrite: whether an existing camera file may be replaced.
    """
    output_path = Path(output_file)
    validate_output_file(output_path, _COMMAND, overwrite)
    validate_positive(square_mm, "--square-mm")
    validate_positive(aruco_mm, "--aruco-mm")
    validate_positive(length_mm, "--length-mm")
    roi_polygon = None if outline is None else build_roi_polygon(outline)
    paths = [Path(path) for path in to_path_list(images)]
    if not paths:
        raise CoalError("calibrate: at least one image is required")

    usage_error = CoalError(
        "calibrate: pass either --checkerboard with --square-mm, or --aruco-mm, or --points with --length-mm"
    )
    if sum(option is not None for option in (checkerboard, aruco_mm, points)) != 1:
        raise usage_error
    if checkerboard is None and len(paths) > 1:
        raise CoalError("calibrate: --aruco-mm and --points take one image; to correct the lens, use a checkerboard")
    if aruco_mm is not None:
        calibration = calibrate_from_aruco(read_image(paths[0]), aruco_mm, paths[0])
    elif checkerboard is not None and square_mm is not None:
        calibration = _calibrate_from_checkerboards(paths, checkerboard, square_mm)
    elif points is not None and length_mm is not None:
        calibration = _calibrate_from_length(paths[0], points, length_mm)
    else:
        raise usage_error
    calibration = replace(calibration, roi_polygon=roi_polygon, direction=direction)

    with stage_file(output_path, _COMMAND, overwrite) as temporary_path:
        calibration.write(temporary_path)
    assert calibration.image_size is not None
    mm_per_pixel = calibration.compute_center_scale(calibration.image_size)
    logger.info("Wrote %s: %.4g mm a pixel at the centre", output_path, mm_per_pixel)
    return calibration


def _calibrate_from_checkerboards(paths: list[Path], pattern_size: tuple[int, int], square_mm: float) -> Calibration:
    column_count, row_count = pattern_size
    if min(pattern_size) < _MIN_CORNER_COUNT:
        raise CoalError(
            f"--checkerboard must have at least {_MIN_CORNER_COUNT} inner corners along each side, "
            f"got {column_count}x{row_count}"
        )
    unique_paths = list(dict.fromkeys(paths))
    lens = None
    if len(unique_paths) > 1:
        lens = calibrate_lens(((read_image(path), path) for path in unique_paths), pattern_size)
    return calibrate_from_checkerboard(read_image(paths[0]), pattern_size, square_mm, paths[0], lens)


def _calibrate_from_length(path: Path, points: PolygonLike, length_mm: float) -> Calibration:
    coordinates = points.replace(",", " ").split() if isinstance(points, str) else points
    try:
        endpoints = np.array(coordinates, float).reshape(2, 2)
    except ValueError:
        raise CoalError(f"--points {points}: expected two points in pixels, such as '40,240 600,240'") from None
    height, width = read_image(path).shape[:2]
    if not ((endpoints >= 0) & (endpoints <= (width, height))).all():
        raise CoalError(f"--points {points}: both must be inside {path}, which is {width}x{height}")
    distance = math.dist(*endpoints)
    if distance < _MIN_POINT_DISTANCE:
        raise CoalError(
            f"--points {points}: they must be at least {_MIN_POINT_DISTANCE} pixels apart; use a longer object"
        )
    return replace(Calibration.from_scale(length_mm / distance), image_size=(height, width))
