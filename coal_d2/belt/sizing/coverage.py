"""The areas of the belt that are covered by material, by segmented lumps and by fines."""

from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.processing.preprocessing import rasterize_polygon
from coal_d2.structures.lumps import Lumps

_MIN_SIGNIFICANT_FRACTION = 0.01  # a smaller fraction of fines or of load is within the model's error
_LOAD_THRESHOLD = 0.5
_DEFAULT_GRID_WIDTH = 320  # cells, for lumps that have no surface map
# The loaded fractions of the rings at which the material is entirely a single layer, and entirely a bed.
_LAYER_TO_BED_RANGE = (0.55, 0.8)
_RING_POINT_COUNT = 24
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(_RING_POINT_COUNT) / _RING_POINT_COUNT)[:, None].view(float)
_RING_SCALE = 1.5  # relative to the ellipse that is inscribed in a lump's box
_MIN_RING_GAP = 3  # grid cells between that ellipse and the ring


class AreaCoverage(NamedTuple):
    """Areas in square belt units, which can be summed over frames.

    Attributes:
        belt_area: the visible belt.
        lump_area: the part that is covered by instance masks.
        classified_area: the part of `belt_area` that has a surface map. The following areas are subsets of it.
        load_area: the part that is covered by material of any size.
        fines_area: the part that is covered by material too fine to segment.
        ring_area: the weight of the sample points on a ring around each lump. A ring is proportional to its lump,
            so the result does not depend on the camera's resolution.
        loaded_ring_area: the weight of the ring points that are on material.
    """

    belt_area: float = 0.0
    lump_area: float = 0.0
    classified_area: float = 0.0
    load_area: float = 0.0
    fines_area: float = 0.0
    ring_area: float = 0.0
    loaded_ring_area: float = 0.0

    def add(self, other: "AreaCoverage") -> "AreaCoverage":
        """Return the sum of each area."""
        return AreaCoverage(*np.add(self, other).tolist())

    @property
    def load_fraction(self) -> float | None:
        """The fraction of the belt that is covered by material, or None without a surface map."""
        if not self.classified_area:
            return None
        return self.load_area / self.classified_area

    @property
    def fines_fraction(self) -> float | None:
        """The fraction of the material's area that is fines, or None without a surface map."""
        if self.load_area:
            return self.fines_area / self.load_area
        return 0.0 if self.classified_area else None

    @property
    def significant_fines_fraction(self) -> float:
        """`fines_fraction`, or 0 if the fines or the load are within the model's error."""
        fraction = self.fines_fraction or 0
        has_load = self.load_area >= _MIN_SIGNIFICANT_FRACTION * self.classified_area
        return fraction if has_load and fraction >= _MIN_SIGNIFICANT_FRACTION else 0.0

    @property
    def undetected_area_ratio(self) -> float:
        """The area of a bed's coarse material that has no mask, divided by `lump_area`.

        In a single layer, such area is the boundaries and shadows of the detected lumps, so it is not counted.
        """
        if not self.lump_area:
            return 0.0
        undetected_area = max(0.0, self.load_area - self.fines_area - self.lump_area)
        return self.bed_fraction**2 * undetected_area / self.lump_area

    @property
    def bed_fraction(self) -> float:
        """The load model: 0 for a single layer of lumps on the empty belt, and 1 for lumps on top of a bed."""
        if not self.ring_area:
            return float(self.fines_area > 0)
        return float(np.interp(self.loaded_ring_area / self.ring_area, _LAYER_TO_BED_RANGE, (0, 1)))


def measure_coverage(lumps: Lumps, calibration: Calibration) -> AreaCoverage:
    """Measure one frame, on a grid of its pixels that is twice as dense as its surface map.

    Args:
        lumps: the lumps inside the region of interest, with or without a surface map.
        calibration: gives the area of each pixel and the region of interest.
    """
    surface = lumps.ground
    grid_width = _DEFAULT_GRID_WIDTH if surface is None else 2 * surface.load.shape[1]
    stride = max(1, round(lumps.image_size[1] / grid_width))
    cell_areas = _compute_cell_areas(calibration, lumps.image_size, stride)
    is_lump = _rasterize_lumps(lumps, cell_areas.shape, stride)
    belt_area = float(cell_areas.sum())
    if surface is None:
        return AreaCoverage(belt_area, float(cell_areas[is_lump].sum()))

    grid_size = cell_areas.shape[::-1]
    is_loaded = (cv2.resize(surface.load, grid_size) > _LOAD_THRESHOLD) | is_lump
    fines = cv2.resize(surface.fines, grid_size)
    fines *= is_loaded & ~is_lump
    ring_area, loaded_ring_area = _measure_rings(lumps.boxes / stride, cell_areas, is_lump, is_loaded)
    return AreaCoverage(
        belt_area=belt_area,
        lump_area=float((cell_areas * is_lump).sum()),
        classified_area=belt_area,
        load_area=float((cell_areas * is_loaded).sum()),
        fines_area=float((cell_areas * fines).sum()),
        ring_area=ring_area,
        loaded_ring_area=loaded_ring_area,
    )


def _compute_cell_areas(calibration: Calibration, image_size: tuple[int, int], stride: int) -> np.ndarray:
    """Return the belt area of each grid cell, which is 0 outside the region of interest."""
    height, width = image_size
    rows = np.arange(0, height, stride)
    columns = np.arange(0, width, stride)
    pixels_per_cell = height * width / (len(rows) * len(columns))
    cell_areas = calibration.compute_pixel_areas(columns + 0.5, rows + 0.5) * pixels_per_cell
    if calibration.roi_polygon is not None:
        cell_areas = cell_areas * rasterize_polygon(calibration.roi_polygon.tolist(), cell_areas.shape, 1 / stride)
    return cell_areas


def _rasterize_lumps(lumps: Lumps, grid_shape: tuple[int, ...], stride: int) -> np.ndarray:
    """Return the union of the masks, sampled at every `stride`-th pixel of the image."""
    is_lump = np.zeros(grid_shape, bool)
    for x, y, mask in lumps.crops:
        row_offset = -y % stride
        column_offset = -x % stride
        samples = mask[row_offset::stride, column_offset::stride]
        top = (y + row_offset) // stride
        left = (x + column_offset) // stride
        is_lump[top : top + samples.shape[0], left : left + samples.shape[1]] |= samples
    return is_lump


def _measure_rings(
    boxes: np.ndarray, cell_areas: np.ndarray, is_lump: np.ndarray, is_loaded: np.ndarray
) -> tuple[float, float]:
    """Return `ring_area` and `loaded_ring_area` for (N, 4) XYXY boxes in grid coordinates."""
    # The surface map is too coarse to separate a lump's boundary from the material next to it.
    is_near_lump = cv2.dilate(is_lump.view(np.uint8), None).view(bool)
    is_between_lumps = (cell_areas > 0) & ~is_near_lump

    centers = (boxes[:, 2:] + boxes[:, :2])[:, None] / 2
    half_sizes = (boxes[:, 2:] - boxes[:, :2])[:, None] / 2
    radii = np.maximum(_RING_SCALE * half_sizes, half_sizes + _MIN_RING_GAP)
    points = (centers + _UNIT_CIRCLE * radii).astype(int)  # (N, ring points, 2)
    grid_height, grid_width = cell_areas.shape
    clipped_points = np.clip(points, 0, (grid_width - 1, grid_height - 1))
    is_in_grid = (clipped_points == points).all(2).T
    x, y = clipped_points.T
    weights = (is_between_lumps[y, x] & is_in_grid) * cell_areas[y, x] * half_sizes.prod(2).T
    return float(weights.sum()), float((weights * is_loaded[y, x]).sum())
