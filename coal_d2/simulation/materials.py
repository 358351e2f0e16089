"""The optical properties of coal, gangue and other rock."""

from dataclasses import dataclass

import numpy as np

CLASS_NAMES = ("coal", "gangue")  # every rock that is not coal is gangue
COAL = 0
GANGUE = 1
RED_BROWN_LOG_TINT = np.array([-1.3, 0, 0.7])  # BGR


@dataclass(frozen=True)
class Material:
    """The appearance of a surface.

    Attributes:
        class_id: an index into `CLASS_NAMES`.
        brightness: the mean gray level, in [0, 1].
        tint: (3,) BGR gains.
        mottle, banding, gloss, roughness, blotches: the strength of each texture component.
        is_wet: whether a water film makes level faces specular.
    """

    class_id: int
    brightness: float
    tint: np.ndarray
    mottle: float
    banding: float
    gloss: float
    roughness: float
    blotches: float = 0.0
    is_wet: bool = False


def sample_coal(rng: np.random.Generator) -> Material:
    """Return a dark, banded and glossy material."""
    tint = np.exp(rng.normal(0, 0.015, 3))
    brightness = rng.uniform(0.13, 0.33)
    mottle, banding, gloss, roughness = rng.uniform(low=(0.05, 0.04, 0.25, 0.5), high=(0.16, 0.2, 1.0, 1.3))
    return Material(COAL, brightness, tint, mottle, banding, gloss, roughness)


def sample_gangue(rng: np.random.Generator) -> Material:
    """Return matte gray shale. Its brightness range overlaps that of coal."""
    tint = np.exp(rng.normal(0, 0.015, 3) + rng.uniform(0, 0.05) * np.array([-1, 0, 1]))
    brightness = rng.uniform(0.2, 0.55)
    mottle, banding, gloss, roughness = rng.uniform(low=(0.02, 0, 0, 0.1), high=(0.1, 0.05, 0.1, 0.5))
    return Material(GANGUE, brightness, tint, mottle, banding, gloss, roughness)


def sample_other_rock(rng: np.random.Generator) -> Material:
    """Return a material such as ore, brick or limestone, so that a model does not overfit to one rock type."""
    tint = np.exp(rng.normal(0, 0.05, 3) + rng.uniform(-0.15, 0.6) * rng.random() * RED_BROWN_LOG_TINT)
    skew_exponents = (1.5, 4, 3, 1.3, 3)
    max_strengths = (0.25, 0.25, 0.7, 1.3, 0.9)
    mottle, banding, gloss, roughness, blotches = rng.random(5) ** skew_exponents * max_strengths
    return Material(GANGUE, rng.uniform(0.25, 0.8), tint, mottle + 0.02, banding, gloss, roughness + 0.1, blotches)
