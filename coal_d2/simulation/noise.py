"""Procedural noise. Cropping a few cached fields is far cheaper than generating noise for each lump."""

import math
from functools import cache

import cv2
import numpy as np

NOISE_PERIOD = 512  # pixels, in both axes
_FREQUENCY_OFFSET = 1 / 128  # bounds the amplitude of the lowest frequencies


@cache
def _build_noise_field(slope: float, stretch: float) -> np.ndarray:
    """Return 2 x 2 periods of a periodic noise field with zero mean and unit variance."""
    rng = np.random.default_rng(round(100 * slope + stretch))
    frequency = np.hypot(np.fft.fftfreq(NOISE_PERIOD)[:, None] * stretch, np.fft.rfftfreq(NOISE_PERIOD))
    white_noise = rng.standard_normal((NOISE_PERIOD, NOISE_PERIOD))
    field = np.fft.irfft2(np.fft.rfft2(white_noise) * (frequency + _FREQUENCY_OFFSET) ** -slope)
    field = (field - field.mean()) / field.std()
    return np.tile(field, (2, 2)).astype(np.float32)


def generate_noise(rng: np.random.Generator, shape: tuple[int, ...], slope: float, stretch: float = 1) -> np.ndarray:
    """Return float32 noise with unit variance. The result may be a view of a cache, so do not modify it.

    Args:
        rng: selects the offset into the cached field.
        shape: (height, width).
        slope: the amplitude falls as `frequency ** -slope`. 0 is white noise, 1 resembles rough stone and 2 clouds.
        stretch: the factor by which features are longer in y than in x.
    """
    y, x = rng.integers(NOISE_PERIOD, size=2)
    noise = _build_noise_field(slope, stretch)[y : y + NOISE_PERIOD, x : x + NOISE_PERIOD]
    if max(shape) > NOISE_PERIOD:
        noise = np.tile(noise, (math.ceil(shape[0] / NOISE_PERIOD), math.ceil(shape[1] / NOISE_PERIOD)))
    return noise[: shape[0], : shape[1]]


def generate_bands(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return (H, W) noise that forms layers at a random angle, as in bedded coal, shale or wood."""
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 180), rng.uniform(0.8, 2))
    streaks = generate_noise(rng, (NOISE_PERIOD, NOISE_PERIOD), slope=1, stretch=12)
    return cv2.warpAffine(streaks, rotation, shape[::-1], borderMode=cv2.BORDER_WRAP)


def apply_soft_threshold(field: np.ndarray, threshold: float, sharpness: float = 3) -> np.ndarray:
    """Map `field` to [0, 1] with a ramp that starts at `threshold` and has the slope `sharpness`."""
    return np.clip((field - np.float32(threshold)) * np.float32(sharpness), 0, 1)


def generate_patches(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    slope: float,
    threshold_range: tuple[float, float],
    sharpness: float,
) -> np.ndarray:
    """Return an (H, W) map in [0, 1] of the regions where noise exceeds a threshold drawn from `threshold_range`."""
    field = generate_noise(rng, shape, slope)
    return apply_soft_threshold(field, rng.uniform(*threshold_range), sharpness)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a value in [low, high) whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())
