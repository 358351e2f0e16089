"""The geometry and the surface texture of one lump."""

from dataclasses import dataclass

import cv2
import numpy as np

from coal_d2.simulation.materials import Material
from coal_d2.simulation.noise import (
    apply_soft_threshold,
    generate_bands,
    generate_noise,
    sample_log_uniform,
)

type Window = tuple[slice, slice]

_SUPERSAMPLING = 4
_MIN_PIXEL_COVERAGE = 150  # of 255
_SUBDIVISION_STEPS = 3


@dataclass
class Stone:
    """The shape of one lump, in pixels.

    Attributes:
        mask: (H, W) bool, the size of the lump's box.
        relief: (H, W) height above the lump's middle plane.
        size: the minimum Feret diameter, which is the sieve aperture that the lump passes.
        volume: in cubic pixels.
        real_texture: for a lump cropped from an image, its (H, W) gray levels with their shading, with a mean of 1.
        surface_texture: for a procedural lump, (H, W) gains from a real surface.
    """

    mask: np.ndarray
    relief: np.ndarray
    size: float
    volume: float
    real_texture: np.ndarray | None = None
    surface_texture: np.ndarray | float = 1.0


def generate_stone(
    rng: np.random.Generator, size: float, roundness: float, is_bar: bool = False, is_slab: bool = False
) -> Stone:
    """Generate a procedural lump.

    Args:
        rng: the random generator.
        size: the minimum Feret diameter, in pixels.
        roundness: from 0 for angular to 1 for rounded.
        is_bar: whether the lump is an elongated, flat rectangle.
        is_slab: whether the lump is flat.
    """
    polygon = _generate_polygon(rng, roundness, is_bar)
    polygon *= size / _measure_sieve_size(polygon)
    polygon += 1 + rng.random(2) - polygon.min(0)
    width, height = np.ceil(polygon.max(0)).astype(int) + 2
    # Without supersampling, fillPoly would dilate the polygon by half a pixel.
    supersampled = np.zeros((height * _SUPERSAMPLING, width * _SUPERSAMPLING), np.uint8)
    cv2.fillPoly(supersampled, [np.round(polygon * _SUPERSAMPLING - 0.5).astype(np.int32)], 255)
    mask = cv2.resize(supersampled, (width, height), interpolation=cv2.INTER_AREA) > _MIN_PIXEL_COVERAGE
    return build_stone_from_mask(rng, mask, size, roundness, is_flat=is_slab or is_bar)


def build_stone_from_mask(
    rng: np.random.Generator,
    mask: np.ndarray,
    size: float | None = None,
    roundness: float = 0.0,
    is_flat: bool = False,
    real_texture: np.ndarray | None = None,
) -> Stone:
    """Generate a relief for an (H, W) bool mask. If `size` is None, it is measured from the mask."""
    if size is None:
        pixel_centers = cv2.findNonZero(mask.view(np.uint8)).reshape(-1, 2)
        size = _measure_sieve_size(pixel_centers) + 1
    edge_distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    edge_distance = cv2.blur(edge_distance, (3, 3)) / np.float32(max(edge_distance.max(), 1))
    edge_steepness = rng.uniform(6, 16) if is_flat else rng.uniform(1, 5)
    edge_profile = np.minimum(edge_distance * np.float32(edge_steepness), 1)
    relief = np.sqrt(edge_profile * (2 - edge_profile) + 1e-6)  # a quarter circle
    facets = _generate_facets(rng, mask.shape[0], mask.shape[1], size)
    if is_flat or roundness > 0.6:
        relief = relief * (0.75 + 0.25 * facets)
    else:
        relief = np.minimum(relief, 0.6 + 0.4 * relief) * facets
    thickness_ratio = rng.uniform(0.15, 0.45) if is_flat else rng.uniform(0.55, 0.85)
    relief = relief * np.float32(size * thickness_ratio / 2 / max(relief.max(), 1e-3))
    volume = float(2 * relief[mask].sum())
    return Stone(mask, relief, size, volume, real_texture)


def _measure_sieve_size(points: np.ndarray) -> float:
    """Return the minimum Feret diameter of (K, 2) points.

    The edges are float32. `structures.feret.compute_min_feret` uses float64, and its result differs by about 1e-7,
    which is enough to move a rasterized vertex and so to change the images of a seed.
    """
    hull = cv2.convexHull(points.astype(np.float32))[:, 0]
    edges = np.roll(hull, 1, 0) - hull
    normals = edges[:, ::-1] * (1, -1) / np.maximum(np.hypot(*edges.T), 1e-9)[:, None]
    return float(np.ptp(hull @ normals.T, axis=0).min())


def _generate_polygon(rng: np.random.Generator, roundness: float, is_bar: bool) -> np.ndarray:
    """Return the (K, 2) vertices of a lump's contour, at an arbitrary scale."""
    if is_bar:
        square = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) + rng.normal(0, 0.1, (4, 2))
        points = square * (sample_log_uniform(rng, 1, 7.5), 1)
    else:
        corner_count = rng.integers(4, 10)
        angles = (np.arange(corner_count) + rng.uniform(-0.38, 0.38, corner_count)) * 2 * np.pi / corner_count
        radii = rng.uniform(0.72, 1.1, (corner_count, 1))
        elongation = 1 + 1.1 * rng.random() ** 2
        points = np.c_[np.cos(angles), np.sin(angles)] * radii * (elongation, 1)
    jaggedness = rng.uniform(0.02, 0.1) * (1 - roundness) * (0.25 if is_bar else 1)
    for step in range(_SUBDIVISION_STEPS):
        edges = np.concatenate([points[1:], points[:1]]) - points
        if step < _SUBDIVISION_STEPS * roundness - 0.5 and not is_bar:  # Chaikin corner cutting
            vertex_pairs = [points + edges / 4, points + 3 * edges / 4]
        else:  # midpoint displacement
            normals = edges[:, ::-1] * (1, -1)
            vertex_pairs = [points, points + edges / 2 + normals * rng.normal(0, jaggedness, (len(points), 1))]
        points = np.stack(vertex_pairs, 1).reshape(-1, 2)
    if is_bar and rng.random() < 0.35:  # curved, like a strip of rubber
        points[:, 1] += rng.uniform(0.1, 0.45) * points[:, 0] ** 2 / points[:, 0].max()
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return points @ rotation


def _generate_facets(rng: np.random.Generator, height: int, width: int, size: float) -> np.ndarray:
    """Return the (height, width) minimum of a few tilted planes, which forms flat faces that meet in ridges."""
    plane_count = rng.integers(2, 8)
    slopes_x, slopes_y = rng.normal(0, 0.9 / size, (2, plane_count, 1, 1)).astype(np.float32)
    x = np.arange(width, dtype=np.float32) - np.float32(width * rng.uniform(0.3, 0.7))
    y = np.arange(height, dtype=np.float32)[:, None] - np.float32(height * rng.uniform(0.3, 0.7))
    offsets = rng.uniform(0.9, 1.25, (plane_count, 1, 1)).astype(np.float32)
    planes = slopes_x * x + (slopes_y * y + offsets)
    return np.clip(planes.min(0), 0.25, 1.2)


def render_stone_surface(
    rng: np.random.Generator, material: Material, stone: Stone, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gray levels, and the relief that shades them, within `window` of the stone's maps."""
    relief = stone.relief[window]
    shape = relief.shape
    mottle_slope = rng.choice((0.5, 1, 1.5))
    gain = 1 + np.float32(material.mottle) * generate_noise(rng, shape, mottle_slope)
    bumps = generate_noise(rng, shape, 1.5) * np.float32(material.roughness * 1.2)
    if material.banding > 0.03:
        bands = generate_bands(rng, shape)
        gain += np.float32(material.banding * 0.6) * bands
        bumps += np.float32(material.banding * 2) * bands
    if material.blotches > 0.1 or rng.random() < 0.25:
        strength = max(material.blotches, 0.25) * rng.uniform(-0.5, 1)
        field = generate_noise(rng, shape, 1.5)
        gain += np.float32(strength) * apply_soft_threshold(field, rng.uniform(0, 1.2), sample_log_uniform(rng, 1, 6))
    if material.gloss > 0.15:
        glitter = generate_noise(rng, shape, 0.5) + 0.5 * generate_noise(rng, shape, 2)
        gain += np.float32(material.gloss * 0.6) * apply_soft_threshold(glitter, threshold=1.4, sharpness=1)
    if material.is_wet:
        _add_water_film(rng, gain, relief, material.brightness)
    gray = gain * np.float32(material.brightness)
    if stone.real_texture is None:
        surface_texture = np.broadcast_to(np.float32(stone.surface_texture), stone.mask.shape)
        return gray * surface_texture[window], relief + bumps
    # A real texture has its own detail and shading, so the procedural ones are attenuated.
    procedural_weight = np.float32(1 if material.is_wet else rng.random())
    gray = procedural_weight * gray + (1 - procedural_weight) * material.brightness
    gray = gray * stone.real_texture[window] ** np.float32(rng.uniform(0.3, 1.2))
    return gray, 0.4 * relief + procedural_weight * bumps


def _add_water_film(rng: np.random.Generator, gain: np.ndarray, relief: np.ndarray, brightness: float) -> None:
    """Modify `gain` in place, so that level faces reflect the lamp and steep faces are dark."""
    slope_x = cv2.Sobel(relief, -1, 1, 0, scale=1 / 8)
    slope_y = cv2.Sobel(relief, -1, 0, 1, scale=1 / 8)
    steepness = cv2.magnitude(slope_x, slope_y)
    level_gain = np.float32(rng.uniform(0.7, 1.5))
    gain *= level_gain / (1 + np.minimum(steepness, 2) * np.float32(rng.uniform(0.2, 1)))
    sheen = generate_noise(rng, relief.shape, 1) + generate_noise(rng, relief.shape, 2) - steepness
    gain += apply_soft_threshold(sheen, rng.uniform(-0.8, 2), sharpness=1) * np.float32(0.5 / brightness)
