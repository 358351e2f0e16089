"""Lighting and camera models, which convert relief and color to a frame."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from coal_d2.simulation.noise import apply_soft_threshold, generate_noise, sample_log_uniform


@dataclass(frozen=True)
class Lamp:
    """A directional light with an ambient component.

    Attributes:
        direction: (2,) x and y of the direction to the lamp, for a z of 1.
        contrast: the fraction of the light that is direct.
        occlusion_strength: the darkness of the crevices between lumps.
        shadow_strength: the darkness of cast shadows.
        contact_shadow_strength: the darkness of the narrow gap between a lump and its support.
    """

    direction: np.ndarray
    contrast: float
    occlusion_strength: float
    shadow_strength: float
    contact_shadow_strength: float

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Return a random lamp."""
        angle = rng.uniform(0, 2 * np.pi)
        direction = np.array([np.cos(angle), np.sin(angle)]) * rng.uniform(0.05, 0.9)
        contrast = rng.uniform(0.2, 0.85)
        occlusion, shadow, contact_shadow = (rng.random(3) ** 1.3 * (0.7, 0.75, 0.7)).tolist()
        return cls(direction, contrast, occlusion, shadow, contact_shadow)

    def compute_shading(
        self, rng: np.random.Generator, relief: np.ndarray, elevation: np.ndarray, gloss: np.ndarray, lump_size: float
    ) -> np.ndarray:
        """Return the (H, W) gain of each pixel.

        Args:
            rng: the random generator.
            relief: (H, W) height of each surface within its own object, in pixels.
            elevation: (H, W) height above the belt, which includes the objects underneath.
            gloss: (H, W) specular strength.
            lump_size: the typical lump size in pixels, which scales the shadows.
        """
        x, y = self.direction.tolist()
        slope_x = np.clip(cv2.Sobel(relief, -1, 1, 0, ksize=1, scale=0.5), -2, 2)
        slope_y = np.clip(cv2.Sobel(relief, -1, 0, 1, ksize=1, scale=0.5), -2, 2)
        diffuse = np.maximum(1 - slope_x * x - slope_y * y, 0) / np.sqrt(1 + slope_x**2 + slope_y**2)
        specular = np.maximum(1 - 12 * ((slope_x + x / 2) ** 2 + (slope_y + y / 2) ** 2), 0)
        gain = 1 + self.contrast * (diffuse - 0.85) + 0.5 * gloss * specular

        kernel_side = max(3, int(lump_size / 7) | 1)
        kernel_size = (kernel_side, kernel_side)
        crevice_depth = cv2.blur(cv2.blur(elevation, kernel_size), kernel_size) - elevation
        gain *= 1 - self.occlusion_strength * np.clip(crevice_depth * (9 / lump_size), 0, 1)

        gap_weight = apply_soft_threshold(generate_noise(rng, elevation.shape, 2), threshold=-0.7, sharpness=1)
        contact_shadow = np.clip((cv2.blur(elevation, (5, 5)) - elevation) / 1.5, 0, 1)
        gain *= 1 - self.contact_shadow_strength * gap_weight * contact_shadow
        return gain * (1 - self.shadow_strength * self._compute_cast_shadows(elevation, lump_size))

    def _compute_cast_shadows(self, elevation: np.ndarray, lump_size: float) -> np.ndarray:
        """Return an (H, W) map in [0, 1], from the elevation at three distances towards the lamp."""
        x, y = self.direction.tolist()
        shadows = np.zeros_like(elevation)
        for distance in (2, lump_size * 0.08, lump_size * 0.2):
            translation = np.array([[1, 0, -x * distance], [0, 1, -y * distance]])
            occluder_elevation = cv2.warpAffine(elevation, translation, elevation.shape[::-1])
            shadow = np.clip((occluder_elevation - elevation) * (1.5 / distance) - 1, 0, 1)
            kernel_side = int(distance / 2) | 1
            shadows = np.maximum(shadows, cv2.blur(shadow, (kernel_side, kernel_side)))
        return shadows


def apply_camera_tilt(radiance: np.ndarray, ids: np.ndarray, tilt: float) -> tuple[np.ndarray, np.ndarray]:
    """Warp (H, W, 3) `radiance` and (H, W) `ids` to the perspective of a camera that is tilted along the belt.

    Both results still fill the frame. `tilt` is described in `Load`.
    """
    height, width = ids.shape
    frame_corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * (width - 1, height - 1)
    visible_corners = frame_corners + np.array([[0, 0], [0, 0], [-1, 0], [1, 0]]) * tilt * width / 2
    homography = cv2.getPerspectiveTransform(visible_corners.astype(np.float32), frame_corners.astype(np.float32))

    def warp_map(values: np.ndarray, flags: int) -> np.ndarray:
        return cv2.warpPerspective(values, homography, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    warped_ids = warp_map(ids.astype(np.float32), cv2.INTER_NEAREST).astype(ids.dtype)
    return warp_map(radiance, cv2.INTER_LINEAR), warped_ids


@dataclass(frozen=True)
class CameraProcessing:
    """The image signal processing of a surveillance camera.

    Attributes:
        tone_curve: a (256, 3) lookup table that combines gamma, gain, black level and color cast.
        sharpening_amount, sharpening_sigma: the parameters of the unsharp mask.
        jpeg_quality: from 0 to 100.
    """

    tone_curve: np.ndarray
    sharpening_amount: float
    sharpening_sigma: float
    jpeg_quality: int

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        """Return random processing parameters."""
        gamma = sample_log_uniform(rng, 0.65, 1.3)
        levels = np.linspace(0, 1, 256)[:, None] ** gamma
        log_color_cast = rng.normal(0, 0.17, 3)
        color_cast = np.exp(log_color_cast) if rng.random() < 0.4 else np.ones(3)
        black_level = 0.2 * rng.random() ** 3
        gain = sample_log_uniform(rng, 0.65, 1.4)
        curve = black_level + levels * color_cast * gain * (1 - black_level)
        sharpening_amount = sample_log_uniform(rng, 0.4, 3.5)
        is_sharpened = rng.random() < 0.6
        return cls(
            tone_curve=np.clip(curve * 255, 0, 255).astype(np.uint8),
            sharpening_amount=sharpening_amount if is_sharpened else 0.0,
            sharpening_sigma=sample_log_uniform(rng, 0.8, 3),
            jpeg_quality=int(rng.uniform(30, 95)),
        )

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Process an (H, W, 3) uint8 BGR frame."""
        frame = cv2.LUT(frame, self.tone_curve[None])
        if self.sharpening_amount:
            blurred = cv2.GaussianBlur(frame, (0, 0), self.sharpening_sigma)
            frame = cv2.addWeighted(frame, 1 + self.sharpening_amount, blurred, -self.sharpening_amount, 0)
        _, encoded = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality))
        return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


@dataclass(frozen=True)
class Camera:
    """A lens and a sensor.

    Attributes:
        exposure: a (3, 3) map of gains, which models uneven lighting.
        defocus_sigma: in pixels.
        motion_blur_length: the belt's displacement during the exposure, in pixels.
        noise_std: in gray levels, of 255.
        is_monochrome: whether the three channels of a frame are equal.
        processing: applied to each frame, if it is set.
    """

    exposure: np.ndarray
    defocus_sigma: float
    motion_blur_length: int
    noise_std: float
    is_monochrome: bool
    processing: CameraProcessing | None = None

    @classmethod
    def sample(cls, rng: np.random.Generator, is_varied: bool, has_processing: bool = False) -> Self:
        """Return a random camera. `is_varied` widens the ranges of exposure, defocus and noise."""
        spread = 0.3 if is_varied else 0.1
        log_unevenness = rng.normal(0, spread * rng.random() ** 2, (3, 3))
        exposure = np.exp(log_unevenness + rng.uniform(-spread, spread))
        if is_varied and rng.random() < 0.35:
            defocus_sigma = sample_log_uniform(rng, 0.4, 1.4)
        else:
            defocus_sigma = rng.uniform(0.35, 0.6)
        return cls(
            exposure=exposure.astype(np.float32),
            defocus_sigma=defocus_sigma,
            motion_blur_length=int(rng.choice((1, 3, 5), p=(0.85, 0.11, 0.04))),
            noise_std=sample_log_uniform(rng, 0.5, 6 if is_varied else 3),
            is_monochrome=rng.random() < 0.25,
            processing=CameraProcessing.sample(rng) if has_processing else None,
        )

    def capture(self, rng: np.random.Generator, radiance: np.ndarray) -> np.ndarray:
        """Convert (H, W, 3) float32 radiance, in which 1 is white, to a uint8 BGR frame."""
        shape = radiance.shape[:2]
        image = cv2.GaussianBlur(radiance, (0, 0), self.defocus_sigma)
        if self.motion_blur_length > 1:
            image = cv2.blur(image, (1, self.motion_blur_length))
        gain = cv2.resize(self.exposure * 255, shape[::-1])
        noise = generate_noise(rng, shape, 0) * np.float32(self.noise_std)
        frame = cv2.add(cv2.multiply(image, cv2.merge([gain] * 3)), cv2.merge([noise] * 3), dtype=cv2.CV_8U)
        if self.processing is not None:
            frame = self.processing(frame)
        if self.is_monochrome:
            frame = cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
        return frame
