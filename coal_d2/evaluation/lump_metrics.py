"""Instance metrics at one score threshold: precision, recall, the confusion matrix, merges and splits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coal_d2.evaluation.matching import UNMATCHED, ImageMatches
from coal_d2.structures.classes import get_material

_DEFAULT_THRESHOLD = 0.5
_CANDIDATE_THRESHOLDS = np.arange(5, 96) / 100
_F1_PLATEAU_RATIO = 0.998


def to_percentage(numerator: Any, denominator: Any) -> float | None:
    """Return the ratio in percent, or None if `denominator` is 0."""
    return float(100 * numerator / denominator) if denominator else None


def select_threshold(matches: Sequence[ImageMatches]) -> float:
    """Return the score threshold with the best class-agnostic F1, from the middle of its plateau."""
    scores = np.concatenate([image.scores for image in matches])
    is_true_positive = np.concatenate([image.matched_indices != UNMATCHED for image in matches])
    if not is_true_positive.any():
        return _DEFAULT_THRESHOLD
    gt_count = sum(len(image.gt_classes) for image in matches)
    f1_scores = np.zeros(len(_CANDIDATE_THRESHOLDS))
    for index, threshold in enumerate(_CANDIDATE_THRESHOLDS):
        keep = scores >= threshold
        f1_scores[index] = 2 * is_true_positive[keep].sum() / (keep.sum() + gt_count)
    plateau = _CANDIDATE_THRESHOLDS[f1_scores >= _F1_PLATEAU_RATIO * f1_scores.max()]
    return float(plateau[len(plateau) // 2])


def compute_lump_metrics(
    matches: Sequence[ImageMatches], classes: Sequence[str], threshold: float | None
) -> dict[str, Any]:
    """Return the `lumps` section of a report.

    Args:
        matches: the matches of each image.
        classes: the class names.
        threshold: the minimum score of a prediction. None selects the one with the best F1.

    Returns:
        Rates in percent, the counts `merged` and `split`, and the confusion matrix. Its rows are ground-truth classes
        and its columns are predicted classes. The last row counts false positives and the last column false negatives.
    """
    if threshold is None:
        threshold = select_threshold(matches)
    confusion = np.zeros((len(classes) + 1, len(classes) + 1), int)
    merged_count = 0
    split_count = 0
    for image in matches:
        keep = image.scores >= threshold
        # UNMATCHED is -1, which indexes the last row.
        np.add.at(confusion, (image.matched_classes[keep], image.pred_classes[keep]), 1)
        detected_indices = image.matched_indices[keep & (image.matched_indices != UNMATCHED)]
        np.add.at(confusion[:, -1], np.delete(image.gt_classes, detected_indices), 1)

        pred_indices = image.covering_pairs[:, 0]
        merged_count += _count_repeated_indices(pred_indices[keep[pred_indices]])
        pred_indices, gt_indices = image.contained_pairs.T
        split_count += _count_repeated_indices(gt_indices[keep[pred_indices]])

    correct_count = np.trace(confusion)
    pred_count = confusion[:, :-1].sum()
    gt_count = confusion[:-1].sum()
    metrics = {
        "threshold": threshold,
        "precision": to_percentage(correct_count, pred_count),
        "recall": to_percentage(correct_count, gt_count),
        "F1": to_percentage(2 * correct_count, pred_count + gt_count),
        "merged": merged_count,
        "split": split_count,
        "confusion": {"classes": [*classes, "none"], "matrix": confusion.tolist()},
    }
    return metrics | _compute_sorting_error_rates(confusion, classes)


def _count_repeated_indices(indices: np.ndarray) -> int:
    return int((np.bincount(indices) > 1).sum())


def _compute_sorting_error_rates(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, float | None]:
    """Return the two error rates of a gangue sorter, or nothing unless coal and gangue are both classes."""
    names = [get_material(name) for name in classes]
    if "coal" not in names or "gangue" not in names:
        return {}
    coal_index = names.index("coal")
    gangue_index = names.index("gangue")
    gangue_count = confusion[gangue_index].sum()
    return {
        "gangue_missed": to_percentage(gangue_count - confusion[gangue_index, gangue_index], gangue_count),
        "coal_rejected": to_percentage(confusion[coal_index, gangue_index], confusion[coal_index].sum()),
    }
