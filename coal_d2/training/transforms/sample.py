"""A decoded training image with its instances as one id map, whose cost is independent of the instance count."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Self

import cv2
import numpy as np

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.processing.preprocessing import Preprocessing, rasterize_polygon
from coal_d2.structures import rle
from coal_d2.structures.masks import paint_masks
from coal_d2.structures.surface import LOAD, UNKNOWN

# Special values in an id map.
VOID_ID = 65535  # Padding, or outside the belt's ROI polygon.
UNLABELED_ID = 65534  # Valid pixels that may show instances without labels.

# A little finer than the surface targets, which are resampled from this map.
_SURFACE_MAP_STRIDE = 3


@dataclass
class SegmentationSample:
    """An image and its labels. All maps cover the same field of view, at resolutions of their own.

    Attributes:
        image: (H, W, C) uint8.
        id_map: uint16, often finer than `image`: 0 for background, i + 1 for instance i, UNLABELED_ID or VOID_ID.
        classes: (N,) class index of each instance.
        surface: a coarse uint8 map of the labels in `structures.surface`.
    """

    image: np.ndarray
    id_map: np.ndarray
    classes: np.ndarray
    surface: np.ndarray = field(default_factory=lambda: np.full((1, 1), UNKNOWN, np.uint8))

    @classmethod
    def from_sample(cls, sample: Sample, preprocessing: Preprocessing, image_scale: float, id_map_scale: float) -> Self:
        """Read the image of a dataset sample, and rasterize its labels.

        Args:
            image_scale: the resolution of `image`, relative to the image file.
            id_map_scale: the resolution of `id_map`, relative to the image file. It is never upsampled.
        """
        # Where masks overlap, the smaller instance is assumed to be on top.
        instances = sorted(sample.instances, key=lambda instance: -instance.area)
        id_map = _rasterize_instances(sample, instances)
        roi_polygon = preprocessing.get_roi_polygon(*sample.size)
        if roi_polygon:
            id_map[~rasterize_polygon(roi_polygon, sample.size)] = VOID_ID
        if id_map_scale < 1:
            width = max(1, round(sample.width * id_map_scale))
            height = max(1, round(sample.height * id_map_scale))
            id_map = resize_label_map(id_map, (height, width))

        image = preprocessing(sample.read_image(), image_scale)
        classes = np.array([instance.class_id for instance in instances], np.int64)
        if not sample.surface:
            return cls(image, id_map, classes)
        surface_size = [max(1, side // _SURFACE_MAP_STRIDE) for side in image.shape[:2]]
        return cls(image, id_map, classes, resize_label_map(_rasterize_surface(sample), surface_size))

    @property
    def extent(self) -> tuple[int, int]:
        """The (width, height) of `image`."""
        return self.image.shape[1], self.image.shape[0]

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + self.id_map.nbytes + self.surface.nbytes


def _rasterize_instances(sample: Sample, instances: list[Annotation]) -> np.ndarray:
    id_map = np.zeros(sample.size, np.uint16)
    crowd_masks = [rle.decode(annotation.rle) for annotation in sample.annotations if annotation.crowd]
    paint_masks(id_map, crowd_masks, repeat(UNLABELED_ID))
    instance_masks = (rle.decode(instance.rle) for instance in instances)
    return paint_masks(id_map, instance_masks, count(1))


def _rasterize_surface(sample: Sample) -> np.ndarray:
    """Return the sample's surface labels at their stored resolution. Pixels in none of its masks are LOAD."""
    encoded_masks = list(sample.surface.values())
    surface = np.full(encoded_masks[0]["size"], LOAD, np.uint8)
    return paint_masks(surface, map(rle.decode, encoded_masks), sample.surface.keys())


def resize_label_map(label_map: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize a map of integer labels to (height, width) `size`, by nearest-neighbor sampling."""
    return cv2.resize(label_map, (size[1], size[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def compute_instance_boxes(id_map: np.ndarray, instance_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 4) XYXY boxes and (N,) areas of ids 1..N, in pixels of `id_map`.

    They are accumulated from the horizontal runs of equal ids. An id that does not occur has area 0.
    """
    height, width = id_map.shape
    is_run_start = np.ones(id_map.shape, bool)
    np.not_equal(id_map[:, 1:], id_map[:, :-1], out=is_run_start[:, 1:])
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.append(run_starts[1:], height * width) - run_starts
    instance_indices = id_map.ravel()[run_starts].astype(np.intp) - 1

    is_instance = (instance_indices >= 0) & (instance_indices < instance_count)
    instance_indices = instance_indices[is_instance]
    run_lengths = run_lengths[is_instance]
    y, x = np.divmod(run_starts[is_instance], width)

    boxes = np.zeros((4, instance_count), np.int64)
    boxes[:2] = max(height, width)
    np.minimum.at(boxes[0], instance_indices, x)
    np.minimum.at(boxes[1], instance_indices, y)
    np.maximum.at(boxes[2], instance_indices, x + run_lengths)
    np.maximum.at(boxes[3], instance_indices, y + 1)
    return boxes.T, np.bincount(instance_indices, run_lengths, instance_count)
