"""Class-agnostic matching of predictions to ground-truth instances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from hotcoco import mask as coco_mask

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.data.segmentation import box_to_polygon
from coal_d2.evaluation.coco import Results
from coal_d2.structures import rle

IOU_THRESHOLD = 0.5
UNMATCHED = -1


@dataclass(frozen=True)
class ImageMatches:
    """The P predictions of one image, by descending score, each matched to at most one of its G instances.

    Unmatched predictions that lie in a crowd region are omitted.

    Attributes:
        results: the P result entries.
        scores: (P,) confidences.
        pred_classes: (P,) class indices.
        gt_classes: (G,) class indices.
        matched_indices: (P,) index of the instance that each prediction matched, or UNMATCHED.
        covering_pairs: (K, 2) (prediction, instance) indices where the prediction covers over half of the instance.
        contained_pairs: (L, 2) (prediction, instance) indices where the instance covers over half of the prediction.
    """

    results: Results
    scores: np.ndarray
    pred_classes: np.ndarray
    gt_classes: np.ndarray
    matched_indices: np.ndarray
    covering_pairs: np.ndarray
    contained_pairs: np.ndarray

    @property
    def matched_classes(self) -> np.ndarray:
        """The (P,) class of the instance that each prediction matched, or UNMATCHED."""
        return np.append(self.gt_classes, UNMATCHED)[self.matched_indices]


def match_results(samples: Sequence[Sample], results: Results, *, use_boxes: bool = False) -> list[ImageMatches]:
    """Match the results of each sample to its instances at IoU 0.5, regardless of class.

    Args:
        samples: the ground truth.
        results: the predictions for all samples.
        use_boxes: use box IoU instead of mask IoU. It is implied if any label is only a box.
    """
    use_boxes = use_boxes or any(sample.has_boxes for sample in samples)
    matches = []
    for sample, image_results in zip(samples, group_results_by_image(results, len(samples))):
        if use_boxes:
            sample, image_results = _replace_masks_with_boxes(sample, image_results)
        matches.append(_match_image(sample, image_results))
    return matches


def group_results_by_image(results: Results, image_count: int) -> list[Results]:
    """Return the results of each image, by ascending score."""
    groups: list[Results] = [[] for _ in range(image_count)]
    for result in sorted(results, key=lambda result: result["score"]):
        groups[result["image_id"] - 1].append(result)
    return groups


def _replace_masks_with_boxes(sample: Sample, results: Results) -> tuple[Sample, Results]:
    def rasterize_box(xywh: Sequence[float]) -> rle.Rle:
        return rle.from_polygons([box_to_polygon(xywh)], sample.size)

    annotations = []
    for annotation in sample.annotations:
        if annotation.crowd:
            annotations.append(annotation)
        else:
            annotations.append(Annotation.from_rle(annotation.class_id, rasterize_box(annotation.xywh)))
    box_results = [result | {"segmentation": rasterize_box(result["bbox"])} for result in results]
    return replace(sample, annotations=annotations), box_results


def _match_image(sample: Sample, results: Results) -> ImageMatches:
    results = sorted(results, key=lambda result: -result["score"])
    instances = sample.instances
    pred_masks = [result["segmentation"] for result in results]
    iou = _compute_pairwise_iou(pred_masks, [instance.rle for instance in instances], is_crowd=False)
    matched_indices = _match_greedily(iou)

    crowd_masks = [annotation.rle for annotation in sample.annotations if annotation.crowd]
    is_in_crowd = (_compute_pairwise_iou(pred_masks, crowd_masks, is_crowd=True) >= IOU_THRESHOLD).any(axis=1)
    keep = (matched_indices != UNMATCHED) | ~is_in_crowd
    results = list(compress(results, keep))
    iou = iou[keep]

    pairs = np.argwhere(iou > 0)
    pred_indices, gt_indices = pairs.T
    pair_iou = iou[pred_indices, gt_indices]
    pred_areas = np.array([rle.get_area(result["segmentation"]) for result in results])[pred_indices]
    gt_areas = np.array([instance.area for instance in instances])[gt_indices]
    intersections = pair_iou * (pred_areas + gt_areas) / (1 + pair_iou)
    return ImageMatches(
        results=results,
        scores=np.array([result["score"] for result in results], float),
        pred_classes=np.array([result["category_id"] - 1 for result in results], int),
        gt_classes=np.array([instance.class_id for instance in instances], int),
        matched_indices=matched_indices[keep],
        covering_pairs=pairs[intersections > gt_areas / 2],
        contained_pairs=pairs[intersections > pred_areas / 2],
    )


def _match_greedily(iou: np.ndarray) -> np.ndarray:
    """Assign each row of a (P, G) IoU matrix, in order, to the best column that is still unassigned."""
    pred_count, gt_count = iou.shape
    matched_indices = np.full(pred_count, UNMATCHED)
    is_assigned = np.zeros(gt_count, bool)
    for pred_index in np.flatnonzero((iou >= IOU_THRESHOLD).any(axis=1)):
        available_iou = np.where(is_assigned, 0, iou[pred_index])
        gt_index = available_iou.argmax()
        if available_iou[gt_index] >= IOU_THRESHOLD:
            matched_indices[pred_index] = gt_index
            is_assigned[gt_index] = True
    return matched_indices


def _compute_pairwise_iou(pred_masks: list[rle.Rle], gt_masks: list[rle.Rle], is_crowd: bool) -> np.ndarray:
    """Return the (P, G) IoU. With `is_crowd`, the denominator is the prediction's area, as in COCO."""
    if not pred_masks or not gt_masks:
        return np.zeros((len(pred_masks), len(gt_masks)))
    return np.asarray(coco_mask.iou(pred_masks, gt_masks, [is_crowd] * len(gt_masks)))
