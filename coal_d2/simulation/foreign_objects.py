"""Foreign objects on a belt: rods, bent wire and planks."""

from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.simulation.materials import GANGUE, RED_BROWN_LOG_TINT, Material
from coal_d2.simulation.noise import sample_log_uniform
from coal_d2.simulation.stone import Stone

_SEGMENT_COUNT = 60
_FRACTIONAL_BITS = 4  # of the coordinates that are passed to cv2.polylines


class ForeignObject(NamedTuple):
    """A foreign object, which is rendered like a lump."""

    shape: Stone
    material: Material
    is_plank: bool


def generate_foreign_object(rng: np.random.Generator) -> ForeignObject:
    """Generate a rod, a wire or a plank."""
    kind = str(rng.choice(("rod", "wire", "plank"), p=(0.15, 0.7, 0.15)))
    is_plank = kind == "plank"
    if is_plank:
        width = sample_log_uniform(rng, 14, 36)
        length = width * rng.uniform(7, 14)
    else:
        width = sample_log_uniform(rng, 1.5, 12)
        length = sample_log_uniform(rng, 120, 700)
    headings = _generate_headings(rng, is_wire=kind == "wire")
    mask = _rasterize_path(headings, length, width, is_plank)

    edge_width = 2 if is_plank else width / 2
    edge_profile = np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, 3) / np.float32(edge_width), 1)
    relief = cv2.blur(np.sqrt(edge_profile * (2 - edge_profile)), (3, 3)) * np.float32(min(width / 2, 6))

    tint = np.exp(rng.uniform(0, 0.3) * rng.random() * RED_BROWN_LOG_TINT)
    banding = 0.2 if is_plank else 0.0
    gloss = 0.0 if is_plank else rng.random()
    brightness = sample_log_uniform(rng, 0.05, 0.7)
    material = Material(GANGUE, brightness, tint, mottle=0.05, banding=banding, gloss=gloss, roughness=0.2)
    return ForeignObject(Stone(mask.view(bool), relief, size=width, volume=0.0), material, is_plank)


def _generate_headings(rng: np.random.Generator, is_wire: bool) -> np.ndarray:
    """Return the direction of each segment of the center line, in radians."""
    curvature = np.full(_SEGMENT_COUNT, rng.normal(0, 0.003))
    if is_wire:  # an arc, often closed into a loop, with a few kinks
        kinks = rng.normal(0, 1, _SEGMENT_COUNT) * (rng.random(_SEGMENT_COUNT) < 0.03)
        arc_angle = rng.choice((-1, 1)) * rng.uniform(1, 7)
        perturbation = np.convolve(kinks + rng.normal(0, 0.05, _SEGMENT_COUNT), np.ones(4) / 4, "same")
        curvature = arc_angle / _SEGMENT_COUNT + perturbation
    return rng.uniform(0, 2 * np.pi) + curvature.cumsum()


def _rasterize_path(headings: np.ndarray, length: float, width: float, is_plank: bool) -> np.ndarray:
    """Return a uint8 mask of the object, with a margin around it."""
    path = np.c_[np.cos(headings), np.sin(headings)].cumsum(0) * length / _SEGMENT_COUNT
    path += width + 1 - path.min(0)
    mask = np.zeros(np.ceil(path.max(0) + width + 1).astype(int)[::-1], np.uint8)
    if is_plank:
        offset = np.array([-np.sin(headings[0]), np.cos(headings[0])]) * width / 2
        corners = np.array([path[0] - offset, path[0] + offset, path[-1] + offset, path[-1] - offset], int)
        cv2.fillPoly(mask, [corners], 1)
    else:
        fixed_point_path = (path * 2**_FRACTIONAL_BITS).astype(np.int32)
        cv2.polylines(mask, [fixed_point_path], False, 1, round(width), shift=_FRACTIONAL_BITS)
    return mask
