"""The deployment backend: an engine runs the exported graphs, and the steps between them run in NumPy.

Coordinates never enter a graph, so an engine may compute in bfloat16 without losing their precision.
"""

import math
import threading
from typing import Any

import numpy as np

from coal_d2.checkpoint.bundle_manifest import DetectorSpec
from coal_d2.inference.backends.base import Engine
from coal_d2.inference.box_decoding import apply_nms, decode_box_predictions, generate_proposals
from coal_d2.processing import rescoring
from coal_d2.processing.backend import DetectionFilter, Detections, SemanticOutput
from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.roi_sampling import RoiSampler
from coal_d2.processing.tiling import run_tiled
from coal_d2.structures.boxes import compute_box_area

# Two estimates that skip the heads for boxes which will not pass the filter. docs/postprocessing.md has their gains.
MAX_BOX_GROWTH = 1.3  # the box head rarely enlarges a proposal by a larger factor
SIZE_PENALTY_PRUNING_FACTOR = (
    1.8  # mask quality and size penalty together nearly always exceed this many size penalties
)
_MAX_BATCH_SIZES = {"box": 256, "mask": 32, "small_mask": 96}  # in ROIs, so that memory is independent of their count

_Features = dict[int, Any]  # (h, w, C) engine arrays, by stride


class GraphBackend:
    """Implements `processing.backend.Backend` for one exported model. It is thread-safe."""

    def __init__(self, engine: Engine, detector: DetectorSpec | None) -> None:
        """
        Args:
            engine: runs the model's graphs.
            detector: None for a semantic model.
        """
        self.name = engine.name
        self.engine = engine
        self.detector = detector
        self._lock = threading.Lock()  # engines reuse their buffers, and one call already uses every core

    def copy_for_worker(self, worker_count: int) -> "GraphBackend":
        engine = self.engine.copy_for_worker(worker_count)
        return self if engine is None else GraphBackend(engine, self.detector)

    def predict_semantic(self, frame: np.ndarray, config: PostprocessConfig) -> SemanticOutput:
        def run_dense(tile: np.ndarray) -> list[np.ndarray]:
            outputs = self.engine.run("dense", tile[None])
            return [self.engine.to_numpy(output)[0].transpose(1, 2, 0) for output in outputs]

        with self._lock:
            outputs = run_tiled(run_dense, frame, config.max_tile_pixels)
            surface_logits = outputs[1].copy() if len(outputs) > 1 else None
            return SemanticOutput(outputs[0].transpose(2, 0, 1).copy(), surface_logits)

    def detect(
        self, frame: np.ndarray, size: tuple[int, int], detection_filter: DetectionFilter, config: PostprocessConfig
    ) -> Detections:
        detector = self.detector
        assert detector is not None
        min_score = max(detection_filter.min_score, detector.min_score)
        pruning_penalty = SIZE_PENALTY_PRUNING_FACTOR * detection_filter.size_penalty
        pruning_filter = detection_filter._replace(size_penalty=pruning_penalty)
        # A fused score is at most the square root of the objectness, so this drops nothing above `min_score`.
        min_objectness = max(detector.min_objectness, min_score**2) if config.enabled else detector.min_objectness

        with self._lock:
            logit_maps, delta_maps, features, surface_logits = self._run_trunk(detector, frame, config.max_tile_pixels)
            proposals, objectness = generate_proposals(detector, logit_maps, delta_maps, size, min_objectness)
            if config.enabled:
                is_viable = _find_viable_proposals(proposals, objectness, pruning_filter)
                proposals = proposals[is_viable]
                objectness = objectness[is_viable]
            if not len(proposals):
                return _make_empty_detections(surface_logits)

            logits, deltas = self._run_roi_head("box", detector.box_sampler, features, proposals)
            boxes, classes, scores = decode_box_predictions(detector, proposals, logits, deltas, size)
            if config.enabled:
                scores = rescoring.fuse_objectness(scores, objectness)
            keep = apply_nms(boxes, scores, detector.nms_threshold, min_score=min_score)[: detection_filter.max_count]
            keep = keep[pruning_filter.select_boxes(boxes[keep], scores[keep])]
            if not len(keep):
                return _make_empty_detections(surface_logits)
            class_masks = self._predict_masks(detector, features, boxes[keep])

        is_class_agnostic = class_masks.shape[1] == 1
        masks = class_masks[:, 0] if is_class_agnostic else class_masks[np.arange(len(keep)), classes[keep]]
        scores = rescoring.apply_mask_quality(scores[keep], masks) if config.enabled else scores[keep]
        return Detections(boxes[keep], classes[keep], scores, masks, surface_logits)

    def classify(self, patches: np.ndarray) -> np.ndarray:
        with self._lock:
            (logits,) = self.engine.run("classes", _pad_batch(patches, np.uint8))
            return self.engine.to_numpy(logits)[: len(patches)].copy()

    def _run_trunk(
        self, detector: DetectorSpec, frame: np.ndarray, max_tile_pixels: int
    ) -> tuple[list[np.ndarray], list[np.ndarray], _Features, np.ndarray | None]:
        """Return the RPN's logit maps and delta maps, the features to pool from, and any surface logits."""

        def run_dense(tile: np.ndarray) -> list[Any]:
            return [output[0] for output in self.engine.run("dense", tile[None])]

        outputs = run_tiled(run_dense, frame, max_tile_pixels, self.engine.allocate)
        level_count = len(detector.rpn_strides)
        rpn_maps = [self.engine.to_numpy(output) for output in outputs[: 2 * level_count]]
        features = dict(zip(detector.pooled_strides, outputs[2 * level_count :]))
        has_surface_head = len(outputs) > len(rpn_maps) + len(features)
        surface_logits = self.engine.to_numpy(outputs[-1]).copy() if has_surface_head else None
        return rpn_maps[:level_count], rpn_maps[level_count:], features, surface_logits

    def _predict_masks(self, detector: DetectorSpec, features: _Features, boxes: np.ndarray) -> np.ndarray:
        """Return (N, 1 or K, M, M) mask probabilities, each from the head for its box's size."""
        is_small = compute_box_area(boxes) < detector.small_box_size**2
        head_masks = []
        if not is_small.all():
            head_masks += self._run_roi_head("mask", detector.mask_sampler, features, boxes[~is_small])
        if is_small.any():
            assert detector.small_mask_sampler is not None
            head_masks += self._run_roi_head("small_mask", detector.small_mask_sampler, features, boxes[is_small])
        if len(head_masks) == 1:
            return head_masks[0]
        original_order = is_small.argsort(kind="stable").argsort()
        return np.concatenate(head_masks)[original_order]

    def _run_roi_head(self, name: str, sampler: RoiSampler, features: _Features, boxes: np.ndarray) -> list[np.ndarray]:
        """Pool features for (N, 4) boxes, and return the outputs of the graph `name`."""
        levels = [features[stride] for stride in sampler.strides]
        level_shapes = [level.shape[:2] for level in levels]
        table = self.engine.build_table(levels)
        batch_outputs = []
        for start in range(0, len(boxes), _MAX_BATCH_SIZES[name]):
            batch = boxes[start : start + _MAX_BATCH_SIZES[name]]
            padded_batch = _pad_batch(batch, np.float32)
            pooled = self.engine.pool(table, *sampler(padded_batch, level_shapes))
            rois = pooled.reshape(len(padded_batch), sampler.resolution, sampler.resolution, -1)
            outputs = self.engine.run(name, rois)
            batch_outputs.append([self.engine.to_numpy(output)[: len(batch)].copy() for output in outputs])
        if len(batch_outputs) == 1:
            return batch_outputs[0]
        return [np.concatenate(parts) for parts in zip(*batch_outputs)]


def _find_viable_proposals(
    proposals: np.ndarray, objectness: np.ndarray, detection_filter: DetectionFilter
) -> np.ndarray:
    """Return (N,) booleans: whether a proposal could pass the filter with a class probability of 1."""
    max_scores = rescoring.fuse_objectness(np.ones_like(objectness), objectness)
    return detection_filter._replace(excluded_boxes=None).select_boxes(MAX_BOX_GROWTH * proposals, max_scores)


def _pad_batch(batch: np.ndarray, dtype: type) -> np.ndarray:
    """Zero-pad axis 0 to one of four sizes for each power of 2, since engines build kernels for each new shape."""
    step = 2 ** max(1, (len(batch) - 1).bit_length() - 3)
    padded: np.ndarray = np.zeros((math.ceil(len(batch) / step) * step, *batch.shape[1:]), dtype)
    padded[: len(batch)] = batch
    return padded


def _make_empty_detections(surface_logits: np.ndarray | None) -> Detections:
    masks = np.zeros((0, 1, 1), np.float32)
    return Detections(np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0), masks, surface_logits)
