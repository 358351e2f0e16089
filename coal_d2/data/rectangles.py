"""Recognize boxes that are stored as polygons, as in YOLO's oriented format and the output of some converters."""

from dataclasses import replace

import numpy as np

from coal_d2.data.dataset import Annotation, Problems, Sample

_MIN_RECTANGLE_COUNT = 20  # fewer rectangular polygons may be a trial with rectangular blocks
_VERTEX_TOLERANCE = 0.5  # pixels, which covers rounding to integers


def convert_rectangles_to_boxes(source: object, samples: list[Sample], problems: Problems, is_yolo: bool) -> None:
    """Mark all instances of `samples` as boxes if all their polygons are rectangles, at any angle.

    Args:
        source: the path or name of the data set.
        samples: all its samples, which are modified in place.
        problems: receives a warning if they are.
        is_yolo: the format stores oriented boxes as polygons, so that any number of rotated rectangles suffices.
    """
    polygon_count = 0
    has_rotated_rectangle = False
    for sample in samples:
        for annotation in sample.instances:
            if annotation.is_box:
                continue
            corners = _get_corners(annotation)
            if corners is None:
                return
            if _is_parallelogram(corners):
                has_rotated_rectangle |= not _is_axis_aligned(corners)
            elif not _is_at_border(corners, sample):  # tools clip the corners of an oriented box to the image
                return
            polygon_count += 1
    if polygon_count < _MIN_RECTANGLE_COUNT and not (is_yolo and has_rotated_rectangle):
        return
    problems.add_warning(source, "every polygon is a rectangle, so they are read as axis-aligned boxes")
    for sample in samples:
        sample.annotations[:] = [replace(annotation, is_box=not annotation.crowd) for annotation in sample.annotations]


def _get_corners(annotation: Annotation) -> np.ndarray | None:
    """Return the (4, 2) distinct vertices of a quadrilateral in any order, or None for any other mask."""
    if annotation.polygons is None or len(annotation.polygons) != 1:
        return None
    vertices = np.unique(annotation.polygons[0].reshape(-1, 2).round(1), axis=0)
    return vertices if len(vertices) == 4 else None


def _is_parallelogram(corners: np.ndarray) -> bool:
    """Return whether the diagonals bisect each other. Resizing an image to a square skews its rotated rectangles."""
    diagonal_midpoints = (corners[0] + corners[1:]) / 2
    offsets = np.abs(diagonal_midpoints - corners.mean(axis=0)).max(axis=1)
    return bool(offsets.min() <= _VERTEX_TOLERANCE)


def _is_axis_aligned(corners: np.ndarray) -> bool:
    return all(len(set(coordinates)) == 2 for coordinates in corners.T)


def _is_at_border(corners: np.ndarray, sample: Sample) -> bool:
    margins = np.minimum(corners, (sample.width, sample.height) - corners)
    return bool(margins.min() <= _VERTEX_TOLERANCE)
