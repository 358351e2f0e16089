"""Converts an augmented sample to the training input of each kind of model."""

from typing import Any

import cv2
import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances

from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.preprocessing import PAD_VALUE
from coal_d2.processing.watershed import build_semantic_targets
from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, FINES_AREA, LABEL_STRIDE, LOAD, UNKNOWN
from coal_d2.training.transforms.sample import (
    UNLABELED_ID,
    VOID_ID,
    SegmentationSample,
    compute_instance_boxes,
    resize_label_map,
)

# In network input pixels. Smaller fragments, which cropping and pasting leave, are not instances.
_MIN_INSTANCE_AREA = 24
_MIN_BOX_SIZE = 3


class IdMapMasks:
    """Detectron2's mask interface over one id map, so that selecting masks copies no pixels."""

    def __init__(self, id_map: torch.Tensor, ids: torch.Tensor, id_map_scale: int) -> None:
        """
        Args:
            id_map: (H * id_map_scale, W * id_map_scale) instance ids, for an image of (H, W).
            ids: (N,) id of each mask.
        """
        self.id_map = id_map
        self.ids = ids
        self.id_map_scale = id_map_scale

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> "IdMapMasks":
        return IdMapMasks(self.id_map, self.ids[index].reshape(-1), self.id_map_scale)

    def to(self, device: Any) -> "IdMapMasks":
        id_map = self.id_map.to(device, non_blocking=True)
        ids = self.ids.to(device, non_blocking=True)
        return IdMapMasks(id_map, ids, self.id_map_scale)

    def crop_and_resize(self, boxes: torch.Tensor, mask_size: int) -> torch.Tensor:
        """Return (N, mask_size, mask_size) booleans: each mask at the cell centers of its (N, 4) XYXY box."""
        boxes = boxes.detach() * self.id_map_scale
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        cell_centers = (torch.arange(mask_size, device=boxes.device) + 0.5) / mask_size
        coordinates = (boxes[:, :2, None] + box_sizes[:, :, None] * cell_centers).long()  # (N, 2, mask_size)
        height, width = self.id_map.shape
        columns = coordinates[:, 0, None, :].clamp(0, width - 1)
        rows = coordinates[:, 1, :, None].clamp(0, height - 1)
        return self.id_map.take(rows * width + columns) == self.ids[:, None, None]


def _build_image_input(image: np.ndarray) -> dict[str, Any]:
    height, width = image.shape[:2]
    return {"image": torch.from_numpy(image).permute(2, 0, 1), "height": height, "width": width}


def build_surface_target(sample: SegmentationSample) -> torch.Tensor:
    """Return `sample.surface` as a uint8 tensor, corrected where the id map has instances, including pasted ones."""
    id_map = resize_label_map(sample.id_map, sample.surface.shape)
    is_unknown = (id_map == VOID_ID) | ((id_map == UNLABELED_ID) & (sample.surface == EMPTY_BELT))
    is_instance = (id_map > 0) & (id_map < UNLABELED_ID)
    area_by_id = np.bincount(id_map[is_instance], minlength=1) * LABEL_STRIDE**2
    is_coarse = is_instance & (area_by_id.take(id_map, mode="clip") >= FINES_AREA)
    is_load = is_instance & (sample.surface != FINES)
    labels = np.array([UNKNOWN, COARSE, LOAD], np.uint8)
    return torch.from_numpy(np.select([is_unknown, is_coarse, is_load], labels, sample.surface))


def build_instance_input(
    sample: SegmentationSample, id_map_scale: int, *, use_bitmasks: bool = False, supports_ignore_mask: bool = False
) -> dict[str, Any]:
    """Return the training input of a Mask R-CNN.

    Args:
        id_map_scale: the resolution of `sample.id_map`, relative to `sample.image`.
        use_bitmasks: whether "gt_masks" are `BitMasks`, instead of `IdMapMasks`.
        supports_ignore_mask: whether the model reads "ignore_mask". Detectron2's RPN has no ignore label, so otherwise
            the unlabeled regions of the image are filled with the padding value.

    Returns:
        "image" (C, H, W), "height", "width", "instances", and "ignore_mask", which marks (H, W) unlabeled pixels.
    """
    image = sample.image
    pixel_ids = np.ascontiguousarray(sample.id_map[::id_map_scale, ::id_map_scale])
    min_erased_id = VOID_ID if supports_ignore_mask else UNLABELED_ID
    if pixel_ids.max() >= min_erased_id:
        erase_mask = cv2.compare(pixel_ids, min_erased_id, cv2.CMP_GE)
        image = cv2.copyTo(np.full_like(image, PAD_VALUE), erase_mask, image).reshape(image.shape)

    boxes, areas = compute_instance_boxes(sample.id_map, len(sample.classes))
    has_min_area = areas >= _MIN_INSTANCE_AREA * id_map_scale**2
    has_min_size = (boxes[:, 2:] - boxes[:, :2] >= _MIN_BOX_SIZE * id_map_scale).all(1)
    keep_indices = np.flatnonzero(has_min_area & has_min_size)
    instance_ids = keep_indices + 1

    instances = Instances(image.shape[:2])
    instances.gt_boxes = Boxes(torch.from_numpy(boxes[keep_indices] / id_map_scale))
    instances.gt_classes = torch.from_numpy(sample.classes[keep_indices])
    if use_bitmasks:
        pixel_centers = slice(id_map_scale // 2, None, id_map_scale)
        instances.gt_masks = BitMasks(sample.id_map[pixel_centers, pixel_centers] == instance_ids[:, None, None])
    else:
        # torch cannot index uint16 tensors, and no sample has enough instances to reach the sign bit.
        id_map = torch.from_numpy(sample.id_map.view(np.int16))
        instances.gt_masks = IdMapMasks(id_map, torch.from_numpy(instance_ids), id_map_scale)
    return _build_image_input(image) | {
        "instances": instances,
        "ignore_mask": torch.from_numpy(pixel_ids == UNLABELED_ID),
    }


def build_semantic_input(
    sample: SegmentationSample, background_label: int, postprocess_config: PostprocessConfig
) -> dict[str, Any]:
    """Return the training input of a semantic model, for a sample whose id map has the image's resolution.

    Returns:
        "image" (C, H, W), "height", "width", "sem_seg" (H, W) class labels, and "markers" (H, W) watershed markers.
    """
    # Merging the special ids keeps the lookup tables small.
    id_map = np.minimum(sample.id_map, len(sample.classes) + 1)
    labels, markers = build_semantic_targets(id_map, sample.classes, background_label, postprocess_config)
    return _build_image_input(sample.image) | {
        "sem_seg": torch.from_numpy(labels),
        "markers": torch.from_numpy(markers),
    }
