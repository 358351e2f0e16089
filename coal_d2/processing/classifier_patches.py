"""The classifier's input: two small patches of each instance, cropped from the original frame."""

from collections.abc import Sequence

import cv2
import numpy as np

from coal_d2.processing.preprocessing import Preprocessing, resize_as_detectron2, resize_image
from coal_d2.structures.masks import CroppedMask

PATCH_SIZE = 64
_ANTIALIASED_SIZE = 1.5 * PATCH_SIZE  # bilinear resizing does not alias from this size down to PATCH_SIZE


def prepare_classifier_image(
    image: np.ndarray, size: tuple[int, int], preprocessing: Preprocessing, classifier_scale: float
) -> tuple[np.ndarray, float]:
    """Resize a frame to the coordinate system of its instances.

    Args:
        image: (H, W, 3) uint8 BGR.
        size: the (height, width) that the instance masks refer to.
        preprocessing: the model's preprocessing.
        classifier_scale: the resize factor that the classifier was fitted at.

    Returns:
        The image at `size`, and the `zoom` argument of `extract_classifier_patches`.
    """
    scale = preprocessing.get_scale(*image.shape[:2])
    zoom = scale / classifier_scale * image.shape[1] / size[1]
    if preprocessing.use_detectron2_resize:
        # Detectron2's loaders pass frames that are already resized. Resizing here too gives both paths one texture.
        image = resize_as_detectron2(image, scale)
    if image.shape[:2] != size:
        image = cv2.resize(image, size[::-1])
    return image, zoom


def extract_classifier_patches(image: np.ndarray, crops: Sequence[CroppedMask], zoom: float = 1.0) -> np.ndarray:
    """Extract the two patches of each instance.

    Args:
        image: (H, W, 3) uint8 BGR.
        crops: N instance masks.
        zoom: the ratio of the resolution that the classifier was fitted at to that of `image`.

    Returns:
        (N, 2 * PATCH_SIZE, PATCH_SIZE, 4) uint8: the results of `extract_patches`, stacked vertically.
    """
    patches = np.empty((len(crops), 2 * PATCH_SIZE, PATCH_SIZE, 4), np.uint8)
    for index, crop in enumerate(crops):
        global_patch, center_patch = extract_patches(crop_with_mask(image, crop), zoom)
        patches[index, :PATCH_SIZE] = global_patch
        patches[index, PATCH_SIZE:] = center_patch
    return patches


def crop_with_mask(image: np.ndarray, crop: CroppedMask) -> np.ndarray:
    """Return an instance's box as (h, w, 4) uint8: BGR, and its mask (0 or 255)."""
    pixels = cv2.cvtColor(image[crop.window], cv2.COLOR_BGR2BGRA)
    pixels[..., 3] = crop.mask * np.uint8(255)
    return pixels


def extract_patches(pixels: np.ndarray, zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return two (PATCH_SIZE, PATCH_SIZE, 4) patches of a `crop_with_mask` result.

    The first is the entire instance, resized. The second is the region around its centroid, at scale `zoom`.
    """
    antialiased = resize_image(pixels, min(1.0, _ANTIALIASED_SIZE / min(pixels.shape[:2])))
    global_patch = cv2.resize(antialiased, (PATCH_SIZE, PATCH_SIZE))

    zoomed = resize_image(pixels, zoom)
    moments = cv2.moments(global_patch[..., 3])
    relative_centroid = np.array([moments["m10"], moments["m01"]]) / (moments["m00"] + 1e-6) / PATCH_SIZE
    centroid = relative_centroid * zoomed.shape[1::-1]
    # An integer translation avoids resampling. Outside the box, the mask channel is 0.
    translation = np.c_[np.eye(2), PATCH_SIZE // 2 - centroid.round()]
    center_patch = cv2.warpAffine(zoomed, translation, (PATCH_SIZE, PATCH_SIZE), flags=cv2.INTER_NEAREST)
    return global_patch, center_patch
