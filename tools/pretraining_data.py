"""Preparation of the real images on which the pretrained weights are trained."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.data.formats.coco import to_coco
from coal_d2.io.files import write_json
from coal_d2.io.images import write_image
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures import rle
from coal_d2.structures.masks import CroppedMask, paint_masks, split_id_map
from coal_d2.structures.surface import EMPTY_BELT, FINES, FINES_AREA, MIN_IGNORE_AREA, MIN_LABEL_AREA, UNKNOWN

_IGNORE_ID = 65535
_LARGE_LUMP_AREA = 50**2  # pixels
_MIN_LARGE_LUMP_COVERAGE = 0.35  # of an image, for it to be upsampled
_CREVICE_BRIGHTNESS = 0.42  # relative to the image's mean; a darker mask is a crevice
_MIN_FINES_BRIGHTNESS = 0.45  # relative to the image's mean


def add_belt_rock_surface_labels(sample: Sample) -> Sample:
    """Label the surface of a belt-rock image by color: its ore is orange and its belt is green.

    Many of its lumps have no annotation, so unannotated ore becomes an ignored region.
    """
    _, green, red = cv2.split(cv2.blur(sample.read_image(), (3, 3)).astype(np.float32))
    min_red_ratio = 0.95 if sample.instances else 1.15
    ore_mask = _dilate_mask(red > min_red_ratio * green + 4, 3)
    ignored_region = Annotation.from_rle(0, _encode_mask(ore_mask), crowd=True)
    unknown_mask = np.zeros_like(ore_mask) if sample.instances else ore_mask
    surface_masks = {EMPTY_BELT: _encode_mask(~ore_mask), UNKNOWN: _encode_mask(unknown_mask)}
    return replace(sample, annotations=[*sample.annotations, ignored_region], surface=surface_masks)


def mark_fully_loaded(sample: Sample) -> Sample:
    """Return `sample` with a surface label which states that no empty belt is visible."""
    return replace(sample, surface={EMPTY_BELT: _encode_mask(np.zeros(sample.size, bool))})


def write_heap_dataset(samples: Sequence[Sample], output_directory: Path, scales: Sequence[float]) -> None:
    """Write a COCO dataset of each image at each scale.

    Images of small lumps are not upsampled, because many of those lumps have no annotation.
    """
    scaled_samples: list[Sample] = []
    for sample in samples:
        scaled_samples.extend(_write_scaled_samples(sample, output_directory / "train", scales))
    file_names = [sample.path.name for sample in scaled_samples]
    write_json(output_directory / "train.json", to_coco(scaled_samples, ["lump"], file_names))


def _write_scaled_samples(sample: Sample, image_directory: Path, scales: Sequence[float]) -> Iterator[Sample]:
    image, ids = _remove_scale_balls(sample)
    areas = np.bincount(ids[ids != _IGNORE_ID])[1:]
    can_upsample = areas[areas > _LARGE_LUMP_AREA].sum() > _MIN_LARGE_LUMP_COVERAGE * ids.size
    for scale in scales:
        if scale > 1 and not can_upsample:
            continue
        path = image_directory / f"{sample.path.stem}-{scale}.jpg"
        scaled_image = resize_image(image, scale)
        scaled_ids = cv2.resize(ids, scaled_image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        write_image(path, scaled_image)
        yield _build_sample(path, scaled_image, scaled_ids)


def _remove_scale_balls(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the image with rock copied over its red scale balls, and an id map without balls and crevices."""
    image = sample.read_image().copy()
    blue, green, red = cv2.split(image)
    is_red = (red > 200) & (green < 50) & (blue < 70)
    ball_mask = _dilate_mask(cv2.morphologyEx(is_red.view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7))), 9)
    shifts = [(y, x) for y in (sample.height // 3, sample.height // 2) for x in (0, sample.width // 3)]
    best_shift = min(shifts, key=lambda shift: np.count_nonzero(ball_mask & np.roll(ball_mask, shift, (0, 1))))
    image[ball_mask] = np.roll(image, best_shift, (0, 1))[ball_mask]

    min_brightness = _CREVICE_BRIGHTNESS * green.mean()
    crops = []
    lump_ids = []
    for lump_id, annotation in enumerate(sample.annotations, 1):
        crop = rle.decode(annotation.rle)
        brightness = green[crop.window][crop.mask].mean()
        ball_fraction = ball_mask[crop.window][crop.mask].mean()
        if brightness > min_brightness and ball_fraction < 0.5:
            crops.append(crop)
            lump_ids.append(_IGNORE_ID if annotation.crowd else lump_id)
    ids = paint_masks(np.zeros(sample.size, np.uint16), crops, lump_ids)
    ids[ball_mask] = _IGNORE_ID
    return image, ids


def _build_sample(path: Path, image: np.ndarray, ids: np.ndarray) -> Sample:
    """Annotate a scaled image. Lumps that became too small are fines, as is any bright region far from a large lump."""
    areas = np.bincount(ids.ravel(), minlength=_IGNORE_ID + 1)
    is_labeled = areas >= MIN_LABEL_AREA
    is_labeled[[0, _IGNORE_ID]] = False
    is_ignored = (areas >= MIN_IGNORE_AREA) & (areas < MIN_LABEL_AREA)
    is_ignored[0] = False
    is_ignored[_IGNORE_ID] = True
    crops = split_id_map(ids * is_labeled[ids]).values()
    annotations = [Annotation.from_rle(0, rle.encode(crop, ids.shape)) for crop in crops]
    annotations.append(Annotation.from_rle(0, _encode_mask(is_ignored[ids]), crowd=True))

    is_near_lump = _dilate_mask((areas >= FINES_AREA)[ids] & (ids > 0), 5)
    brightness = cv2.blur(image[..., 1], (9, 9))
    fines_mask = ~is_near_lump & (brightness > _MIN_FINES_BRIGHTNESS * brightness.mean())
    surface_masks = {EMPTY_BELT: _encode_mask(np.zeros_like(fines_mask)), FINES: _encode_mask(fines_mask)}
    return Sample(path, ids.shape[1], ids.shape[0], annotations, surface=surface_masks)


def _dilate_mask(mask: np.ndarray, kernel_side: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((kernel_side, kernel_side))).view(bool)


def _encode_mask(mask: np.ndarray) -> rle.Rle:
    return rle.encode(CroppedMask(0, 0, mask), mask.shape)
