"""Align annotations with an image that has an EXIF orientation.

Some annotation tools use the coordinates of the upright image, and others those of the stored image.
"""

from dataclasses import replace

import cv2
import numpy as np

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.io.images import apply_orientation
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures import rle
from coal_d2.structures.masks import CroppedMask, paste_mask

_MIN_STRENGTH_RATIO = 1.25  # the factor by which the alternative's edge strength must exceed the default's
_EDGE_MAP_MAX_SIZE = 640  # pixels on the longer side
_EDGE_BLUR_SIGMA = 1.5


def orient_annotation(annotation: Annotation, orientation: int) -> Annotation:
    """Map an annotation from the stored image to the upright one. `orientation` is the EXIF value, 1 to 8."""
    crop = rle.decode(annotation.rle)
    height, width = annotation.rle["size"]
    x, y = crop.x, crop.y
    if orientation >= 5:  # these orientations swap the axes
        height, width = width, height
        x, y = y, x
    mask = apply_orientation(crop.mask, orientation)
    # An array that increases along both axes shows which of them the orientation reverses.
    probe = apply_orientation(np.array([[0, 1], [2, 3]]), orientation)
    if probe[0, 0] > probe[1, 0]:
        y = height - y - mask.shape[0]
    if probe[0, 0] > probe[0, 1]:
        x = width - x - mask.shape[1]
    oriented_mask = rle.encode(CroppedMask(x, y, mask), (height, width))
    oriented = Annotation.from_rle(annotation.class_id, oriented_mask, annotation.crowd)
    return replace(oriented, is_box=annotation.is_box)


def resize_annotation(annotation: Annotation, image_size: tuple[int, int]) -> Annotation:
    """Rescale an annotation to an image of (height, width) `image_size`.

    Label Studio stores points as fractions of the upright image, but exports them multiplied by the stored size.
    """
    height, width = annotation.rle["size"]
    if (height, width) == image_size:
        return annotation
    scale_xy = np.array([image_size[1] / width, image_size[0] / height])
    if annotation.polygons:
        polygons = [(polygon.reshape(-1, 2) * scale_xy).ravel() for polygon in annotation.polygons]
        mask = rle.from_polygons([polygon.tolist() for polygon in polygons], image_size)
        resized = Annotation.from_rle(annotation.class_id, mask, annotation.crowd, polygons)
        return replace(resized, is_box=annotation.is_box)
    crop = rle.decode(annotation.rle)
    resized_box = np.array(crop.box) * np.tile(scale_xy, 2)
    resized_crop = paste_mask(crop.mask.astype(np.float32), resized_box, image_size)
    return Annotation.from_rle(annotation.class_id, rle.encode(resized_crop, image_size), annotation.crowd)


def select_by_edge_strength(
    sample: Sample, default: list[Annotation], alternative: list[Annotation]
) -> list[Annotation]:
    """Return `alternative` if its contours follow the image's edges clearly better than `default`'s, else `default`."""
    if not default:
        return default
    scale = min(1.0, _EDGE_MAP_MAX_SIZE / max(sample.size))
    blurred = cv2.GaussianBlur(resize_image(sample.read_image(), scale), (0, 0), _EDGE_BLUR_SIGMA)
    edge_map = cv2.morphologyEx(blurred, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
    default_strength = _compute_edge_strength(default, edge_map, scale)
    alternative_strength = _compute_edge_strength(alternative, edge_map, scale)
    return alternative if alternative_strength > _MIN_STRENGTH_RATIO * default_strength else default


def _compute_edge_strength(annotations: list[Annotation], edge_map: np.ndarray, scale: float) -> float:
    """Return the mean of `edge_map` along the annotations' contours, which are first multiplied by `scale`."""
    contour_points = []
    for annotation in annotations:
        crop = rle.decode(annotation.rle)
        contours, _ = cv2.findContours(crop.mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        contour_points += [contour[:, 0] + (crop.x, crop.y) for contour in contours]
    if not contour_points:
        return 0.0
    height, width = edge_map.shape
    x, y = np.minimum(np.concatenate(contour_points) * scale, (width - 1, height - 1)).astype(int).T
    return float(edge_map[y, x].mean())
