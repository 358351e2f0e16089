"""Masks cropped to their boxes. No function here allocates an image-sized array per instance."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np


class CroppedMask(NamedTuple):
    """A boolean (h, w) mask and the image coordinates of its top-left pixel."""

    x: int
    y: int
    mask: np.ndarray

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The XYXY box of the mask array in the image."""
        return self.x, self.y, self.x + self.mask.shape[1], self.y + self.mask.shape[0]

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the box, so that `image[crop.window][crop.mask]` selects the pixels."""
        x0, y0, x1, y1 = self.box
        return slice(y0, y1), slice(x0, x1)


def crop_mask(mask: np.ndarray, x: int = 0, y: int = 0) -> CroppedMask:
    """Crop a boolean mask whose top-left pixel is at (x, y) to its bounding box. An empty mask has size 0."""
    mask = np.ascontiguousarray(mask)
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8)) if mask.size else (0, 0, 0, 0)
    return CroppedMask(x + left, y + top, mask[top : top + height, left : left + width].copy())


def paste_mask(probabilities: np.ndarray, box: Any, image_size: tuple[int, int]) -> CroppedMask:
    """Resample a soft mask into its box and threshold it at 0.5, like Detectron2's `paste_masks_in_image`.

    Args:
        probabilities: (M, M) mask probabilities.
        box: the XYXY box that they cover, which may extend beyond the image.
        image_size: (height, width).
    """
    x0, y0, x1, y1 = box
    left = max(int(x0), 0)
    top = max(int(y0), 0)
    width = min(int(x1) + 1, image_size[1]) - left
    height = min(int(y1) + 1, image_size[0]) - top
    if width <= 0 or height <= 0 or x1 <= x0 or y1 <= y0:
        return CroppedMask(0, 0, np.zeros((0, 0), bool))
    scale_x = probabilities.shape[1] / (x1 - x0)
    scale_y = probabilities.shape[0] / (y1 - y0)
    output_to_mask = np.array(
        [
            [scale_x, 0, (left + 0.5 - x0) * scale_x - 0.5],
            [0, scale_y, (top + 0.5 - y0) * scale_y - 0.5],
        ]
    )
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    resampled = cv2.warpAffine(probabilities, output_to_mask, (width, height), flags=flags)
    return crop_mask(resampled >= 0.5, left, top)


def compute_expected_iou(probabilities: Any) -> Any:
    """Return the expected IoU of each thresholded mask with the truth, assuming calibrated probabilities.

    Args:
        probabilities: (N, M, M) NumPy array or tensor.

    Returns:
        (N,) values of the same type.
    """
    foreground = probabilities >= 0.5
    intersection = (probabilities * foreground).sum((1, 2))
    union = foreground.sum((1, 2)) + probabilities.sum((1, 2)) - intersection
    return intersection / (union + 1e-6)


def find_contours(crop: CroppedMask) -> list[np.ndarray]:
    """Return the outer contour of each connected component, as (K, 2) XY pixel indices in the image."""
    contours, _ = cv2.findContours(
        crop.mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(crop.x, crop.y)
    )
    return [contour[:, 0] for contour in contours]


def fill_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest connected component of a boolean mask, with its holes filled."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = np.zeros(mask.shape, np.uint8)
    if contours:
        cv2.drawContours(filled, [max(contours, key=cv2.contourArea)], 0, 1, cv2.FILLED)
    return filled.view(bool)


def compute_intersection_area(first: CroppedMask, second: CroppedMask) -> int:
    """Return the number of pixels that are in both masks."""
    first_x0, first_y0, first_x1, first_y1 = first.box
    second_x0, second_y0, second_x1, second_y1 = second.box
    x0 = max(first_x0, second_x0)
    y0 = max(first_y0, second_y0)
    x1 = min(first_x1, second_x1)
    y1 = min(first_y1, second_y1)
    if x1 <= x0 or y1 <= y0:
        return 0
    first_window = first.mask[y0 - first_y0 : y1 - first_y0, x0 - first_x0 : x1 - first_x0]
    second_window = second.mask[y0 - second_y0 : y1 - second_y0, x0 - second_x0 : x1 - second_x0]
    return int(np.count_nonzero(first_window & second_window))


def compute_mask_iou(first: CroppedMask, second: CroppedMask) -> float:
    """Return the IoU of two masks, which is 0 if they are disjoint or empty."""
    intersection = compute_intersection_area(first, second)
    if intersection == 0:
        return 0.0
    return intersection / (np.count_nonzero(first.mask) + np.count_nonzero(second.mask) - intersection)


def split_id_map(ids: np.ndarray) -> dict[int, CroppedMask]:
    """Return the mask of each id in an (H, W) map of small instance ids, in which 0 is the background."""
    from scipy.ndimage import find_objects  # Slow to import, and a first prediction rarely needs it.

    crops = {}
    for instance_id, window in enumerate(find_objects(ids), 1):
        if window is not None:
            rows, columns = window
            crops[instance_id] = CroppedMask(columns.start, rows.start, ids[window] == instance_id)
    return crops


def paint_masks(canvas: np.ndarray, crops: Iterable[CroppedMask], values: Iterable[Any]) -> np.ndarray:
    """Write each value into the (H, W, ...) `canvas` under its mask, and return it. Later masks cover earlier ones."""
    for crop, value in zip(crops, values):
        canvas[crop.window][crop.mask] = value
    return canvas


def suppress_overlapping_masks(
    crops: Sequence[CroppedMask],
    order: Iterable[int],
    image_size: tuple[int, int],
    *,
    max_overlap_ratio: float,
    min_visible_area: float = 0,
) -> dict[int, np.ndarray]:
    """Apply greedy mask suppression, in which each retained mask occupies its pixels.

    Args:
        crops: the candidate masks.
        order: indices into `crops`, from the highest priority to the lowest.
        image_size: (height, width).
        max_overlap_ratio: a mask is suppressed if more than this fraction of it is already occupied.
        min_visible_area: a mask is suppressed if fewer than this many of its pixels are unoccupied.

    Returns:
        The index of each retained mask, in priority order, mapped to its unoccupied pixels within its box.
    """
    occupied = np.zeros(image_size, bool)
    visible_masks = {}
    for index in order:
        crop = crops[index]
        occupied_window = occupied[crop.window]
        visible_mask = crop.mask > occupied_window
        area = np.count_nonzero(crop.mask)
        visible_area = np.count_nonzero(visible_mask)
        if area - visible_area <= max_overlap_ratio * area and visible_area >= min_visible_area:
            occupied_window |= visible_mask
            visible_masks[index] = visible_mask
    return visible_masks
