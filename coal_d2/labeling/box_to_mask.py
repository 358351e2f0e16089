"""Convert box annotations to masks with SAM, and cache the masks of each image."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.io.files import compute_digest, get_cache_directory, read_json, write_json
from coal_d2.labeling.sam_predictor import DEFAULT_SAM_MODEL, SAM_INPUT_SIZE, SamPredictor
from coal_d2.labeling.tiling import iter_embedded_tiles
from coal_d2.structures import rle
from coal_d2.structures.masks import CroppedMask, crop_mask, paste_mask
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_CACHE_VERSION = 2  # increment it when a change affects the masks
_LOG_INTERVAL_SECONDS = 30
_MOSAIC_COLUMNS = 6
_MOSAIC_CAPACITY = _MOSAIC_COLUMNS**2
_PATCH_SIZE = SAM_INPUT_SIZE // _MOSAIC_COLUMNS
_CONTEXT_RATIO = 1.35  # the side of a patch's source region divided by the longer side of its box
_CONTEXT_PADDING = 4  # pixels
_MIN_BOX_COVERAGE = 0.4  # the fraction of a box that the bounding box of a valid mask covers


class _Patch(NamedTuple):
    """A box and its context, resized for a mosaic.

    Attributes:
        box: the XYXY box, in image pixels.
        region: the XYXY square of the image that `pixels` shows.
        image_size: (height, width) of the image.
    """

    sample_index: int
    box: np.ndarray
    region: np.ndarray
    image_size: tuple[int, int]
    pixels: np.ndarray


def convert_boxes_to_masks(samples: Sequence[Sample], teacher_name: str | None = None) -> list[Sample]:
    """Return the samples with a mask in place of each box annotation.

    Args:
        samples: any samples. Those without boxes are returned unchanged.
        teacher_name: the SAM 2.1 model, which is loaded only if some masks are not in the cache.
    """
    cache_paths = {}
    masks_by_sample = {}
    uncached_samples = {}
    for index, sample in enumerate(samples):
        if not sample.has_boxes:
            continue
        cache_paths[index] = _get_cache_path(sample, teacher_name)
        cached_masks = _read_cached_masks(cache_paths[index], len(_get_boxes(sample)))
        if cached_masks is None:
            uncached_samples[index] = sample
        else:
            masks_by_sample[index] = cached_masks

    if uncached_samples:
        predictor = SamPredictor(teacher_name)
        logger.info("Converting the boxes of %d images to masks with SAM. The masks are cached.", len(uncached_samples))
        last_log_time = monotonic()
        for index, crops in _predict_masks(uncached_samples, predictor):
            masks_by_sample[index] = [rle.encode(crop, samples[index].size) for crop in crops]
            with suppress(OSError):  # without a cache, the masks are only computed again
                write_json(cache_paths[index], masks_by_sample[index])
            if monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                logger.info("Converted %d of %d images", len(masks_by_sample), len(cache_paths))
                last_log_time = monotonic()

    converted_samples = list(samples)
    for index, masks in masks_by_sample.items():
        converted_samples[index] = _replace_boxes(samples[index], masks)
    return converted_samples


def _get_boxes(sample: Sample) -> np.ndarray:
    """Return the (N, 4) XYXY boxes of the annotations that have no mask."""
    boxes = np.array([annotation.xywh for annotation in sample.annotations if annotation.is_box], float)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _replace_boxes(sample: Sample, masks: list[rle.Rle]) -> Sample:
    remaining_masks = iter(masks)
    annotations = [
        Annotation.from_rle(annotation.class_id, next(remaining_masks)) if annotation.is_box else annotation
        for annotation in sample.annotations
    ]
    return replace(sample, annotations=annotations)


def _get_cache_path(sample: Sample, teacher_name: str | None) -> Path:
    image_digest = hashlib.sha256(sample.content).hexdigest() if sample.content else compute_digest(sample.path)
    key = repr((_CACHE_VERSION, teacher_name or DEFAULT_SAM_MODEL, image_digest, _get_boxes(sample).tolist()))
    return get_cache_directory() / "outlines" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def _read_cached_masks(path: Path, expected_count: int) -> list[rle.Rle] | None:
    """Return the cached masks, or None if the file is missing or damaged."""
    try:
        masks = list(read_json(path))
    except (CoalError, OSError, TypeError):
        return None
    return masks if len(masks) == expected_count else None


def _predict_masks(samples: dict[int, Sample], predictor: SamPredictor) -> Iterator[tuple[int, list[CroppedMask]]]:
    """Yield each sample's index and masks as soon as they are complete.

    SAM's encoder is the slow step, so the boxes of images that have few are packed into shared mosaics.
    """
    last_index = next(reversed(samples))
    pending_patches: list[_Patch] = []
    partial_results: dict[int, list[CroppedMask]] = defaultdict(list)
    for index, sample in samples.items():
        image = sample.read_image()
        boxes = _get_boxes(sample)
        if len(boxes) >= _MOSAIC_CAPACITY:
            yield index, _predict_in_image(image, boxes, predictor)
        else:
            pending_patches += [_extract_patch(index, image, box) for box in boxes]

        min_patch_count = 1 if index == last_index else _MOSAIC_CAPACITY
        while len(pending_patches) >= min_patch_count:
            patches = pending_patches[:_MOSAIC_CAPACITY]
            del pending_patches[:_MOSAIC_CAPACITY]
            for patch, crop in zip(patches, _predict_in_mosaic(patches, predictor)):
                crops = partial_results[patch.sample_index]
                crops.append(crop)
                if len(crops) == len(_get_boxes(samples[patch.sample_index])):
                    yield patch.sample_index, partial_results.pop(patch.sample_index)


def _predict_in_image(image: np.ndarray, boxes: np.ndarray, predictor: SamPredictor) -> list[CroppedMask]:
    crops_by_index = {}
    for tile in iter_embedded_tiles(image, boxes, predictor):
        sam_masks = tile.predict_from_boxes(boxes[tile.box_indices])
        for index, sam_mask in zip(tile.box_indices.tolist(), sam_masks):
            crops_by_index[index] = _fit_mask_to_box(sam_mask.crop, boxes[index])
    return [crops_by_index[index] for index in range(len(boxes))]


def _extract_patch(sample_index: int, image: np.ndarray, box: np.ndarray) -> _Patch:
    height, width = image.shape[:2]
    side = int(_CONTEXT_RATIO * (box[2:] - box[:2]).max()) + _CONTEXT_PADDING
    x, y = np.round((box[:2] + box[2:] - side) / 2).astype(int).tolist()
    square = cv2.copyMakeBorder(
        image[max(y, 0) : y + side, max(x, 0) : x + side],
        top=max(-y, 0),
        bottom=max(y + side - height, 0),
        left=max(-x, 0),
        right=max(x + side - width, 0),
        borderType=cv2.BORDER_CONSTANT,
    )
    interpolation = cv2.INTER_AREA if side > _PATCH_SIZE else cv2.INTER_CUBIC
    pixels = cv2.resize(square, (_PATCH_SIZE, _PATCH_SIZE), interpolation=interpolation)
    return _Patch(sample_index, box, np.array([x, y, x + side, y + side]), (height, width), pixels)


def _predict_in_mosaic(patches: list[_Patch], predictor: SamPredictor) -> list[CroppedMask]:
    """Embed the patches as one image, and return each patch's mask in the coordinates of its source image."""
    mosaic = np.zeros((SAM_INPUT_SIZE, SAM_INPUT_SIZE, 3), np.uint8)
    cell_origins = []
    for index, patch in enumerate(patches):
        row, column = divmod(index, _MOSAIC_COLUMNS)
        x = column * _PATCH_SIZE
        y = row * _PATCH_SIZE
        mosaic[y : y + _PATCH_SIZE, x : x + _PATCH_SIZE] = patch.pixels
        cell_origins.append((x, y))

    # The offsets are (N, 4), so that they apply to both corners of a box. The scales are (N, 1).
    mosaic_offsets = np.tile(cell_origins, 2)
    regions = np.array([patch.region for patch in patches])
    image_offsets = np.tile(regions[:, :2], 2)
    scales = _PATCH_SIZE / (regions[:, 2] - regions[:, 0])[:, None]
    prompt_boxes = (np.array([patch.box for patch in patches]) - image_offsets) * scales + mosaic_offsets
    sam_masks = predictor.embed_image(mosaic).predict_from_boxes(prompt_boxes)
    mask_boxes = (np.array([sam_mask.crop.box for sam_mask in sam_masks]) - mosaic_offsets) / scales + image_offsets

    crops = []
    for patch, sam_mask, mask_box in zip(patches, sam_masks, mask_boxes):
        crop = paste_mask(sam_mask.crop.mask.astype(np.float32), mask_box, patch.image_size)
        crops.append(_fit_mask_to_box(crop, patch.box))
    return crops


def _fit_mask_to_box(crop: CroppedMask, box: np.ndarray) -> CroppedMask:
    """Clip a mask to an XYXY box. If the result is much smaller than the box, return the inscribed ellipse."""
    x0, y0, x1, y1 = np.round(box).astype(int).tolist()
    left = max(x0 - crop.x, 0)
    top = max(y0 - crop.y, 0)
    right = max(x1 - crop.x, 0)
    bottom = max(y1 - crop.y, 0)
    clipped = crop_mask(crop.mask[top:bottom, left:right], crop.x + left, crop.y + top)
    box_width = max(x1 - x0, 1)
    box_height = max(y1 - y0, 1)
    if clipped.mask.size >= _MIN_BOX_COVERAGE * box_width * box_height:
        return clipped
    ellipse = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (box_width, box_height))
    return crop_mask(ellipse.view(bool), x0, y0)
