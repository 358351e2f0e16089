"""A bed of fines under the lumps."""

from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.simulation.materials import Material
from coal_d2.simulation.noise import apply_soft_threshold, generate_noise, generate_patches
from coal_d2.simulation.textures import TextureLibrary

_MAX_PROCEDURAL_GRAIN_SIZE = 8  # pixels; procedural grains have no ids, so they must be too small to label
_MUD_GRAIN_SIZE = 4  # pixels; a finer bed is mud


class FinesBed(NamedTuple):
    """The (H, W) gray levels and relief of a bed, and the ids of its lumps if it comes from a real image."""

    gray: np.ndarray
    relief: np.ndarray
    ids: np.ndarray | None = None


def generate_grains(
    rng: np.random.Generator, shape: tuple[int, ...], grain_size: float, coverage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Generate grains as the cells of a random Voronoi diagram.

    Args:
        rng: the random generator.
        shape: (height, width).
        grain_size: the approximate width of a grain, in pixels.
        coverage: the fraction of the cells that hold a grain.

    Returns:
        The (H, W) gray levels, which are 0 between grains, and the (H, W) relief.
    """
    is_not_seed = (rng.random(shape, np.float32) > 1 / grain_size**2).view(np.uint8)
    is_not_seed[0, 0] = 0  # at least one seed is required
    _, cell_ids = cv2.distanceTransformWithLabels(is_not_seed, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    is_interior = np.ones(shape, np.uint8)
    is_interior[1:] &= cell_ids[1:] == cell_ids[:-1]
    is_interior[:, 1:] &= cell_ids[:, 1:] == cell_ids[:, :-1]
    cell_count = int(cell_ids.max()) + 1
    has_grain = rng.random(cell_count) < coverage
    gray_levels = rng.lognormal(0, 0.16, cell_count).astype(np.float32) * has_grain
    heights = rng.lognormal(0, 0.4, cell_count).astype(np.float32) * has_grain
    domes = np.sqrt(cv2.distanceTransform(is_interior, cv2.DIST_L2, 3) * np.float32(0.4 * grain_size))
    relief = cv2.GaussianBlur(domes * heights[cell_ids], (3, 3), 0.6)
    return gray_levels[cell_ids] * is_interior, relief


def render_fines_bed(
    rng: np.random.Generator,
    shape: tuple[int, int],
    material: Material,
    grain_size: float,
    textures: TextureLibrary | None,
) -> FinesBed:
    """Render dust and grains of `material`, up to `grain_size` pixels, over the entire (height, width) `shape`."""
    brightness = np.float32(material.brightness * rng.uniform(0.7, 1.1))
    undulation = generate_noise(rng, shape, 2) * np.float32(rng.uniform(0.5, 2.5))
    if textures is not None and textures.heaps and grain_size > _MUD_GRAIN_SIZE and rng.random() < 0.75:
        gray, ids = textures.sample_bed(rng, shape, grain_size)
        contrast = np.float32(rng.uniform(0.5, 1.3))
        return FinesBed(brightness * gray**contrast, undulation + 2 * (gray - 1), ids)

    gray = 1 + generate_noise(rng, shape, 0.5) * np.float32(rng.uniform(0.03, 0.15))
    gray += generate_noise(rng, shape, 1.5) * np.float32(0.06)
    relief = generate_noise(rng, shape, 1) * np.float32(rng.uniform(0.1, 0.6))
    max_size = min(grain_size, _MAX_PROCEDURAL_GRAIN_SIZE)
    grain_layers = [(max_size / 2, rng.uniform(0.4, 1)), (max_size, rng.uniform(0.1, 0.8))]
    for size, coverage in grain_layers:
        if size >= 2:
            grain_gray, grain_relief = generate_grains(rng, shape, size, coverage)
            gray = np.where(grain_gray > 0, grain_gray, gray)
            relief = np.maximum(relief, grain_relief)
    if material.is_wet:
        highlights = generate_patches(rng, shape, slope=1, threshold_range=(1.5, 3), sharpness=2)
        gray = gray + highlights * np.float32(0.4 / brightness)
    if grain_size < _MUD_GRAIN_SIZE:
        cracks = apply_soft_threshold(-np.abs(generate_noise(rng, shape, 2)), threshold=-0.04, sharpness=30)
        cracks *= generate_patches(rng, shape, slope=2, threshold_range=(0.3, 2), sharpness=3)
        gray = gray * (1 - cracks * np.float32(rng.uniform(0.2, 0.7)))
        if textures is not None and rng.random() < 0.7:  # mud is as mottled as the lumps in it
            gray = gray * textures.sample_surface(rng, shape) ** np.float32(rng.uniform(0.3, 1.1))
    return FinesBed(gray * brightness, relief + undulation)


def generate_bed_mask(
    rng: np.random.Generator, lane_mask: np.ndarray, bed_fraction: float, grain_size: float
) -> np.ndarray:
    """Return the (H, W) mask of the fines: patches on `bed_fraction` of the lane, with scattered grains around them."""
    shape = lane_mask.shape
    field = generate_noise(rng, shape, 2, stretch=4) + 0.5 * generate_noise(rng, shape, 1)
    patch_mask = lane_mask
    if bed_fraction < 1:
        patch_mask = lane_mask & (field > np.quantile(field[::4, ::4], 1 - bed_fraction))
    local_coverage = cv2.blur(patch_mask.astype(np.float32), (31, 31))
    scattered_size = float(np.clip(grain_size, 3, _MAX_PROCEDURAL_GRAIN_SIZE))
    # A grain's random gray level decides whether it is retained, which is more likely near a patch.
    grain_gray, _ = generate_grains(rng, shape, scattered_size, coverage=1)
    return patch_mask | ((grain_gray > 0) & (grain_gray < 0.66 + 0.7 * local_coverage))
