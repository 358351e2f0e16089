"""The factors of an instance's score, in the order in which they are applied.

The torch and NumPy backends both call these functions. docs/postprocessing.md has the measured gain of each.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import compute_expected_iou, suppress_overlapping_masks
from coal_d2.structures.surface import SurfaceMap

MIN_SURFACE_FACTOR = 0.5  # a very smooth lump resembles empty belt, so the surface head cannot reject it outright


def fuse_objectness(class_probabilities: Any, objectness: Any) -> Any:
    """Return the geometric mean of (N,) class probabilities and RPN objectness, as arrays or tensors.

    CoalRPN's objectness estimates a box's IoU, so NMS on this score prefers well-localized boxes.
    """
    return (class_probabilities * objectness) ** 0.5


def apply_mask_quality(scores: np.ndarray, mask_probabilities: np.ndarray) -> np.ndarray:
    """Multiply (N,) scores by the IoU that each of the (N, M, M) masks is expected to reach."""
    return scores * compute_expected_iou(mask_probabilities).astype(np.float32)


def compute_marker_confidence(marker_probabilities: np.ndarray) -> float:
    """Return the self-weighted mean of a semantic model's marker probabilities over one instance's pixels.

    It is near 1 where they are bimodal, and lower for merged instances and false positives.
    """
    return float(np.square(marker_probabilities).sum() / marker_probabilities.sum())


def apply_size_penalty(scores: np.ndarray, sizes: np.ndarray, size_penalty: float) -> np.ndarray:
    """Multiply (N,) scores by `sizes / (sizes + size_penalty)`.

    The same boundary error costs a small mask more IoU than a large one. `sizes` are square roots of areas.
    """
    return (scores / (1 + size_penalty / sizes)).astype(np.float32)


def apply_surface_penalty(
    lumps: Lumps, surface_map: SurfaceMap, indices: np.ndarray, min_coarse_fraction: float
) -> Lumps:
    """Reduce the scores of instances that the surface head classifies as empty belt or fines.

    Args:
        lumps: the instances.
        surface_map: the surface head's output for the same frame.
        indices: the instances to check.
        min_coarse_fraction: below this fraction of coarse material, a score is multiplied by
            `(fraction / min_coarse_fraction) ** 2`, but by no less than `MIN_SURFACE_FACTOR`.
    """
    if not len(indices):
        return lumps
    fractions = [surface_map.compute_coarse_fraction(crop, lumps.image_size) for crop in lumps[indices].crops]
    scores = lumps.scores.copy()
    scores[indices] *= np.clip(np.divide(fractions, min_coarse_fraction) ** 2, MIN_SURFACE_FACTOR, 1)
    return replace(lumps, scores=scores)


def decay_duplicate_scores(lumps: Lumps, *, max_overlap_ratio: float, score_decay: float) -> Lumps:
    """Apply mask-level soft NMS, which catches the nested detections that box NMS keeps.

    Args:
        lumps: the instances.
        max_overlap_ratio: a mask is a duplicate if higher-scoring masks cover more than this fraction of it.
        score_decay: the factor applied to a duplicate's score.
    """
    if len(lumps) < 2:
        return lumps
    order = np.argsort(-lumps.scores, kind="stable").tolist()
    retained = suppress_overlapping_masks(lumps.crops, order, lumps.image_size, max_overlap_ratio=max_overlap_ratio)
    is_duplicate = np.ones(len(lumps), bool)
    is_duplicate[list(retained)] = False
    scores = lumps.scores.copy()
    scores[is_duplicate] *= score_decay
    return replace(lumps, scores=scores)


def add_class_vote(logits: np.ndarray, box_head_classes: np.ndarray, class_vote: float) -> np.ndarray:
    """Return the classifier's (N, K) logits with `class_vote` added at the box head's (N,) classes."""
    logits = logits.copy()
    logits[np.arange(len(logits)), box_head_classes] += class_vote
    return logits


def apply_class_confidence(scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Multiply (N,) scores by the square root of the highest softmax probability of the classifier's (N, K) logits."""
    confidences = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    return scores * np.sqrt(confidences, dtype=np.float32)
