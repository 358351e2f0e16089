"""Evaluation of a segmenter, or of any tool's results, on labeled samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coal_d2.data.dataset import Sample, merge_classes
from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.coco import Results, compute_coco_metrics, compute_max_detections
from coal_d2.evaluation.lump_metrics import compute_lump_metrics
from coal_d2.evaluation.matching import group_results_by_image, match_results
from coal_d2.evaluation.pixel_metrics import PixelConfusionMatrix
from coal_d2.inference.segmenter import Segmenter
from coal_d2.processing.preprocessing import Preprocessing, rasterize_polygon
from coal_d2.structures import rle
from coal_d2.structures.classes import DEFAULT_CLASS_NAME, normalize_class_name
from coal_d2.utils.errors import CoalError

# The content of report.json, whose keys docs/evaluation.md describes.
Report = dict[str, Any]

_MIN_FRACTION_IN_ROI = 0.5


def evaluate_segmenter(
    segmenter: Segmenter,
    samples: Sequence[Sample],
    classes: Sequence[str],
    threshold: float | None,
    agnostic: bool = False,
    limit: int | None = None,
) -> tuple[Report, Results]:
    """Run `segmenter` on each sample and score its predictions.

    Args:
        segmenter: the model. Its classes are matched to `classes` by name.
        samples: the images and their ground truth.
        classes: the class names of the labels.
        threshold: the minimum score for the lump and pixel metrics. None selects the best F1 on these samples.
        agnostic: treat all instances as one class, in both the predictions and the labels.
        limit: the maximum number of detections per image, if that is lower than the number that the report scores.

    Returns:
        The report and the results. `category_id` indexes `get_report_classes(report)`, from 1.
    """
    spec = segmenter.spec
    # Where only foreign objects are labeled, predicted lumps are neither true nor false positives.
    has_only_foreign_labels = spec.is_foreign_only(classes)
    if agnostic:
        samples = merge_classes(samples)
        classes = [DEFAULT_CLASS_NAME]
        class_lookup = np.array([0] * len(spec.classes) + [1], np.uint8)
    else:
        _validate_common_class(spec.classes, classes)
        classes, class_lookup = align_classes(spec.classes, classes)
    samples = ignore_instances_outside_roi(samples, spec.preprocessing)
    max_detections = compute_max_detections(samples) * len(classes)
    if limit:
        max_detections = min(max_detections, limit)

    results: Results = []
    pixel_confusion = PixelConfusionMatrix(classes, spec.preprocessing)
    for image_id, sample in enumerate(samples, 1):
        lumps = segmenter(sample.read_image(), threshold=spec.min_score, limit=max_detections)
        if has_only_foreign_labels:
            lumps = lumps[lumps.is_foreign]
        results += to_coco_results(replace(lumps, classes=class_lookup[lumps.classes]), image_id)
        if lumps.class_map is not None:
            pixel_confusion.add_class_map(sample, class_lookup[lumps.class_map])

    if spec.has_masks:
        report = score_results(samples, classes, results, threshold, pixel_confusion)
    else:
        for result in results:
            del result["segmentation"]
        # score_results cannot tell from an empty list that the model has no mask head.
        report = _score_boxes(samples, classes, results)
    report["model"] = {"parameters": spec.parameter_count, "gmacs": spec.gmacs}
    return report, results


def score_results(
    samples: Sequence[Sample],
    classes: Sequence[str],
    results: Results,
    threshold: float | None,
    pixel_confusion: PixelConfusionMatrix | None = None,
) -> Report:
    """Compute every metric that the labels and the results support.

    Args:
        samples: the ground truth.
        classes: the class names that `category_id` indexes.
        results: the predictions. Mask metrics are omitted unless all results and all labels have masks.
        threshold: the minimum score for the lump and pixel metrics. None selects the best F1 on these samples.
        pixel_confusion: the counts from a semantic model's class maps. If it is empty, the masks are counted into it.
    """
    report = _score_boxes(samples, classes, results)
    if any(sample.has_boxes for sample in samples):
        report["bbox_agnostic"] = compute_coco_metrics(samples, classes, results, "bbox", class_agnostic=True)
        report["lumps"] = compute_lump_metrics(match_results(samples, results), classes, threshold)
        return report
    if not all("segmentation" in result for result in results):
        return report

    report["segm"] = compute_coco_metrics(samples, classes, results, "segm")
    report["segm_agnostic"] = compute_coco_metrics(samples, classes, results, "segm", class_agnostic=True)
    report["lumps"] = compute_lump_metrics(match_results(samples, results), classes, threshold)

    if pixel_confusion is None:
        pixel_confusion = PixelConfusionMatrix(classes)
    if not pixel_confusion.counts.any():
        confident_results = [result for result in results if result["score"] >= report["lumps"]["threshold"]]
        for sample, image_results in zip(samples, group_results_by_image(confident_results, len(samples))):
            pixel_confusion.add_results(sample, image_results)
    report["pixels"] = pixel_confusion.compute_metrics()
    return report


def get_report_classes(report: Report) -> list[str]:
    """Return the class names that a report was computed for, in the order of `category_id`."""
    return [key.removeprefix("AP-") for key in report["bbox"] if key.startswith("AP-")]


def make_class_agnostic(samples: Sequence[Sample], results: Results) -> tuple[list[Sample], Results]:
    """Return copies of `samples` and `results` in which every instance has the first class."""
    return merge_classes(samples), [result | {"category_id": 1} for result in results]


def align_classes(model_classes: Sequence[str], label_classes: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Match a model's M classes to the classes of the labels by name.

    Returns:
        `label_classes` followed by the classes that only the model has, and an (M + 1,) uint8 lookup table from the
        model's class indices into that list. The last entry maps the background index of a class map.
    """
    label_names = {normalize_class_name(name) for name in label_classes}
    extra_classes = [name for name in model_classes if normalize_class_name(name) not in label_names]
    classes = [*label_classes, *extra_classes]
    names = [normalize_class_name(name) for name in classes]
    indices = [names.index(normalize_class_name(name)) for name in model_classes]
    return classes, np.array([*indices, len(classes)], np.uint8)


def ignore_instances_outside_roi(samples: Sequence[Sample], preprocessing: Preprocessing) -> list[Sample]:
    """Mark the instances that lie mostly outside the belt's ROI as crowds, since the model's input is blank there."""
    return [_ignore_sample_instances_outside_roi(sample, preprocessing) for sample in samples]


def _ignore_sample_instances_outside_roi(sample: Sample, preprocessing: Preprocessing) -> Sample:
    roi_polygon = preprocessing.get_roi_polygon(*sample.size)
    if not roi_polygon:
        return sample
    roi_mask = rasterize_polygon(roi_polygon, sample.size)
    annotations = []
    for annotation in sample.annotations:
        crop = rle.decode(annotation.rle)
        is_inside = roi_mask[crop.window][crop.mask].mean() >= _MIN_FRACTION_IN_ROI
        annotations.append(annotation if is_inside else replace(annotation, crowd=True))
    return replace(sample, annotations=annotations)


def _score_boxes(samples: Sequence[Sample], classes: Sequence[str], results: Results) -> Report:
    return {
        "images": len(samples),
        "max_detections": compute_max_detections(samples),
        "bbox": compute_coco_metrics(samples, classes, results, "bbox"),
    }


def _validate_common_class(model_classes: Sequence[str], label_classes: Sequence[str]) -> None:
    label_names = {normalize_class_name(name) for name in label_classes}
    if label_names.isdisjoint(map(normalize_class_name, model_classes)):
        raise CoalError(
            f"the model predicts {', '.join(model_classes)} but the labels have "
            f"{', '.join(label_classes) or 'no class'}; "
            "fine-tune it on these labels, or add --agnostic to ignore classes"
        )
