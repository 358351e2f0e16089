"""Decode a mask image to one integer per pixel, with 0 for the background, and remove image editors' artifacts."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from coal_d2.io.images import read_header
from coal_d2.utils.errors import CoalError

# Colors are packed as 0xRRGGBB.
WHITE = 0xFFFFFF
GRAY_STEP = 0x010101
_CHANNEL_WEIGHTS = np.array([1 << 16, 1 << 8, 1])

_MAX_JPEG_CHROMA = 16  # the largest difference between the channels of a pixel that counts as gray
_MIN_COLOR_DISTANCE = 48  # of 255 in any channel; closer colors are one label color and its noise
_MIN_INTERIOR_AREA = 20  # the number of interior pixels that a label color has at least
_MIN_NOISE_PIXELS = 20
_MIN_NOISE_PIXELS_PER_VALUE = 1.5  # an instance id map has one value for each single-pixel instance


@dataclass
class MaskPixels:
    """A decoded mask image.

    Attributes:
        values: (H, W) packed RGB colors, or the stored numbers if `is_high_depth`.
        is_high_depth: the file has 16 or 32 bits per pixel.
        palette_indices: in a palette image, the index of each packed color.
    """

    values: np.ndarray
    is_high_depth: bool = False
    palette_indices: dict[int, int] = field(default_factory=dict)


def read_mask_pixels(path: Path) -> MaskPixels:
    """Decode a grayscale, RGB, RGBA, palette, 16-bit or 32-bit mask image."""
    read_header(path)  # enforces the pixel limit before decoding
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                return _decode_high_depth(image)
            if image.mode == "P":
                return _decode_palette(image)
            rgba = np.array(image.convert("RGBA")).astype(np.int32)
            is_jpeg = image.format == "JPEG"
    except OSError:
        raise CoalError(f"{path}: the mask is damaged or truncated; copy it again") from None
    return _decode_jpeg(path, rgba[..., :3]) if is_jpeg else _decode_rgba(rgba)


def _decode_high_depth(image: Image.Image) -> MaskPixels:
    values = np.array(image).astype(np.int64)
    gray = values * 255.0 / max(int(values.max()), 1)
    rgb = np.repeat(gray[..., None], 3, axis=2)
    return MaskPixels(_quantize_blended_pixels(values, rgb), is_high_depth=True)


def _decode_jpeg(path: Path, rgb: np.ndarray) -> MaskPixels:
    """Threshold a binary mask, whose two levels the compression has spread over many."""
    if np.ptp(rgb, axis=2).max() > _MAX_JPEG_CHROMA:
        raise CoalError(f"{path}: JPEG compression corrupts the colors of a mask; save it as PNG")
    return MaskPixels((rgb[..., 0] > 127) * WHITE)


def _decode_rgba(rgba: np.ndarray) -> MaskPixels:
    rgb = rgba[..., :3]
    alpha = rgba[..., 3:]
    if not rgb.any() and alpha.min() == 0:  # black on a transparent layer
        rgb = np.full_like(rgb, 255)
    rgb = rgb * (alpha > alpha.max() // 2)
    return MaskPixels(_quantize_blended_pixels(rgb @ _CHANNEL_WEIGHTS, rgb))


def _decode_palette(image: Image.Image) -> MaskPixels:
    indices = np.array(image)
    palette = np.zeros((256, 3), np.int64)
    stored_palette = np.array(image.getpalette()).reshape(-1, 3)
    palette[: len(stored_palette)] = stored_palette
    colors = palette @ _CHANNEL_WEIGHTS
    pixel_counts = np.bincount(indices.ravel(), minlength=256)
    used_indices = np.flatnonzero(pixel_counts)

    # Index 0 is the background, whatever its color. The exception is an RGB mask with a black background that an
    # encoder has converted to a palette image, whose indices are contiguous and in arbitrary order.
    dominant_index = int(pixel_counts.argmax())
    is_converted_rgb = colors[dominant_index] == 0 and used_indices[-1] == len(used_indices) - 1
    background_index = dominant_index if is_converted_rgb else 0
    foreground_indices = used_indices[used_indices != background_index]
    if len(set(colors[foreground_indices]) - {0}) < len(foreground_indices):
        colors = np.arange(256) * GRAY_STEP  # the palette's colors do not distinguish the indices
    colors[background_index] = 0

    rgb = palette[indices] * (indices != background_index)[..., None]
    values = _quantize_blended_pixels(colors[indices], rgb)
    return MaskPixels(values, palette_indices={int(colors[index]): int(index) for index in foreground_indices})


def _quantize_blended_pixels(values: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Undo antialiasing, interpolation or earlier JPEG compression by giving each pixel the nearest label color.

    Args:
        values: (H, W) pixel values. They are returned unchanged if they show no such artifacts.
        rgb: (H, W, 3) colors of the pixels, from 0 to 255.
    """
    from scipy.ndimage import distance_transform_edt

    interior_values, interior_areas = np.unique(values[_find_interior_pixels(values)], return_counts=True)
    if not _has_blending_noise(values, interior_values):
        return values

    candidate_count = np.count_nonzero(interior_areas >= _MIN_INTERIOR_AREA)
    candidate_values = interior_values[np.argsort(-interior_areas)][:candidate_count]
    label_colors = _find_label_colors(values, rgb, candidate_values.tolist())
    quantized = np.zeros_like(values)
    min_distances = np.full(values.shape, np.inf)
    for value, color in label_colors.items():
        distances = np.square(rgb - color).sum(axis=2)
        quantized[distances < min_distances] = value
        min_distances = np.minimum(min_distances, distances)
    if len(label_colors) == 2:
        return quantized
    # A blend of two colors can resemble a third. Such a band is thin, so every pixel takes its nearest interior pixel.
    is_boundary = ~_find_interior_pixels(quantized)
    rows, columns = distance_transform_edt(is_boundary, return_distances=False, return_indices=True)
    return quantized[rows, columns]


def _has_blending_noise(values: np.ndarray, interior_values: np.ndarray) -> bool:
    """Return True if many isolated pixels have values that fill no region anywhere."""
    padded = np.pad(values, 1, constant_values=-1)
    neighbors = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_isolated = np.all([values != neighbor for neighbor in neighbors], axis=0)
    noise_values = values[is_isolated & ~np.isin(values, interior_values)]
    distinct_count = len(np.unique(noise_values))
    min_pixel_count = max(_MIN_NOISE_PIXELS, _MIN_NOISE_PIXELS_PER_VALUE * distinct_count)
    return distinct_count >= 2 and len(noise_values) >= min_pixel_count


def _find_label_colors(values: np.ndarray, rgb: np.ndarray, candidate_values: list[int]) -> dict[int, np.ndarray]:
    """Return the color of the background and of each candidate that differs clearly from all earlier ones."""
    pixel_colors = rgb.reshape(-1, 3)
    label_colors = {0: np.zeros(3)}
    for value in candidate_values:
        color = pixel_colors[np.argmax(values == value)]
        if all(np.abs(color - other).max() >= _MIN_COLOR_DISTANCE for other in label_colors.values()):
            label_colors[value] = color
    if len(label_colors) == 1:  # the mask is so blurred that it has no uniform region
        brightest_index = pixel_colors.sum(axis=1).argmax()
        label_colors[int(values.ravel()[brightest_index])] = pixel_colors[brightest_index]
    return label_colors


def _find_interior_pixels(values: np.ndarray) -> np.ndarray:
    """Return an (H, W) mask of the pixels whose eight neighbors have the same value."""
    return cv2.morphologyEx(values.astype(np.float64), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
