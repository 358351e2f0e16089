"""Parse COCO polygons and RLE, and validate them before any mask is allocated."""

from typing import Any

import numpy as np

from coal_d2.structures import rle

# What `parse_segmentation` raises for malformed input.
SEGMENTATION_ERRORS = (ValueError, TypeError, KeyError, IndexError, OverflowError)

# The limit on a coordinate, in multiples of the image's longer side. A polygon is rasterized along its entire
# boundary, so one outlying vertex could exhaust the memory.
_MAX_RELATIVE_COORDINATE = 10
_ELLIPSE_VERTEX_COUNT = 90


def parse_segmentation(
    segmentation: Any, image_size: tuple[int, int], is_normalized: bool = False
) -> tuple[rle.Rle, list[np.ndarray] | None]:
    """Convert any COCO segmentation to compressed RLE.

    Args:
        segmentation: a list of polygons, one polygon, or compressed or uncompressed RLE.
        image_size: (height, width).
        is_normalized: polygon coordinates are fractions of the image size, not pixels.

    Returns:
        The mask, and the polygons as flat (x, y, ...) arrays in pixels, or None if there are none.
    """
    if isinstance(segmentation, dict):
        return _parse_rle(segmentation, image_size), None
    polygons = _parse_polygons(segmentation, image_size, is_normalized)
    if not polygons:
        empty_mask = rle.from_counts([image_size[0] * image_size[1]], image_size)
        return empty_mask, None
    return rle.from_polygons([polygon.tolist() for polygon in polygons], image_size), polygons


def box_to_polygon(xywh: Any) -> list[float]:
    """Return the corners of a box as a flat (x, y, ...) list."""
    x, y, width, height = map(float, xywh)
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def ellipse_to_polygon(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> list[float]:
    """Return a flat (x, y, ...) list of vertices on an ellipse about (x, y) that is rotated by `angle` radians."""
    phases = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    offsets = radius_x * np.cos(phases) + 1j * radius_y * np.sin(phases)
    vertices = offsets * np.exp(1j * angle) + complex(x, y)
    return np.column_stack([vertices.real, vertices.imag]).ravel().tolist()


def _parse_polygons(segmentation: list[Any], image_size: tuple[int, int], is_normalized: bool) -> list[np.ndarray]:
    """Return the polygons that have at least 3 vertices."""
    if not isinstance(segmentation[0], list | tuple | np.ndarray):
        segmentation = [segmentation]  # one polygon without the enclosing list
    height, width = image_size
    polygons = []
    for values in segmentation:
        coordinates = np.array(values, np.float64).ravel()
        if len(coordinates) % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        if len(coordinates) < 6:
            continue
        if is_normalized:
            coordinates = (coordinates.reshape(-1, 2) * (width, height)).ravel()
        is_in_range = np.abs(coordinates).max() <= _MAX_RELATIVE_COORDINATE * max(image_size)  # False for NaN
        if not is_in_range:
            raise ValueError("a coordinate is not a number or is far outside the image")
        polygons.append(coordinates)
    return polygons


def _parse_rle(segmentation: dict[str, Any], image_size: tuple[int, int]) -> rle.Rle:
    height, width = map(int, segmentation["size"])
    if (height, width) != image_size:
        raise ValueError(f"size mismatch: mask={width}x{height}, image={image_size[1]}x{image_size[0]}")
    counts = segmentation["counts"]
    if isinstance(counts, bytes):
        counts = counts.decode()
    is_compressed = isinstance(counts, str)
    run_lengths = rle.decode_counts({"counts": counts}) if is_compressed else np.array(counts, np.int64)
    if run_lengths.sum() != height * width or run_lengths.min() < 0:
        raise ValueError(f"the run lengths must be non-negative and sum to {height * width}")
    if is_compressed:
        return {"size": [height, width], "counts": counts}
    return rle.from_counts(run_lengths.tolist(), image_size)
