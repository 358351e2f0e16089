"""Pick points and clearances for a gripper."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.distance import cdist

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.shape import compute_belt_hull, find_boundary_pixels
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask

_NEIGHBOR_COUNT = 4  # The nearest lump by contour is among this many nearest by box.
_MAX_CONTOUR_POINTS = 120
_MIN_RELATIVE_DEPTH = 0.97


def find_pick_point(crop: CroppedMask) -> tuple[float, float]:
    """Return the (x, y) image point that is farthest from the mask's boundary.

    Unlike the centroid, this point lies on a concave lump too.
    """
    padded = cv2.copyMakeBorder(crop.mask.view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    depth = cv2.distanceTransform(padded, cv2.DIST_L2, 5)
    # An elongated lump has many points of about the maximum depth. The central one balances it.
    max_depth = depth.flat[depth.argmax()]
    flat_indices = np.flatnonzero(depth >= _MIN_RELATIVE_DEPTH * max_depth).tolist()
    # Each point is `row + column * 1j`. For so few points, Python's complex numbers are faster than NumPy.
    points = [complex(*divmod(flat_index, depth.shape[1])) for flat_index in flat_indices]
    center = sum(points) / len(points)
    pick_point = min(points, key=lambda point: abs(point - center))
    # Subtract the padding of 1, and add 0.5 for the pixel center.
    return crop.x + pick_point.imag - 0.5, crop.y + pick_point.real - 0.5


class _Contour(NamedTuple):
    pixels: np.ndarray  # (K, 2) image pixel indices
    belt_points: np.ndarray  # a subsample of those pixels' centers, in belt units


class FrameGeometry:
    """The hulls and clearances of one frame's lumps. Each contour is traced once, on first use."""

    def __init__(self, lumps: Lumps, calibration: Calibration) -> None:
        self.lumps = lumps
        self.calibration = calibration
        # (4, N) rows of x0, y0, -x1 and -y1, so that one subtraction yields the gaps on all four sides of a box.
        self._signed_boxes = lumps.boxes.T * np.array([[1.0], [1], [-1], [-1]])
        self._contours: dict[int, _Contour] = {}

    def get_crop(self, index: int) -> CroppedMask:
        x, y, _, _ = self.lumps.boxes[index].tolist()
        return CroppedMask(x, y, self.lumps.masks[index])

    def compute_hull(self, index: int) -> np.ndarray:
        """Return the (K, 2) convex hull of a lump, in belt units."""
        return compute_belt_hull(self._get_contour(index).pixels, self.calibration)

    def compute_clearance(self, index: int) -> float | None:
        """Return the distance to the nearest other lump in belt units, or None if there is no other."""
        if len(self.lumps) < 2:
            return None
        x0, y0, x1, y1 = self.lumps.boxes[index].tolist()
        box_gaps = np.maximum(self._signed_boxes - [[x1], [y1], [-x0], [-y0]], 0)
        squared_distances = np.einsum("ij,ij->j", box_gaps, box_gaps)
        touching_count = len(squared_distances) - np.count_nonzero(squared_distances)
        points = self._get_contour(index).belt_points
        pixel_size = self.calibration.compute_pixel_area(x0, y0) ** 0.5

        clearance = math.inf
        for neighbor_index in squared_distances.argsort()[: _NEIGHBOR_COUNT + touching_count].tolist():
            if math.sqrt(squared_distances[neighbor_index]) * pixel_size >= clearance:
                break
            if neighbor_index != index:
                neighbor_points = self._get_contour(neighbor_index).belt_points
                distance = math.sqrt(cdist(points, neighbor_points, "sqeuclidean").min())
                clearance = min(clearance, max(0, distance - pixel_size))  # Contours run through pixel centers.
        return clearance

    def _get_contour(self, index: int) -> _Contour:
        if index not in self._contours:
            pixels = find_boundary_pixels(self.get_crop(index))
            stride = 1 + len(pixels) // _MAX_CONTOUR_POINTS
            self._contours[index] = _Contour(pixels, self.calibration.to_belt(pixels[::stride] + 0.5))
        return self._contours[index]
