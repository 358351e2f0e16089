"""The copy-paste augmentation."""

from collections import deque

import cv2
import numpy as np

from coal_d2.training.transforms.geometry import sample_orientation, warp_sample
from coal_d2.training.transforms.sample import UNLABELED_ID, VOID_ID, SegmentationSample, compute_instance_boxes

_BANK_CAPACITY = 256
_MAX_COLLECTED_PER_SAMPLE = 2
_BORDER_MARGIN = 2  # In image pixels. An instance that is closer to the border may be truncated.
_MIN_AREA = 100  # In image pixels.
_MIN_BOX_FILL_RATIO = 0.3
_CROP_PADDING = (-1, -1, 2, 2)  # One image pixel on each side of an XYXY box that has been rounded down.
_MAX_OVERLAP_RATIO = 0.4  # The fraction of a pasted instance that may cover other instances.


class CopyPaste:
    """Pastes instances from earlier samples, which yields more touching instances and more varied backgrounds.

    Attributes:
        instance_bank: the most recently collected instances, each as a tight crop.
    """

    def __init__(self, id_map_scale: int) -> None:
        """
        Args:
            id_map_scale: the resolution of the samples' id maps, relative to their images.
        """
        self.id_map_scale = id_map_scale
        self.instance_bank: deque[SegmentationSample] = deque(maxlen=_BANK_CAPACITY)

    def collect_instances(self, rng: np.random.Generator, sample: SegmentationSample) -> None:
        """Add up to two of the sample's compact, untruncated instances to `instance_bank`."""
        scale = self.id_map_scale
        boxes, areas = compute_instance_boxes(sample.id_map, len(sample.classes))
        margin = _BORDER_MARGIN * scale
        max_corner = np.array(sample.id_map.shape[::-1]) - margin
        is_inside = (boxes[:, :2] > margin).all(1) & (boxes[:, 2:] < max_corner).all(1)
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        is_compact = areas > np.maximum(_MIN_BOX_FILL_RATIO * box_areas, _MIN_AREA * scale**2)

        for index in rng.permutation(np.flatnonzero(is_inside & is_compact))[:_MAX_COLLECTED_PER_SAMPLE]:
            x0, y0, x1, y1 = boxes[index] // scale + _CROP_PADDING
            id_window = sample.id_map[y0 * scale : y1 * scale, x0 * scale : x1 * scale]
            if id_window.max() >= UNLABELED_ID:
                continue
            image = sample.image[y0:y1, x0:x1].copy()
            id_map = (id_window == index + 1).astype(np.uint16)
            self.instance_bank.append(SegmentationSample(image, id_map, sample.classes[index : index + 1]))

    def paste_instance(self, rng: np.random.Generator, sample: SegmentationSample) -> None:
        """Paste a random instance from `instance_bank` into `sample`, in place, unless it does not fit there."""
        scale = self.id_map_scale
        source = self.instance_bank[rng.integers(len(self.instance_bank))]
        orientation = sample_orientation(rng, "horizontal", rotate=True)
        source_extent = np.array(source.extent)
        width, height = (np.abs(orientation) @ source_extent).round().astype(int).tolist()
        image_width, image_height = sample.extent
        if width >= image_width or height >= image_height:
            return
        instance = warp_sample(source, orientation, source_extent / 2, (width, height), scale)

        x = rng.integers(image_width - width)
        y = rng.integers(image_height - height)
        id_window = sample.id_map[y * scale : (y + height) * scale, x * scale : (x + width) * scale]
        mask = instance.id_map == 1
        covered_ids = id_window[mask]
        if covered_ids.max() == VOID_ID or np.count_nonzero(covered_ids) > _MAX_OVERLAP_RATIO * len(covered_ids):
            return

        sample.classes = np.append(sample.classes, instance.classes)
        id_window[mask] = len(sample.classes)
        alpha = cv2.resize(mask.astype(np.float32), (width, height))
        image_window = sample.image[y : y + height, x : x + width]
        image_window[:] = cv2.blendLinear(instance.image, image_window, alpha, 1 - alpha).reshape(image_window.shape)
