"""Precision-recall curves and the confusion matrix of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from coal_d2.data.dataset import Sample
from coal_d2.evaluation.coco import IOU_50_INDEX, IOU_75_INDEX, Results, compute_precision_curves
from coal_d2.evaluation.evaluate import Report, get_report_classes, make_class_agnostic
from coal_d2.evaluation.lump_metrics import compute_lump_metrics
from coal_d2.evaluation.matching import match_results
from coal_d2.io.files import write_bytes
from coal_d2.visualization.plots import render_figure

PR_CURVE_FILE = "pr_curve.png"
CONFUSION_MATRIX_FILE = "confusion_matrix.png"
_DPI = 120
_MAX_LEGEND_CLASSES = 10  # the length of matplotlib's color cycle
_MAX_ANNOTATED_CLASSES = 20


def write_evaluation_plots(
    directory: Path, samples: Sequence[Sample], classes: Sequence[str], results: Results, report: Report
) -> None:
    """Write pr_curve.png and confusion_matrix.png. They use mask IoU if `report` has mask AP, and box IoU otherwise.

    Args:
        directory: the output directory, which is created if necessary.
        samples: the ground truth. For a model with a belt ROI, apply `ignore_instances_outside_roi` first.
        classes: the class names of the labels.
        results: the predictions that `report` was computed from.
        report: the output of `evaluate_segmenter` or `score_results`.
    """
    report_classes = get_report_classes(report)
    if len(report_classes) < len(classes):  # the report is class-agnostic
        samples, results = make_class_agnostic(samples, results)
    has_masks = "segm" in report
    iou_type = "mask" if has_masks else "box"

    curves = compute_precision_curves(samples, report_classes, results, "segm" if has_masks else "bbox")
    _save_figure(plot_precision_recall(curves, iou_type), directory / PR_CURVE_FILE)

    lump_metrics = report.get("lumps")
    if lump_metrics is None:  # the report of a model without masks has only box AP
        matches = match_results(samples, results, use_boxes=True)
        lump_metrics = compute_lump_metrics(matches, report_classes, threshold=None)
    _save_figure(plot_confusion_matrix(lump_metrics, iou_type), directory / CONFUSION_MATRIX_FILE)


def plot_precision_recall(curves: Mapping[str, np.ndarray], iou_type: str) -> Figure:
    """Plot each class's curve at IoU 0.5 and 0.75, or the mean curve if there are more than 10 classes.

    Args:
        curves: the output of `compute_precision_curves`.
        iou_type: "mask" or "box", for the title.
    """
    if len(curves) > _MAX_LEGEND_CLASSES:
        curves = {f"mean of {len(curves)} classes": np.mean(list(curves.values()), axis=0)}
    figure = Figure((6.4, 4.8), dpi=_DPI, layout="constrained")
    axes = figure.subplots()
    lines = []
    labels = []
    for class_index, (name, precision) in enumerate(curves.items()):
        recall = np.linspace(0, 100, precision.shape[1])
        precision_50 = precision[IOU_50_INDEX]
        precision_75 = precision[IOU_75_INDEX]
        lines += axes.plot(recall, precision_50, color=f"C{class_index}", linewidth=2)
        axes.plot(recall, precision_75, color=f"C{class_index}", linewidth=1.2, linestyle="--")
        labels.append(f"{_escape_math(name)}: AP50 {precision_50.mean():.1f}, AP75 {precision_75.mean():.1f}")
    if curves:
        axes.legend(lines, labels, loc="best", fontsize=9)
    else:
        axes.text(50, 50, "No labeled instances", ha="center", va="center")
    axes.set_title(f"Precision and recall at {iou_type} IoU 0.5 (solid) and 0.75 (dashed)", fontsize=11)
    axes.set(xlabel="Recall (%)", ylabel="Precision (%)", xlim=(0, 101), ylim=(-1, 102))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_confusion_matrix(lump_metrics: Mapping[str, Any], iou_type: str) -> Figure:
    """Plot instance counts, colored by their percentage of the row.

    Args:
        lump_metrics: the `lumps` section of a report.
        iou_type: "mask" or "box", for the title.
    """
    names = [_escape_math(name) for name in lump_metrics["confusion"]["classes"]]
    counts = np.array(lump_metrics["confusion"]["matrix"])
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    percentages[-1, -1] = np.nan  # detection has no true negatives

    side_inches = np.clip(0.5 * len(names), 4.8, 14)
    figure = Figure((side_inches + 1.6, side_inches), dpi=_DPI, layout="constrained")
    axes = figure.subplots()
    heat_map = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(heat_map, label="Percentage of row")
    is_annotated = len(names) <= _MAX_ANNOTATED_CLASSES
    if is_annotated:
        for row, column in np.argwhere(np.isfinite(percentages)):
            color = "white" if percentages[row, column] > 50 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    font_size = 10 if is_annotated else 7
    ticks = range(len(names))
    axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor", fontsize=font_size)
    axes.set_yticks(ticks, names, fontsize=font_size)
    axes.set(xlabel="Predicted class (none: missed)", ylabel="True class (none: false positive)")
    axes.set_title(f"Instances at {iou_type} IoU 0.5, score ≥ {lump_metrics['threshold']:.2f}", fontsize=11)
    return figure


def _escape_math(text: str) -> str:
    """Prevent matplotlib from parsing dollar signs in a class name as TeX."""
    return text.replace("$", r"\$")


def _save_figure(figure: Figure, path: Path) -> None:
    write_bytes(path, render_figure(figure))
