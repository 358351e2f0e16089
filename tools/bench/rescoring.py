"""Ablate each rescoring step and postprocessing constant, with a paired bootstrap over images.

Usage: python tools/bench/rescoring.py --model rt --sets DIRECTORY [DIRECTORY ...] [--max-images N] [--mode MODE]

Each DIRECTORY is a dataset with a val split, or for `--mode oversize` any directory of images.
docs/postprocessing.md explains the method and has the results.
"""

import argparse
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from tabulate import tabulate

from coal_d2 import Segmenter, read_image
from coal_d2.data.dataset import Sample
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.coco import compute_max_detections
from coal_d2.inference.backends.base import Engine
from coal_d2.inference.graph_backend import GraphBackend
from coal_d2.processing.backend import Backend
from coal_d2.processing.model_spec import ModelSpec
from coal_d2.structures.boxes import compute_box_intersection
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import compute_mask_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
RESAMPLE_COUNT = 300
OVERSIZE_AREA_FRACTION = 0.1
UNLIMITED = 10**6
RESCORING = "coal_d2.processing.rescoring"
MULTISCALE = "coal_d2.processing.multiscale"
GRAPH_BACKEND = "coal_d2.inference.graph_backend"


@dataclass(frozen=True)
class Ablation:
    """A change to the postprocessing: fields of PostprocessConfig, and module attributes by dotted name."""

    name: str
    config: dict[str, Any] = field(default_factory=dict)
    patches: dict[str, Any] = field(default_factory=dict)


def get_first_argument(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


BASELINE = Ablation("baseline")
LARGE_INSTANCE_ABLATIONS = [
    Ablation("no surface penalty", {"min_coarse_fraction": 0}),
    Ablation("surface penalty without a floor", patches={f"{RESCORING}.MIN_SURFACE_FACTOR": 0}),
    Ablation("frame-spanning instances kept", patches={f"{MULTISCALE}.MAX_FRAME_SPAN": math.inf}),
]
COMMON_ABLATIONS = [
    *LARGE_INSTANCE_ABLATIONS,
    Ablation("no size penalty", {"size_penalty": 0}),
    Ablation("surface penalty at every size", patches={f"{MULTISCALE}.SURFACE_CHECK_FRACTION": 0}),
    Ablation("no duplicate decay", patches={f"{RESCORING}.decay_duplicate_scores": get_first_argument}),
    Ablation("duplicates removed, not decayed", {"duplicate_score_decay": 0}),
    Ablation("duplicate overlap 0.8", {"duplicate_overlap_ratio": 0.8}),
    Ablation("single scale", {"min_multiscale_size": UNLIMITED}),
    Ablation("coarse passes keep every size", {"large_instance_size": 0}),
    Ablation("downsample by 2", {"downsample_factor": 2}),
    Ablation("all disabled", {"enabled": False}),
]
PRUNING_ABLATIONS = [
    Ablation("no exclusion of detected boxes", patches={f"{MULTISCALE}.MIN_EXCLUSION_SCORE": math.inf}),
    Ablation("no proposal pruning", patches={f"{GRAPH_BACKEND}.MAX_BOX_GROWTH": UNLIMITED}),
    Ablation("no mask pruning", patches={f"{GRAPH_BACKEND}.SIZE_PENALTY_PRUNING_FACTOR": 1}),
]
DETECTOR_ABLATIONS = [
    Ablation("no objectness", patches={f"{RESCORING}.fuse_objectness": get_first_argument}),
    Ablation("no mask quality", patches={f"{RESCORING}.apply_mask_quality": get_first_argument}),
]
SEMANTIC_ABLATIONS = [
    Ablation("no marker confidence", patches={f"{RESCORING}.compute_marker_confidence": lambda probabilities: 1.0}),
    Ablation("marker threshold 0.5", {"marker_threshold": 0.5}),
    Ablation("no minimum marker area", {"min_marker_area": 1}),
    Ablation("no maximum boundary width", {"max_boundary_width": UNLIMITED}),
]
CLASSIFIER_ABLATIONS = [
    Ablation("no class vote", {"class_vote": 0}),
    Ablation("no class confidence", patches={f"{RESCORING}.apply_class_confidence": get_first_argument}),
]


class CachingEngine(Engine):
    """Memoizes another engine's outputs by input, so that the ablations of one image share the network's work."""

    name = "cached"

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.outputs: dict[tuple[Any, ...], list[np.ndarray]] = {}
        self.row_counts: Counter[str] = Counter()

    def run(self, graph_name: str, inputs: np.ndarray) -> Sequence[np.ndarray]:
        self.row_counts[graph_name] += len(inputs)
        key = (graph_name, inputs.shape, hashlib.sha1(np.ascontiguousarray(inputs).data).digest())
        if key not in self.outputs:
            self.outputs[key] = [output.copy() for output in self.engine.run(graph_name, inputs)]
        return self.outputs[key]


class ImageResult(NamedTuple):
    """One image's matches.

    Attributes:
        scores: (N,) of all detections.
        classes: (N,).
        is_match: (N, 10), at each IoU threshold.
        true_classes: (G,).
        f1_counts: at the model's threshold, twice the matches at IoU 0.5, and the detection plus instance count.
    """

    scores: np.ndarray
    classes: np.ndarray
    is_match: np.ndarray
    true_classes: np.ndarray
    f1_counts: tuple[int, int]


@contextmanager
def apply_ablation(backend: Backend, spec: ModelSpec, ablation: Ablation) -> Iterator[Segmenter]:
    patchers = [mock.patch(target, value) for target, value in ablation.patches.items()]
    for patcher in patchers:
        patcher.start()
    try:
        yield Segmenter(backend, replace(spec, postprocess_config=replace(spec.postprocess_config, **ablation.config)))
    finally:
        for patcher in patchers:
            patcher.stop()


def match_instances(predictions: Lumps, ground_truth: Lumps) -> np.ndarray:
    """Apply COCO's greedy matching to predictions that are sorted by score. Returns (N, 10) booleans."""
    is_candidate = compute_box_intersection(predictions.boxes[:, None], ground_truth.boxes) > 0
    is_candidate &= predictions.classes[:, None] == ground_truth.classes
    predicted_crops = predictions.crops
    true_crops = ground_truth.crops
    ious = np.zeros(is_candidate.shape)
    for row, column in zip(*is_candidate.nonzero()):
        ious[row, column] = compute_mask_iou(predicted_crops[row], true_crops[column])

    is_match = np.zeros((len(predictions), len(IOU_THRESHOLDS)), bool)
    is_unmatched = np.ones((len(IOU_THRESHOLDS), len(ground_truth)), bool)
    for row in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(axis=1)):
        available_ious = ious[row] * is_unmatched
        is_match[row] = available_ious.max(axis=1) >= IOU_THRESHOLDS
        is_unmatched[is_match[row], available_ious.argmax(axis=1)[is_match[row]]] = False
    return is_match


def evaluate_image(
    segmenter: Segmenter, image: np.ndarray, ground_truth: Lumps, max_count: int, class_agnostic: bool
) -> ImageResult:
    # The operating point is a run of its own, since pruning depends on the threshold.
    detections = segmenter(image, segmenter.spec.min_score, max_count)
    confident_detections = segmenter(image)
    if class_agnostic:
        detections, confident_detections, ground_truth = (
            replace(lumps, classes=np.zeros_like(lumps.classes))
            for lumps in (detections, confident_detections, ground_truth)
        )
    true_positive_count = int(match_instances(confident_detections, ground_truth)[:, 0].sum())
    f1_counts = (2 * true_positive_count, len(confident_detections) + len(ground_truth))
    is_match = match_instances(detections, ground_truth)
    return ImageResult(detections.scores, detections.classes, is_match, ground_truth.classes, f1_counts)


def compute_metrics(results: Sequence[ImageResult], image_weights: np.ndarray) -> np.ndarray:
    """Return (R, 3) AP, AP50 and F1 in percent, for (R, image count) multiplicities of the images."""
    scores = np.concatenate([result.scores for result in results])
    order = np.argsort(-scores, kind="stable")
    classes = np.concatenate([result.classes for result in results])[order]
    is_match = np.concatenate([result.is_match for result in results])[order]
    image_indices = np.repeat(np.arange(len(results)), [len(result.scores) for result in results])[order]
    class_count = 1 + max(result.true_classes.max(initial=0) for result in results)
    instance_counts = np.array([np.bincount(result.true_classes, minlength=class_count) for result in results])
    f1_counts = np.array([result.f1_counts for result in results])

    metrics = []
    for weights in image_weights:
        class_aps = []
        for class_id, instance_count in enumerate(weights @ instance_counts):
            is_selected = (classes == class_id) & (weights[image_indices] > 0)
            if instance_count:
                class_aps.append(compute_ap(is_match[is_selected], weights[image_indices[is_selected]], instance_count))
        aps = np.mean(class_aps, axis=0) if class_aps else np.full(len(IOU_THRESHOLDS), np.nan)
        numerator, denominator = weights @ f1_counts
        metrics.append([aps.mean(), aps[0], numerator / max(denominator, 1)])
    return 100 * np.array(metrics)


def compute_ap(is_match: np.ndarray, weights: np.ndarray, instance_count: int) -> np.ndarray:
    """Return COCO's 101-point AP at each IoU threshold, for (N, 10) matches in score order with (N,) weights."""
    true_positives = np.cumsum(is_match.T * weights, axis=1)
    precisions = true_positives / np.cumsum(weights)
    envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    aps = []
    for counts, envelope in zip(true_positives, envelopes):
        indices = np.searchsorted(counts / instance_count, RECALL_THRESHOLDS)
        aps.append(np.append(envelope, 0)[indices].mean())
    return np.array(aps)


def measure_accuracy(segmenter: Segmenter, samples: Sequence[Sample], ablations: Sequence[Ablation]) -> list[str]:
    """Return the baseline's metrics and each ablation's differences. A * marks a 95% interval that excludes 0."""
    assert isinstance(segmenter.backend, GraphBackend)
    engine = CachingEngine(segmenter.backend.engine)
    backend = GraphBackend(engine, segmenter.backend.detector)
    max_count = compute_max_detections(samples)
    class_agnostic = not segmenter.spec.classifier_scale
    results: dict[str, list[ImageResult]] = {ablation.name: [] for ablation in [BASELINE, *ablations]}
    for sample in samples:
        image = sample.read_image()
        ground_truth = sample.to_lumps()
        engine.outputs.clear()
        for ablation in [BASELINE, *ablations]:
            with apply_ablation(backend, segmenter.spec, ablation) as variant:
                results[ablation.name].append(evaluate_image(variant, image, ground_truth, max_count, class_agnostic))

    probabilities = np.full(len(samples), 1 / len(samples))
    resamples = np.random.default_rng(0).multinomial(len(samples), probabilities, RESAMPLE_COUNT)
    image_weights = np.vstack([np.ones(len(samples), int), resamples])
    baseline = compute_metrics(results[BASELINE.name], image_weights)
    cells = [" / ".join(f"{value:.1f}" for value in baseline[0])]
    for ablation in ablations:
        differences = compute_metrics(results[ablation.name], image_weights) - baseline
        lower, upper = np.nanpercentile(differences[1:], [2.5, 97.5], axis=0)
        marks = np.where((lower > 0) | (upper < 0), "*", "")
        cells.append(" / ".join(f"{value:+.1f}{mark}" for value, mark in zip(differences[0], marks)))
    return cells


def count_head_rois(segmenter: Segmenter, samples: Sequence[Sample], ablations: Sequence[Ablation]) -> list[str]:
    """Return the mean number of box and mask ROIs per image, with batch padding. Unlike a time, it is deterministic."""
    assert isinstance(segmenter.backend, GraphBackend)
    engine = CachingEngine(segmenter.backend.engine)
    backend = GraphBackend(engine, segmenter.backend.detector)
    counts = np.zeros((1 + len(ablations), 2))
    for sample in samples:
        image = sample.read_image()
        engine.outputs.clear()
        for index, ablation in enumerate([BASELINE, *ablations]):
            engine.row_counts.clear()
            with apply_ablation(backend, segmenter.spec, ablation) as variant:
                variant(image)
            counts[index] += engine.row_counts["box"], engine.row_counts["mask"] + engine.row_counts["small_mask"]
    return [f"{box_count:.0f} / {mask_count:.0f}" for box_count, mask_count in counts / len(samples)]


def count_oversize_detections(
    segmenter: Segmenter, image_paths: Sequence[Path], ablations: Sequence[Ablation]
) -> list[str]:
    """Count the detections that cover a tenth of the frame. On a belt without such lumps, they are false positives."""
    counts = np.zeros(1 + len(ablations), int)
    for path in image_paths:
        image = read_image(path)
        for index, ablation in enumerate([BASELINE, *ablations]):
            with apply_ablation(segmenter.backend, segmenter.spec, ablation) as variant:
                counts[index] += np.count_nonzero(variant(image).areas > OVERSIZE_AREA_FRACTION * image[..., 0].size)
    return [str(count) for count in counts]


def subsample[Item](items: Sequence[Item], max_count: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / max_count)]


def select_ablations(spec: ModelSpec) -> list[Ablation]:
    if spec.classifier_scale:
        return CLASSIFIER_ABLATIONS
    if spec.is_semantic:
        return SEMANTIC_ABLATIONS + COMMON_ABLATIONS
    return DETECTOR_ABLATIONS + COMMON_ABLATIONS + PRUNING_ABLATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="rt", help="a model with a classifier is scored by class, on those steps")
    parser.add_argument("--sets", type=Path, nargs="+", required=True, metavar="DIRECTORY")
    parser.add_argument("--max-images", type=int, default=50, help="take at most this many, evenly spaced, of each set")
    parser.add_argument("--mode", choices=["accuracy", "rois", "oversize"], default="accuracy")
    arguments = parser.parse_args()

    segmenter = Segmenter.load(arguments.model, "openvino", threads=1)
    ablations_by_mode = {"rois": PRUNING_ABLATIONS, "oversize": LARGE_INSTANCE_ABLATIONS}
    ablations = ablations_by_mode.get(arguments.mode) or select_ablations(segmenter.spec)
    columns = {"Change": [BASELINE.name, *(ablation.name for ablation in ablations)]}
    for directory in arguments.sets:
        if arguments.mode == "oversize":
            paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
            selected_paths = subsample(paths, arguments.max_images)
            counts = count_oversize_detections(segmenter, selected_paths, ablations)
            columns[f"{directory} ({len(selected_paths)})"] = counts
            continue
        dataset = read_dataset(directory)
        if segmenter.spec.classifier_scale and dataset.classes != segmenter.classes:
            parser.error(f"{directory}: has the classes {dataset.classes}, but the model has {segmenter.classes}")
        samples = subsample(dataset.splits["val"], arguments.max_images)
        measure = count_head_rois if arguments.mode == "rois" else measure_accuracy
        columns[f"{directory.name} ({len(samples)})"] = measure(segmenter, samples, ablations)
    print(tabulate(columns, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
