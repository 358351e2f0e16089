"""The surface between the instances: empty belt, or fines, which are too small to segment."""

from dataclasses import dataclass

import cv2
import numpy as np

from coal_d2.structures.masks import CroppedMask

# The values of a surface label map.
EMPTY_BELT = 0
FINES = 1
COARSE = 2
LOAD = 3  # material that is either FINES or COARSE
UNKNOWN = 255

# Lengths and areas below are in network input pixels.
SURFACE_STRIDE = 8  # of the predicted surface maps
LABEL_STRIDE = 4  # of the surface label maps
# Lumps are detected from a width of about 12 pixels. In gravel many are missed up to 16 pixels, so undetected
# material below that width counts as fines.
FINES_WIDTH = 16
FINES_AREA = 200
MIN_LABEL_AREA = 80  # the area of a lump that is 12 pixels wide
MIN_IGNORE_AREA = 45  # An unlabeled stone with this visible area is ignored by the loss, and is not background.

# The probability of fines is below this range on a missed lump. On gravel that is just too fine to segment it is
# above the range, though seldom above 0.5.
_FINES_PROBABILITY_RANGE = (0.08, 0.25)
_BOUNDARY_KERNEL = np.ones((9, 9), np.uint8)  # erodes a boundary of four cells


@dataclass(frozen=True, eq=False)
class SurfaceMap:
    """Surface probabilities on an (h, w) grid that covers the image, usually at a lower resolution.

    Attributes:
        load: (h, w) probability of material of any size.
        fine: (h, w) probability that the material is fines, conditional on there being material.
        min_lump_width: the width, in image pixels, below which a stone counts as fines.
    """

    load: np.ndarray
    fine: np.ndarray
    min_lump_width: float = FINES_WIDTH

    @property
    def fines(self) -> np.ndarray:
        """(h, w) fraction of each cell that counts as fines, where no instance covers it."""
        return np.interp(self.load * self.fine, _FINES_PROBABILITY_RANGE, (0, 1)).astype(np.float32)

    def to_labels(self, min_confidence: float) -> np.ndarray:
        """Return the (h, w) surface label map. A cell below `min_confidence` is UNKNOWN, or LOAD if it has material."""
        conditions = [
            self.load <= 1 - min_confidence,
            self.load < min_confidence,
            self.fine >= min_confidence,
            self.fine <= 1 - min_confidence,
        ]
        labels = np.array([EMPTY_BELT, UNKNOWN, FINES, COARSE], np.uint8)
        return np.select(conditions, labels, default=np.uint8(LOAD))

    def compute_coarse_fraction(self, crop: CroppedMask, image_size: tuple[int, int]) -> float:
        """Return the fraction of a mask that lies on coarse material, or 1 if the mask covers no cell.

        The load probability is averaged over the mask's boundary only, because the interior of a smooth boulder
        cannot be distinguished from an empty belt.

        Args:
            crop: the mask, in image coordinates.
            image_size: (height, width) of the image.
        """
        scale_xy = np.divide(self.load.shape, image_size)[::-1]
        x0, y0, x1, y1 = np.round(np.multiply(crop.box, np.tile(scale_xy, 2))).astype(int)
        load = self.load[y0:y1, x0:x1]
        fine = self.fine[y0:y1, x0:x1]
        if not load.size:
            return 1.0
        mask = cv2.resize(crop.mask.view(np.uint8), load.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        boundary = mask > cv2.erode(mask, _BOUNDARY_KERNEL, borderValue=0)
        if not boundary.any():
            return 1.0
        fines_fraction = (load * fine)[mask > 0].mean()
        return float(load[boundary].mean() * (1 - fines_fraction))

    def compute_empty_belt_mask(self, image_size: tuple[int, int]) -> np.ndarray:
        """Return a boolean mask of the empty belt at the (height, width) `image_size`."""
        return cv2.resize(self.load, image_size[::-1]) <= 0.5
