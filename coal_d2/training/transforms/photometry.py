"""Photometric augmentations: illumination, dust, blur, noise and camera processing."""

from dataclasses import dataclass

import cv2
import numpy as np

from coal_d2.processing.preprocessing import resize_image
from coal_d2.simulation.noise import generate_noise
from coal_d2.simulation.optics import CameraProcessing

_NORMALIZED_LEVELS = np.arange(256, dtype=np.float32)[:, None] / 255
_UNIT_GAIN = 128  # The value that represents a gain of 1 in a uint8 gain map.

_UNEVEN_LIGHT_PROBABILITY = 0.3
_MAX_HAZE_LEVEL = 40
_HAZE_TRANSMISSION = 0.92
_MOTION_BLUR_LENGTHS = (3, 3, 5)  # In pixels, drawn uniformly.
_NOISE_STRENGTH_RANGE = (0.01, 0.08)  # The width of the uniform noise, as a fraction of the value range.

_GRAYSCALE_PROBABILITY = 0.4
_SPECKLE_PROBABILITY = 0.4
_SPECKLE_ZOOM_RANGE = (1, 2.5)
_SPECKLE_STRENGTH_RANGE = (0.03, 0.22)
_LOW_RESOLUTION_PROBABILITY = 0.25
_DOWNSAMPLING_FACTOR_RANGE = (1.3, 3)
_CAMERA_PROCESSING_PROBABILITY = 0.75


@dataclass(frozen=True)
class PhotometricAugmentation:
    """Randomly changes the pixel values of an image.

    Attributes:
        light_strength: the maximum absolute log gain of the brightness. It also scales the gamma and the shading.
        color_strength: the maximum absolute log gain of each channel.
        dust_probability: the probability of adding haze.
        blur_probability: the probability of motion or defocus blur.
        noise_probability: the probability of adding sensor noise.
        camera_probability: the probability of simulating a different camera, for color images.
    """

    light_strength: float
    color_strength: float
    dust_probability: float
    blur_probability: float
    noise_probability: float
    camera_probability: float = 0.0

    def __call__(self, rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
        """Return an augmented version of an (H, W, C) uint8 image."""
        shape = image.shape  # OpenCV drops the channel axis of a grayscale image.
        if self.light_strength or self.color_strength:
            image = self._apply_tone_curve(rng, image)
        if self.light_strength and rng.random() < _UNEVEN_LIGHT_PROBABILITY:
            log_gains = rng.uniform(-self.light_strength, self.light_strength, (3, 3))
            gain_map = _upsample_grid(_UNIT_GAIN * np.exp(log_gains), shape)
            image = cv2.multiply(image, gain_map, scale=1 / _UNIT_GAIN)
        if rng.random() < self.dust_probability:
            haze = _upsample_grid(rng.uniform(0, _MAX_HAZE_LEVEL, (5, 5)) * rng.random(), shape)
            image = cv2.addWeighted(image, _HAZE_TRANSMISSION, haze, 1, 0)
        if rng.random() < self.blur_probability:
            image = _blur_image(rng, image)
        if rng.random() < self.noise_probability:
            image = _add_noise(rng, image)
        if shape[2] == 3 and rng.random() < self.camera_probability:
            image = _simulate_camera(rng, image)
        return image.reshape(shape)

    def _apply_tone_curve(self, rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
        log_brightness = rng.uniform(-self.light_strength, self.light_strength)
        log_color_gains = rng.uniform(-self.color_strength, self.color_strength, image.shape[2])
        gamma = np.exp(rng.uniform(-self.light_strength, self.light_strength) / 2)
        curve = _NORMALIZED_LEVELS**gamma * np.exp(log_brightness + log_color_gains)
        lookup_table = np.clip(curve * 255 + 0.5, 0, 255).astype(np.uint8)
        return cv2.LUT(image, lookup_table[None])


def _upsample_grid(grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate a small 2-D grid of values into a uint8 image of (H, W, C) `shape`."""
    height, width, channel_count = shape
    grid = np.clip(grid, 0, 255).astype(np.uint8)
    return cv2.resize(np.dstack([grid] * channel_count), (width, height))


def _blur_image(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Apply a horizontal, a vertical or a square box filter."""
    length = int(rng.choice(_MOTION_BLUR_LENGTHS))
    kernel_sizes = [(length, 1), (1, length), (3, 3)]
    return cv2.blur(image, kernel_sizes[rng.integers(len(kernel_sizes))])


def _add_noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    noise = np.frombuffer(rng.bytes(image.size), np.uint8).reshape(image.shape)
    strength = rng.uniform(*_NOISE_STRENGTH_RANGE)
    noise_mean = 255 / 2
    return cv2.addWeighted(image, 1, noise, strength, -noise_mean * strength)


def _add_speckle(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Multiply by fine-grained noise, which resembles the grit and specular highlights of wet coal."""
    height, width = image.shape[:2]
    noise = generate_noise(rng, (height, width), 0.5)
    zoom = rng.uniform(*_SPECKLE_ZOOM_RANGE)
    noise = cv2.resize(noise, None, fx=zoom, fy=zoom)[:height, :width]
    gain_map = cv2.convertScaleAbs(noise, alpha=_UNIT_GAIN * rng.uniform(*_SPECKLE_STRENGTH_RANGE), beta=_UNIT_GAIN)
    return cv2.multiply(image, cv2.merge([gain_map] * 3), scale=1 / _UNIT_GAIN)


def _simulate_camera(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Randomize color, sharpness and grain, on which a pretrained model must not depend."""
    height, width = image.shape[:2]
    if rng.random() < _GRAYSCALE_PROBABILITY:
        image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    if rng.random() < _SPECKLE_PROBABILITY:
        image = _add_speckle(rng, image)
    if rng.random() < _LOW_RESOLUTION_PROBABILITY:
        # A sensor with more pixels than the lens resolves.
        downsampled = resize_image(image, 1 / rng.uniform(*_DOWNSAMPLING_FACTOR_RANGE))
        image = cv2.resize(downsampled, (width, height), interpolation=cv2.INTER_CUBIC)
    if rng.random() < _CAMERA_PROCESSING_PROBABILITY:
        image = CameraProcessing.sample(rng)(image)
    return image
