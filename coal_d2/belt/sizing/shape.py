"""The size and shape of one lump in belt coordinates."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.structures.feret import compute_max_feret, compute_min_feret
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask

BORDER_MARGIN = 2  # pixels; the predicted mask of a truncated lump can end this far from the image border
_PIXEL_EDGE_MIDPOINTS = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])


@dataclass(frozen=True)
class Shape:
    """The projection of a lump, in belt units.

    Attributes:
        x, y: the centroid.
        area: the projected area.
        feret_min, feret_max: the minimum and maximum Feret diameters.
        feret_min_angle: the direction of the minimum Feret diameter, in degrees from the x axis towards y.
        solidity: the area divided by the area of the convex hull.
    """

    x: float
    y: float
    area: float
    feret_min: float
    feret_max: float
    feret_min_angle: float
    solidity: float

    def translate(self, dx: float, dy: float) -> "Shape":
        # This runs for each tracked lump, and dataclasses.replace is several times slower.
        return Shape(
            self.x + dx, self.y + dy, self.area, self.feret_min, self.feret_max, self.feret_min_angle, self.solidity
        )

    @property
    def equivalent_diameter(self) -> float:
        """The diameter of the circle with the same area."""
        return 2 * math.sqrt(self.area / math.pi)

    @property
    def elongation(self) -> float:
        return self.feret_max / self.feret_min


def find_boundary_pixels(crop: CroppedMask) -> np.ndarray:
    """Return the (K, 1, 2) image coordinates of every pixel on the boundary of a mask and of its holes."""
    contours, _ = cv2.findContours(
        crop.mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE, offset=(crop.x, crop.y)
    )
    if len(contours) == 1:
        return contours[0]
    return np.concatenate(contours)


def compute_belt_hull(boundary_pixels: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Return the (K, 2) convex hull, in belt coordinates, of the result of `find_boundary_pixels`.

    The hull passes through the midpoints of the pixels' edges, because their corners would widen a rotated shape.
    """
    image_points = cv2.convexHull(boundary_pixels) + _PIXEL_EDGE_MIDPOINTS
    belt_points = calibration.to_belt(image_points).astype(np.float32)
    return cv2.convexHull(belt_points)[:, 0]


def measure_shape(crop: CroppedMask, calibration: Calibration, hull: np.ndarray | None = None) -> Shape:
    """Measure one lump.

    Args:
        crop: its mask, which must not be empty.
        calibration: maps image pixels to belt units.
        hull: its `compute_belt_hull`, if the caller already has that.
    """
    if hull is None:
        hull = compute_belt_hull(find_boundary_pixels(crop), calibration)
    feret_min, feret_min_angle = compute_min_feret(hull)
    feret_max = compute_max_feret(hull)

    moments = cv2.moments(crop.mask.view(np.uint8))
    pixel_count = moments["m00"]
    image_x = crop.x + 0.5 + moments["m10"] / pixel_count
    image_y = crop.y + 0.5 + moments["m01"] / pixel_count
    area = pixel_count * calibration.compute_pixel_area(image_x, image_y)
    x, y = calibration.to_belt((image_x, image_y))[0].tolist()
    solidity = min(1.0, area / cv2.contourArea(hull))
    return Shape(x, y, area, feret_min, feret_max, feret_min_angle, solidity)


def find_truncated_sides(lumps: Lumps) -> np.ndarray:
    """Return an (N, 4) boolean array of whether each lump touches the left, top, right and bottom image border."""
    height, width = lumps.image_size
    touches_start = lumps.boxes[:, :2] < BORDER_MARGIN
    touches_end = lumps.boxes[:, 2:] > (width - BORDER_MARGIN, height - BORDER_MARGIN)
    return np.hstack([touches_start, touches_end])
