"""Supervises the surface head during fine-tuning on data without surface labels, so that it does not forget fines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import cv2
import numpy as np

from coal_d2.data.dataset import Sample
from coal_d2.inference.segmenter import Segmenter
from coal_d2.processing.preprocessing import Preprocessing
from coal_d2.simulation.noise import generate_noise
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures import rle
from coal_d2.structures.masks import CroppedMask
from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, UNKNOWN
from coal_d2.training.transforms.sample import UNLABELED_ID, SegmentationSample, resize_label_map

# Limits the pretrained model's work, so that training starts as soon on a large dataset as on a small one.
_MAX_PSEUDO_LABELED_PIXELS = 20_000_000
_MIN_PSEUDO_LABEL_CONFIDENCE = 0.8

_FINES_TEXTURE_COUNT = 16
_FINES_TEXTURE_SIZE = 192
_FINES_NOISE_THRESHOLD_RANGE = (-1, 0.5)  # Fines are pasted where smooth noise exceeds the threshold.
_FINES_ZOOM_RANGE = (0.8, 1.3)
_FINES_BRIGHTNESS_RANGE = (0.7, 1.8)  # Relative to the image's mean value.
_MIN_REFERENCE_BRIGHTNESS = 30

REHEARSAL_SAMPLE_COUNT = 96
_REHEARSAL_IMAGE_SIZE = 320


def add_surface_pseudo_labels(samples: Sequence[Sample], preprocessing: Preprocessing) -> list[Sample]:
    """Return `samples` with the pretrained model's confident predictions in place of missing surface labels.

    Args:
        preprocessing: that of the model being trained, which determines the resolution of the predictions.
    """
    labeled_samples = list(samples)
    unlabeled_indices = [index for index, sample in enumerate(samples) if not sample.surface]
    if not unlabeled_indices:
        return labeled_samples
    segmenter = Segmenter.load()
    remaining_pixels = _MAX_PSEUDO_LABELED_PIXELS
    for index in np.random.default_rng(0).permutation(unlabeled_indices).tolist():
        if remaining_pixels < 0:
            break
        sample = samples[index]
        remaining_pixels -= sample.width * sample.height
        scale = min(1.0, preprocessing.get_scale(*sample.size))
        labeled_samples[index] = _predict_surface_labels(segmenter, sample, scale)
    return labeled_samples


def _predict_surface_labels(segmenter: Segmenter, sample: Sample, scale: float) -> Sample:
    """Return a copy of `sample` with the surface labels that `segmenter` predicts at `scale`."""
    spec = replace(segmenter.spec, preprocessing=replace(segmenter.spec.preprocessing, scale=scale))
    # A threshold of 1 skips the instances.
    surface_map = Segmenter(segmenter.backend, spec)(sample.read_image(), threshold=1).ground
    if not surface_map:
        return sample
    labels = surface_map.to_labels(_MIN_PSEUDO_LABEL_CONFIDENCE)
    encoded_masks = {}
    for label in (EMPTY_BELT, FINES, COARSE, UNKNOWN):
        encoded_masks[label] = rle.encode(CroppedMask(0, 0, labels == label), labels.shape)
    return replace(sample, surface=encoded_masks)


@cache
def _render_fines_texture(index: int) -> np.ndarray:
    image, _ = Simulation("fines", _FINES_TEXTURE_SIZE, _FINES_TEXTURE_SIZE).render_image(index)
    return np.tile(image, (2, 2, 1))


def paste_fines(rng: np.random.Generator, sample: SegmentationSample, id_map_scale: int) -> None:
    """Paste simulated fines onto random regions of the empty belt between the instances, in place.

    Args:
        id_map_scale: the resolution of `sample.id_map`, relative to `sample.image`.
    """
    height, width, channel_count = sample.image.shape
    is_empty_belt = resize_label_map(sample.surface, (height, width)) == EMPTY_BELT
    is_background = sample.id_map[::id_map_scale, ::id_map_scale] == 0
    noise = generate_noise(rng, (height, width), 2)
    fines_mask = is_empty_belt & is_background & (noise > rng.uniform(*_FINES_NOISE_THRESHOLD_RANGE))

    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), rng.uniform(*_FINES_ZOOM_RANGE))
    texture = _render_fines_texture(rng.integers(_FINES_TEXTURE_COUNT))
    texture = cv2.warpAffine(texture, rotation, (width, height), borderMode=cv2.BORDER_REFLECT)
    brightness = max(sample.image.mean(), _MIN_REFERENCE_BRIGHTNESS) * rng.uniform(*_FINES_BRIGHTNESS_RANGE)
    texture = cv2.convertScaleAbs(texture, alpha=brightness / texture.mean())

    np.copyto(sample.image, texture[..., :channel_count], where=fines_mask[..., None])
    surface_mask = resize_label_map(fines_mask.view(np.uint8), sample.surface.shape).view(bool)
    sample.surface[surface_mask] = FINES


@cache
def render_rehearsal_sample(index: int, enhance: bool) -> SegmentationSample:
    """Render a simulated belt that has surface labels, and whose material is UNLABELED_ID.

    Without such samples, the surface head overfits to the belt in the training data.

    Args:
        index: in range(REHEARSAL_SAMPLE_COUNT).
        enhance: as in `Preprocessing`.
    """
    preset = "varied" if index % 2 else "run-of-mine"
    image, ground_truth = Simulation(preset, _REHEARSAL_IMAGE_SIZE, _REHEARSAL_IMAGE_SIZE).render_image(index)
    surface = ground_truth.surface
    id_map = np.where(surface == EMPTY_BELT, 0, UNLABELED_ID).astype(np.uint16)
    return SegmentationSample(Preprocessing(enhance=enhance)(image, 1.0), id_map, np.zeros(0, np.int64), surface)
