"""Formats a report as text, with the COCO tables in the layout of Detectron2's COCOEvaluator."""

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

_COCO_SECTIONS = ("bbox", "bbox_agnostic", "segm", "segm_agnostic")
_COCO_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def format_report(report: Mapping[str, Any]) -> str:
    """Return a Markdown table or a summary line for each section of `report`."""
    blocks = [f"{report['images']} images, at most {report['max_detections']} detections an image and class"]
    for section in _COCO_SECTIONS:
        if section in report:
            blocks += _format_coco_metrics(section, report[section])
    if "lumps" in report:
        blocks += _format_lump_metrics(report["lumps"], iou_type="mask" if "segm" in report else "box")
    if "pixels" in report:
        blocks.append("Pixels (accuracy to F1: lump against belt):\n" + _format_row(report["pixels"]))
    if model := report.get("model"):
        blocks.append(
            f"{model['parameters'] / 1e6:.2f} M parameters; {model['gmacs']:.2f} G multiply-adds "
            "for a network input of 640x480 with ten lumps"
        )
    if latency := report.get("latency"):
        blocks.append(
            f"Latency per image on {latency['backend']}: median {latency['median_ms']:.1f} ms, "
            f"95th percentile {latency['p95_ms']:.1f} ms ({latency['calls']} calls after warm-up)"
        )
    return "\n\n".join(blocks)


def _format_coco_metrics(section: str, metrics: Mapping[str, Any]) -> list[str]:
    summary = _format_row({name: metrics[name] for name in _COCO_COLUMNS})
    blocks = [f"Evaluation results for {section}:\n{summary}"]
    class_names = [key.removeprefix("AP-") for key in metrics if key.startswith("AP-")]
    if class_names:
        rows = [[name, metrics[f"AP-{name}"], metrics[f"AP50-{name}"]] for name in class_names]
        table = tabulate(rows, ["category", "AP", "AP50"], "pipe", floatfmt=".3f", missingval="nan")
        blocks.append(f"Per-category {section} AP:\n{table}")
    return blocks


def _format_lump_metrics(metrics: Mapping[str, Any], iou_type: str) -> list[str]:
    summary = _format_row({name: value for name, value in metrics.items() if name != "confusion"})
    class_names = metrics["confusion"]["classes"]
    rows = [[name, *counts] for name, counts in zip(class_names, metrics["confusion"]["matrix"])]
    return [
        f"Lumps at {iou_type} IoU 0.5 (percent; merged and split are counts):\n{summary}",
        tabulate(rows, ["true \\ predicted", *class_names], "pipe"),
    ]


def _format_row(values: Mapping[str, Any]) -> str:
    return tabulate([values.values()], list(values), "pipe", floatfmt=".3f", missingval="nan", numalign="center")
