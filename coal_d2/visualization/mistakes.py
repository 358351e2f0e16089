"""An image grid of a model's worst errors."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.data.dataset import Sample
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.matching import UNMATCHED, match_results
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures import rle
from coal_d2.structures.masks import find_contours
from coal_d2.visualization.image_grids import make_image_grid

_MAX_MISTAKES = 24
_MAX_COLUMNS = 4
_THUMBNAIL_SIZE = 296  # pixels
_MIN_MARGIN = 20  # pixels of context around a mask
_CONTOUR_COLOR = (0, 200, 255)  # BGR


class _Mistake(NamedTuple):
    severity: float  # comparable only among mistakes of one type
    sample: Sample
    mask: rle.Rle
    caption: str


def draw_mistakes(
    samples: Sequence[Sample], classes: Sequence[str], results: Results, threshold: float
) -> np.ndarray | None:
    """Draw the most confident misclassifications and false positives and the largest false negatives, interleaved.

    Args:
        samples: the ground truth. Samples whose image file is missing are skipped.
        classes: the class names that `category_id` indexes.
        results: the predictions.
        threshold: the minimum score of a prediction.

    Returns:
        An (H, W, 3) BGR image, or None if there is nothing to draw.
    """
    confident_results = [result for result in results if result["score"] >= threshold]
    rankings = _rank_mistakes(samples, classes, confident_results)
    cells = []
    for mistake in chain.from_iterable(zip_longest(*rankings)):
        if mistake is not None and _has_image(mistake.sample):
            cells.append((_draw_thumbnail(mistake), f"{mistake.sample.path.name}: {mistake.caption}"))
        if len(cells) == _MAX_MISTAKES:
            break
    return make_image_grid(cells, min(_MAX_COLUMNS, len(cells))) if cells else None


def _rank_mistakes(samples: Sequence[Sample], classes: Sequence[str], results: Results) -> list[list[_Mistake]]:
    """Return the misclassifications, the false positives and the false negatives, each by descending severity."""
    misclassifications = []
    false_positives = []
    false_negatives = []
    for sample, matches in zip(samples, match_results(samples, results)):
        for result, gt_class in zip(matches.results, matches.matched_classes.tolist()):
            pred_class = result["category_id"] - 1
            score = result["score"]
            prediction = f"called {classes[pred_class]} {score:.2f}"
            if gt_class == UNMATCHED:
                false_positives.append(_Mistake(score, sample, result["segmentation"], f"no lump, {prediction}"))
            elif gt_class != pred_class:
                caption = f"{classes[gt_class]}, {prediction}"
                misclassifications.append(_Mistake(score, sample, result["segmentation"], caption))
        for gt_index, instance in enumerate(sample.instances):
            if gt_index not in matches.matched_indices:
                caption = f"{classes[instance.class_id]}, missed"
                false_negatives.append(_Mistake(instance.area, sample, instance.rle, caption))
    return [
        sorted(mistakes, key=lambda mistake: -mistake.severity)
        for mistakes in (misclassifications, false_positives, false_negatives)
    ]


def _has_image(sample: Sample) -> bool:
    return bool(sample.content) or sample.path.exists()


def _draw_thumbnail(mistake: _Mistake) -> np.ndarray:
    crop = rle.decode(mistake.mask)
    margin = max(max(crop.mask.shape) // 2, _MIN_MARGIN)
    x0, y0, x1, y1 = np.maximum(np.add(crop.box, (-margin, -margin, margin, margin)), 0)
    scale = _THUMBNAIL_SIZE / max(x1 - x0, y1 - y0)
    thumbnail = resize_image(mistake.sample.read_image()[y0:y1, x0:x1], scale).copy()
    if not crop.mask.size:
        return thumbnail
    # Contours hold pixel indices, and a pixel's center is at its index plus 0.5.
    contours = [((contour + 0.5 - (x0, y0)) * scale).astype(np.int32) for contour in find_contours(crop)]
    return cv2.polylines(thumbnail, contours, True, _CONTOUR_COLOR, 1, cv2.LINE_AA)
