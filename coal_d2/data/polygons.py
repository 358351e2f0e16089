"""Convert masks to polygons, for the formats that cannot store masks."""

import cv2
import numpy as np

from coal_d2.structures.masks import CroppedMask

_SIMPLIFICATION_TOLERANCE = 0.008  # as a fraction of the mask's longer side, and at least one pixel


def mask_to_polygons(crop: CroppedMask) -> list[np.ndarray]:
    """Return a (K, 2) polygon of (x, y) image coordinates for each connected component.

    The polygons follow the pixel edges and include the holes, so they rasterize to exactly the same mask.
    """
    # After 2x upsampling, the corner of the original grid that is nearest to a contour pixel lies on the true edge.
    upsampled = crop.mask.repeat(2, axis=0).repeat(2, axis=1).view(np.uint8)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return []
    rings = [_drop_repeated_vertices((contour[:, 0] + 1) // 2 + (crop.x, crop.y)) for contour in contours]
    parent_indices = hierarchy[0, :, 3]
    polygons = []
    for index in np.flatnonzero(parent_indices < 0):
        holes = [rings[hole_index] for hole_index in np.flatnonzero(parent_indices == index)]
        polygons.append(join_polygons([rings[index], *holes]))
    return polygons


def mask_to_simplified_polygons(crop: CroppedMask) -> list[np.ndarray]:
    """Return polygons within about a pixel of the mask, with few enough vertices to edit manually."""
    tolerance = max(1.0, _SIMPLIFICATION_TOLERANCE * max(crop.mask.shape))
    polygons = []
    for polygon in mask_to_polygons(crop):
        simplified = cv2.approxPolyDP(polygon.astype(np.int32), tolerance, closed=True)[:, 0]
        polygons.append(simplified if len(simplified) >= 3 else polygon)
    return polygons


def join_polygons(polygons: list[np.ndarray]) -> np.ndarray:
    """Join (K, 2) polygons into one, by bridges that are traversed in both directions and so add no area."""
    from scipy.spatial import KDTree

    joined = polygons[0]
    for polygon in polygons[1:]:
        distances, nearest_indices = KDTree(joined).query(polygon)
        entry_index = int(distances.argmin())
        exit_index = int(nearest_indices[entry_index])
        # The bridge is axis-aligned, because a diagonal one can be rasterized differently in its two directions.
        corner = [[joined[exit_index, 0], polygon[entry_index, 1]]]
        loop = [corner, polygon[entry_index:], polygon[: entry_index + 1], corner]
        joined = np.concatenate([joined[: exit_index + 1], *loop, joined[exit_index:]])
    return joined


def _drop_repeated_vertices(polygon: np.ndarray) -> np.ndarray:
    differs_from_previous = (polygon != np.roll(polygon, 1, axis=0)).any(axis=1)
    return polygon[differs_from_previous]
