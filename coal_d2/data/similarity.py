"""Detect duplicate and near-duplicate images."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from coal_d2.data.dataset import Problems, Sample
from coal_d2.processing.preprocessing import resize_image
from coal_d2.utils.cpu import get_cpu_count
from coal_d2.utils.errors import CoalError

_THUMBNAIL_SIZE = 24
_DESCRIPTOR_LENGTH = _THUMBNAIL_SIZE**2
_MIN_COSINE_SIMILARITY = 0.97
_CHUNK_SIZE = 1024  # rows of the similarity matrix that are computed at once


def compute_descriptors(samples: list[Sample], problems: Problems | None = None) -> np.ndarray:
    """Decode every image and return (N, D) unit vectors of high-pass filtered thumbnails.

    An unreadable image has a zero vector, and is added to `problems`. So does, without a problem, an image with no
    annotations: all empty belts look alike, and sharing them between splits leaks nothing.
    """

    def describe_sample(sample: Sample) -> np.ndarray:
        try:
            image = sample.read_image()
        except CoalError as error:
            if problems is not None:
                problems.add_exception(error)
            return np.zeros(_DESCRIPTOR_LENGTH, np.float32)
        if not sample.annotations:
            return np.zeros(_DESCRIPTOR_LENGTH, np.float32)
        return _compute_descriptor(image)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        descriptors = list(pool.map(describe_sample, samples))
    return np.array(descriptors, np.float32).reshape(len(samples), _DESCRIPTOR_LENGTH)


def find_near_duplicates(queries: np.ndarray, references: np.ndarray) -> list[tuple[int, int]]:
    """Return (query index, index of the first similar reference) for each query descriptor that has one."""
    if len(references) == 0:
        return []
    pairs = []
    for start in range(0, len(queries), _CHUNK_SIZE):
        is_similar = queries[start : start + _CHUNK_SIZE] @ references.T > _MIN_COSINE_SIMILARITY
        for row in np.flatnonzero(is_similar.any(axis=1)).tolist():
            pairs.append((start + row, int(is_similar[row].argmax())))
    return pairs


def _compute_descriptor(image: np.ndarray) -> np.ndarray:
    downsampled = resize_image(image, min(1, 4 * _THUMBNAIL_SIZE / min(image.shape[:2])))
    gray = cv2.cvtColor(downsampled, cv2.COLOR_BGR2GRAY).astype(np.float32)
    thumbnail = cv2.resize(gray, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    # Remove the belt's streaks and the illumination, which all frames have in common.
    thumbnail -= np.median(thumbnail, axis=0)
    thumbnail -= np.median(thumbnail, axis=1)[:, None]
    high_pass = (thumbnail - cv2.blur(thumbnail, (7, 7))).ravel()
    return high_pass / (np.linalg.norm(high_pass) + 1e-6)
