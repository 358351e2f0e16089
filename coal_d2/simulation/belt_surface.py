"""The empty belt: rubber that is clean, worn, dusty or wet, and the conveyor structure beside it."""

from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.simulation.loads import Load
from coal_d2.simulation.noise import apply_soft_threshold, generate_noise, generate_patches, sample_log_uniform

_MIN_STRUCTURE_WIDTH = 8  # pixels
_GAP_DEPTH = 10  # pixels below the belt


class BeltSurface(NamedTuple):
    """The (H, W) gray levels and relief of a belt, and its (3,) BGR gains."""

    gray: np.ndarray
    relief: np.ndarray
    tint: np.ndarray


def generate_lane_mask(rng: np.random.Generator, shape: tuple[int, int], lane_width: float) -> np.ndarray:
    """Return the (H, W) mask of the band that holds the load. `lane_width` is a fraction of the frame's width."""
    if lane_width >= 1:
        return np.ones(shape, bool)
    center = np.float32(0.5 + rng.uniform(-0.5, 0.5) * (1 - lane_width))
    center_distance = np.abs(np.linspace(0, 1, shape[1], dtype=np.float32) - center)
    edge_noise = generate_noise(rng, shape, 1.5) * np.float32(rng.uniform(0.005, 0.04))
    return (center_distance + edge_noise < lane_width / 2) | (center_distance < lane_width / 4)


def render_belt(rng: np.random.Generator, shape: tuple[int, int], load: Load, lane_mask: np.ndarray) -> BeltSurface:
    """Render an empty belt that runs down the image.

    Args:
        rng: the random generator.
        shape: (height, width).
        load: selects the belt's form and condition.
        lane_mask: the result of `generate_lane_mask`.
    """
    if load.is_varied and rng.random() < 0.55:
        brightness = sample_log_uniform(rng, 0.07, 0.6)
    else:
        brightness = rng.uniform(0.1, 0.27)
    if load.matches_belt_color:
        brightness = max(brightness, rng.uniform(0.15, 0.4))
    gray = _generate_rubber_texture(rng, shape, load)
    relief = np.zeros(shape, np.float32)
    if load.is_troughed:
        gray *= _generate_trough_gain(rng, shape)
    gray *= np.float32(brightness)
    if load.is_varied and rng.random() < 0.25:
        _add_puddles(rng, gray)
    if load.is_wet:
        gray = _apply_water_film(rng, gray, lane_mask)
    if load.is_troughed and load.lane_width < 0.8:
        _add_conveyor_structure(rng, gray, relief, lane_mask)
    elif load.is_varied and rng.random() < 0.2:
        _add_vertical_stripes(rng, gray)
    has_strong_tint = load.is_varied and rng.random() < 0.2
    tint = np.exp(rng.normal(0, 0.25 if has_strong_tint else 0.03, 3))
    return BeltSurface(gray.astype(np.float32), relief, tint)


def _generate_rubber_texture(rng: np.random.Generator, shape: tuple[int, int], load: Load) -> np.ndarray:
    """Return (H, W) gains around 1, with wear streaks, stains and grit."""
    wear = rng.random() ** 2 if load.is_varied else rng.uniform(0.05, 0.3)
    row_shape = (1, shape[1])
    wide_stripes = generate_noise(rng, row_shape, 2) * 0.12
    narrow_stripes = generate_noise(rng, row_shape, 1) * (0.02 + 0.15 * wear)
    # Dust hides the streaks, which would otherwise distinguish every belt from every lump.
    is_dusty = load.matches_belt_color or (load.is_varied and rng.random() < 0.3)
    streak_visibility = rng.random() ** 2 if is_dusty else 1
    streaks = generate_noise(rng, shape, 1, stretch=12) * (0.015 + 0.12 * wear)
    gain = 1 + (wide_stripes + narrow_stripes + streaks) * streak_visibility
    gain += generate_noise(rng, shape, 0.5) * rng.uniform(0.01, 0.06)
    if rng.random() < 0.5:
        field = generate_noise(rng, shape, 1.5, stretch=int(rng.choice((1, 4))))
        stains = apply_soft_threshold(field, rng.uniform(0, 1.5), sample_log_uniform(rng, 0.3, 1.5))
        gain += stains * np.float32(rng.uniform(-0.3, 0.9) * (0.2 + wear))
    if rng.random() < 0.6:
        grit = generate_patches(rng, shape, slope=0.5, threshold_range=(2.2, 3.8), sharpness=2)
        gain += grit * np.float32(rng.uniform(-0.6, 2))
    if load.is_varied and rng.random() < 0.35:  # flattened specks and smears
        white_noise = generate_noise(rng, shape, 0)
        sigma = rng.uniform(0.7, 2)
        field = cv2.GaussianBlur(white_noise, (0, 0), sigma) * np.float32(3.5 * sigma)  # restores unit variance
        specks = apply_soft_threshold(field, rng.uniform(1.3, 2.5), sharpness=1)
        gain *= 1 - specks * np.float32(rng.uniform(0.1, 0.6))
        gain *= 1 + generate_noise(rng, shape, 2) * np.float32(rng.uniform(0, 0.15))
    return gain.astype(np.float32)


def _generate_trough_gain(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Return (H, W) gains for a troughed belt, with reflections of the lamp and scratches from lumps."""
    x = np.linspace(0, 1, shape[1], dtype=np.float32)
    y = np.linspace(0, 1, shape[0], dtype=np.float32)[:, None]
    gain = np.ones(shape, np.float32)
    for _ in range(rng.integers(1, 5)):
        profile_x = np.exp(-np.square((x - rng.random()) / sample_log_uniform(rng, 0.02, 0.25)))
        profile_y = np.exp(-np.square((y - rng.random()) / sample_log_uniform(rng, 0.2, 3)))
        gain *= 1 + profile_x * profile_y * np.float32(rng.uniform(-0.5, 1.1))
    scratches = np.zeros(shape, np.float32)
    for _ in range(int(sample_log_uniform(rng, 1, 80))):
        center = rng.random(2) * shape[::-1]
        direction_std = 0.03 if rng.random() < 0.9 else 1  # most scratches run along the belt
        offset = np.array([rng.normal(0, direction_std), 1]) * sample_log_uniform(rng, 20, 600)
        start = (center - offset).astype(int).tolist()
        end = (center + offset).astype(int).tolist()
        cv2.line(scratches, start, end, color=rng.normal(0, 0.2), thickness=int(rng.choice((1, 1, 2, 3))))
    streaks = generate_noise(rng, shape, 0.5, stretch=40) * np.float32(0.14 * rng.random() ** 2)
    return gain * (1 + cv2.GaussianBlur(scratches, (0, 0), 0.7) + streaks)


def _add_puddles(rng: np.random.Generator, gray: np.ndarray) -> None:
    field = generate_noise(rng, gray.shape, 2, stretch=int(rng.choice((1, 4))))
    field = field + 0.1 * generate_noise(rng, gray.shape, 1)
    puddles = apply_soft_threshold(field, rng.uniform(0.9, 1.8), sample_log_uniform(rng, 2, 20))
    reflection = gray.mean() * sample_log_uniform(rng, 0.4, 3) * (1 + 0.1 * generate_noise(rng, gray.shape, 2))
    gray += (reflection - gray) * puddles * np.float32(rng.uniform(0.4, 1))


def _apply_water_film(rng: np.random.Generator, gray: np.ndarray, lane_mask: np.ndarray) -> np.ndarray:
    """Return `gray` with a water film in the lane. The film reflects the lamp, and often saturates the camera."""
    shape = gray.shape
    film = rng.uniform(0.6, 1.5) + 0.1 * generate_noise(rng, shape, 2) + 0.1 * generate_noise(rng, (1, shape[1]), 2)
    spray = generate_patches(rng, shape, slope=0.5, threshold_range=(1, 2.5), sharpness=2)
    spray *= np.float32(rng.uniform(0, 0.8))
    dark_spots = generate_patches(rng, shape, slope=1, threshold_range=(1, 2.5), sharpness=2)
    return np.where(lane_mask, film - 0.5 * dark_spots, gray + spray)


def _add_vertical_stripes(rng: np.random.Generator, gray: np.ndarray) -> None:
    """Add skirt boards, and the seams between the cameras of a line-scan array."""
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(gray.shape[1])
        stripe_width = int(sample_log_uniform(rng, 4, 200))
        gray[:, start : start + stripe_width] *= sample_log_uniform(rng, 0.4, 2)


def _add_conveyor_structure(
    rng: np.random.Generator, gray: np.ndarray, relief: np.ndarray, lane_mask: np.ndarray
) -> None:
    """Add the conveyor's structure on both sides of the lane."""
    brightness = float(gray.mean())
    lane_columns = np.flatnonzero(lane_mask.any(0))
    left_margin = lane_columns[0]
    right_margin = gray.shape[1] - 1 - lane_columns[-1]
    _add_left_structure(rng, gray, relief, left_margin, brightness)
    _add_left_structure(rng, gray[:, ::-1], relief[:, ::-1], right_margin, brightness)


def _add_left_structure(
    rng: np.random.Generator, gray: np.ndarray, relief: np.ndarray, margin: int, brightness: float
) -> None:
    """Draw the frame, the gap, the idlers and the belt's edge within the first `margin` columns."""
    edge_column = int(margin * rng.uniform(-0.3, 0.85))
    if edge_column < _MIN_STRUCTURE_WIDTH:
        return
    height = len(gray)
    structure = gray[:, :edge_column]
    gap_brightness = brightness * sample_log_uniform(rng, 0.15, 1.3)
    structure[:] = gap_brightness * (1 + 0.2 * generate_noise(rng, structure.shape, 1.5))

    idler_radius = int(sample_log_uniform(rng, 8, 45))
    idler_spacing = int(rng.uniform(150, 500))
    for center_row in range(rng.integers(idler_spacing), height, idler_spacing):
        rows = np.arange(max(center_row - idler_radius, 0), min(center_row + idler_radius, height))
        normal_z = np.sqrt(1 - np.square((rows - center_row) / idler_radius))[:, None]
        shading = 0.3 + 0.7 * normal_z + 0.5 * normal_z**30  # ambient, diffuse and specular
        structure[rows] = brightness * sample_log_uniform(rng, 0.6, 2.5) * shading

    beam_width = int(edge_column * rng.uniform(0, 0.6))
    beam_brightness = brightness * sample_log_uniform(rng, 0.4, 2.5)
    structure[:, :beam_width] = beam_brightness * (1 + 0.08 * generate_noise(rng, (height, beam_width), 1, stretch=4))
    relief[:, beam_width:edge_column] = -_GAP_DEPTH
    edge_width = rng.integers(2, 7)
    gray[:, edge_column : edge_column + edge_width] *= sample_log_uniform(rng, 0.5, 2)
