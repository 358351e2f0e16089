"""Geometric augmentations. A belt seen from above has no preferred orientation, so any rotation or flip is valid."""

import math

import cv2
import numpy as np

from coal_d2.processing.preprocessing import PAD_VALUE
from coal_d2.structures.surface import LABEL_STRIDE, UNKNOWN
from coal_d2.training.transforms.sample import VOID_ID, SegmentationSample

_MAX_CENTER_OFFSET = 0.8  # From the focus point, as a fraction of half of the crop's size.


def sample_orientation(rng: np.random.Generator, flip: str, *, rotate: bool, any_angle: bool = False) -> np.ndarray:
    """Return a random 2x2 orthogonal matrix.

    Args:
        flip: the flip that is applied with probability 0.5, as in INPUT.RANDOM_FLIP.
        rotate: whether to rotate as well.
        any_angle: whether the angle is continuous, instead of a multiple of 90 degrees.
    """
    sign = rng.choice((-1.0, 1.0))
    x_sign = sign if flip == "horizontal" else 1.0
    y_sign = sign if flip == "vertical" else 1.0
    reflection = np.diag([x_sign, y_sign])
    if not rotate:
        return reflection
    angle = rng.uniform(0, 2 * np.pi) if any_angle else rng.integers(4) * np.pi / 2
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    # Rounding makes the right angles exact.
    return rotation.round(9) @ reflection


def sample_crop_center(
    rng: np.random.Generator,
    source: SegmentationSample,
    transform: np.ndarray,
    crop_extent: tuple[int, int],
    focus_point: np.ndarray | None = None,
) -> np.ndarray:
    """Return a random (x, y) center in `source.image`, such that the crop is inside it as far as possible.

    Args:
        transform: the 2x2 matrix that maps the crop's pixels to those of `source.image`.
        crop_extent: the crop's (width, height).
        focus_point: an (x, y) point that the crop should contain. By default, the center is uniform.
    """
    source_extent = np.array(source.extent, float)
    # The corners of an obliquely rotated crop may lie outside, so its bounding box is corrected for the rotation.
    rotation = transform / np.hypot(*transform[0])
    half_extent = np.abs(transform) @ crop_extent / 2 / np.abs(rotation).sum(1)
    half_extent = np.minimum(half_extent, source_extent / 2)
    if focus_point is None:
        center = rng.uniform(0, source_extent)
    else:
        center = focus_point + rng.uniform(-_MAX_CENTER_OFFSET, _MAX_CENTER_OFFSET, 2) * half_extent
    return np.clip(center, half_extent, source_extent - half_extent).round()


def warp_sample(
    source: SegmentationSample,
    transform: np.ndarray,
    center: np.ndarray,
    crop_extent: tuple[int, int],
    id_map_scale: int,
) -> SegmentationSample:
    """Resample a crop of `source`. Pixels outside `source` are padded, and are VOID_ID and UNKNOWN in the labels.

    Args:
        transform: the 2x2 matrix that maps the crop's pixels to those of `source.image`.
        center: the crop's (x, y) center in `source.image`.
        crop_extent: the (width, height) of the output image.
        id_map_scale: the resolution of the output id map, relative to the output image.
    """
    width, height = crop_extent
    origin = center - transform @ crop_extent / 2

    def warp_array(array: np.ndarray, stride: float, interpolation: int, pad_value: int) -> np.ndarray:
        """Warp one of the source's arrays, to `stride` output image pixels per element."""
        array_scale = np.divide(array.shape[1::-1], source.extent)
        linear = array_scale[:, None] * transform * stride
        # OpenCV's coordinates refer to pixel centers.
        translation = array_scale * origin + linear.sum(1) / 2 - 0.5
        return cv2.warpAffine(
            array,
            np.column_stack([linear, translation]),
            (math.ceil(width / stride), math.ceil(height / stride)),
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderValue=(pad_value,) * 3,
        )

    image = warp_array(source.image, 1, cv2.INTER_LINEAR, PAD_VALUE)
    id_map = warp_array(source.id_map, 1 / id_map_scale, cv2.INTER_NEAREST, VOID_ID)
    surface = warp_array(source.surface, LABEL_STRIDE, cv2.INTER_NEAREST, UNKNOWN)
    return SegmentationSample(image.reshape(height, width, -1), id_map, source.classes, surface)
