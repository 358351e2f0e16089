"""COCO average precision, with a detection limit that adapts to dense images."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from hotcoco import COCO, COCOeval

from coal_d2.data.dataset import Sample
from coal_d2.data.formats.coco import to_coco

# COCO result entries in which image_id is a 1-based sample index and category_id is a 1-based class index.
type Results = list[dict[str, Any]]
# Maps a metric's name to a percentage, or to None if the metric is undefined.
type Metrics = dict[str, float | None]
type Task = Literal["bbox", "segm"]

COCO_MAX_DETECTIONS = 100
IOU_50_INDEX = 0  # indices into COCO's IoU thresholds, 0.5:0.05:0.95
IOU_75_INDEX = 5
_DETECTION_HEADROOM = 1.5
_UNDEFINED = -1  # COCOeval's value for a class or an area range without ground truth
_AREA_RANGE_INDICES = {"s": 1, "m": 2, "l": 3}


def compute_max_detections(samples: Sequence[Sample]) -> int:
    """Return the number of detections to score per image and class.

    It is COCO's 100, unless an image has more instances than that. Then it is 1.5 times the largest instance count,
    rounded up to a multiple of 100.
    """
    max_instance_count = max(len(sample.instances) for sample in samples)
    if max_instance_count <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    return math.ceil(_DETECTION_HEADROOM * max_instance_count / COCO_MAX_DETECTIONS) * COCO_MAX_DETECTIONS


def compute_coco_metrics(
    samples: Sequence[Sample], classes: Sequence[str], results: Results, task: Task, *, class_agnostic: bool = False
) -> Metrics:
    """Return the metrics of Detectron2's COCOEvaluator, and average recall.

    Args:
        samples: the ground truth.
        classes: the class names that `category_id` indexes.
        results: the predictions.
        task: whether IoU is computed between boxes or between masks.
        class_agnostic: match instances regardless of class, and omit the per-class metrics.
    """
    precision, recall = _run_coco_eval(samples, classes, results, task, class_agnostic)
    overall_precision = precision[..., 0]
    overall_recall = recall[..., 0]
    metrics = {
        "AP": _compute_mean_percentage(overall_precision),
        "AP50": _compute_mean_percentage(overall_precision[IOU_50_INDEX]),
        "AP75": _compute_mean_percentage(overall_precision[IOU_75_INDEX]),
    }
    for suffix, area_index in _AREA_RANGE_INDICES.items():
        metrics[f"AP{suffix}"] = _compute_mean_percentage(precision[..., area_index])
    metrics["AR"] = _compute_mean_percentage(overall_recall)
    metrics["AR50"] = _compute_mean_percentage(overall_recall[IOU_50_INDEX])
    if not class_agnostic:
        for class_index, name in enumerate(classes):
            metrics[f"AP-{name}"] = _compute_mean_percentage(overall_precision[:, :, class_index])
        for class_index, name in enumerate(classes):
            metrics[f"AP50-{name}"] = _compute_mean_percentage(overall_precision[IOU_50_INDEX, :, class_index])
    return metrics


def compute_precision_curves(
    samples: Sequence[Sample], classes: Sequence[str], results: Results, task: Task
) -> dict[str, np.ndarray]:
    """Return COCO's interpolated precision, in percent, for each class that has ground truth.

    Each array has the shape (10, 101): IoU thresholds 0.5:0.05:0.95 by recall values 0:0.01:1. Its mean is the AP.
    """
    precision, _ = _run_coco_eval(samples, classes, results, task, class_agnostic=False)
    curves = {}
    for class_index, name in enumerate(classes):
        class_precision = precision[:, :, class_index, 0]
        if (class_precision > _UNDEFINED).all():
            curves[name] = 100 * class_precision
    return curves


def _run_coco_eval(
    samples: Sequence[Sample], classes: Sequence[str], results: Results, task: Task, class_agnostic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return precision, indexed by (IoU, recall, class, area range), and recall, by (IoU, class, area range)."""
    ground_truth = COCO(to_coco(samples, classes, [""] * len(samples), polygons=False))
    # COCO takes a result's area from its box if it has one, so masks are passed without their boxes.
    geometry_key = "segmentation" if task == "segm" else "bbox"
    keys = ("image_id", "category_id", "score", geometry_key)
    detections = ground_truth.load_res([{key: result[key] for key in keys} for result in results])
    coco_eval = COCOeval(ground_truth, detections, task)
    coco_eval.params.maxDets = [1, 10, compute_max_detections(samples)]
    coco_eval.params.useCats = not class_agnostic
    coco_eval.evaluate()
    coco_eval.accumulate()
    precision = np.asarray(coco_eval.eval["precision"])[..., -1]
    recall = np.asarray(coco_eval.eval["recall"])[..., -1]
    return precision, recall


def _compute_mean_percentage(values: np.ndarray) -> float | None:
    defined_values = values[values > _UNDEFINED]
    return float(defined_values.mean() * 100) if defined_values.size else None
