"""Proposal generation, box decoding and NMS in NumPy, equivalent to those of CoalRPN and CoalROIHeads."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from coal_d2.checkpoint.bundle_manifest import DetectorSpec

_SCALE_CLAMP = math.log(1000 / 16)  # Detectron2's bound on a box's size delta
_EPSILON = 1e-6


def generate_proposals(
    detector: DetectorSpec,
    logit_maps: Sequence[np.ndarray],
    delta_maps: Sequence[np.ndarray],
    image_size: tuple[int, int],
    min_objectness: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Decode the RPN's outputs. Only anchors at a local maximum of at least `min_objectness` are constructed.

    Args:
        detector: the anchors and thresholds.
        logit_maps: (h, w, A) objectness logits of each level.
        delta_maps: (h, w, 4 * A) box deltas of each level.
        image_size: the (height, width) to clip to.
        min_objectness: a probability.

    Returns:
        (N, 4) XYXY boxes and (N,) objectness probabilities, by descending objectness.
    """
    min_objectness = min(max(min_objectness, _EPSILON), 1 - _EPSILON)
    min_logit = math.log(min_objectness / (1 - min_objectness))
    level_peaks = []
    for stride, cell_anchors, logits, deltas in zip(
        detector.rpn_strides, detector.cell_anchors, logit_maps, delta_maps
    ):
        local_maxima = cv2.dilate(logits, None).reshape(logits.shape)
        indices = np.flatnonzero(logits >= np.maximum(local_maxima, min_logit))
        if not len(indices):
            continue
        y, x, anchor_indices = np.unravel_index(indices, logits.shape)
        peaks = np.empty((len(indices), 9), np.float32)  # logit, anchor center (2), anchor size (2), deltas (4)
        peaks[:, 0] = logits.take(indices)
        peaks[:, 1] = (x + detector.anchor_offset) * stride
        peaks[:, 2] = (y + detector.anchor_offset) * stride
        peaks[:, 3:5] = 2 * np.array(cell_anchors)[anchor_indices, 2:]
        peaks[:, 5:] = deltas.reshape(-1, 4)[indices]
        level_peaks.append(peaks)
    if not level_peaks:
        return np.zeros((0, 4), np.float32), np.zeros(0, np.float32)

    peaks = np.concatenate(level_peaks)
    boxes = apply_deltas(peaks[:, 1:3], peaks[:, 3:5], peaks[:, 5:], detector.rpn_box_weights, image_size)
    objectness = 1 / (1 + np.exp(-peaks[:, 0]))
    keep = apply_nms(boxes, objectness, detector.proposal_nms_threshold, min_size=detector.min_box_size)
    return boxes[keep], objectness[keep]


def decode_box_predictions(
    detector: DetectorSpec, proposals: np.ndarray, logits: np.ndarray, deltas: np.ndarray, image_size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the box head's outputs.

    Args:
        detector: the regression weights.
        proposals: (N, 4) XYXY.
        logits: (N, K + 1), with the background last.
        deltas: (N, 4) or (N, 4 * K).
        image_size: the (height, width) to clip to.

    Returns:
        For each proposal's most probable class: (N, 4) boxes, (N,) class indices and (N,) probabilities.
    """
    rows = np.arange(len(logits))
    classes = logits[:, :-1].argmax(axis=1)
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = exponentials[rows, classes] / exponentials.sum(axis=1)
    if deltas.shape[1] > 4:
        deltas = deltas.reshape(len(rows), -1, 4)[rows, classes]
    sizes = proposals[:, 2:] - proposals[:, :2]
    boxes = apply_deltas(proposals[:, :2] + sizes / 2, sizes, deltas, detector.box_weights, image_size)
    return boxes, classes, probabilities


def apply_deltas(
    centers: np.ndarray, sizes: np.ndarray, deltas: np.ndarray, weights: Sequence[float], image_size: tuple[int, int]
) -> np.ndarray:
    """Apply (N, 4) deltas to boxes with (N, 2) centers and sizes. Returns XYXY boxes clipped to the image."""
    deltas = deltas / np.array(weights, np.float32)
    centers = centers + deltas[:, :2] * sizes
    half_sizes = np.exp(np.minimum(deltas[:, 2:], _SCALE_CLAMP)) * sizes / 2
    boxes = np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)
    height, width = image_size
    return np.minimum(np.maximum(boxes, 0), np.array([width, height, width, height], np.float32))


def apply_nms(
    boxes: np.ndarray, scores: np.ndarray, iou_threshold: float, *, min_score: float = 0, min_size: float = 0
) -> np.ndarray:
    """Return the indices that NMS keeps, by descending score, among boxes above `min_score` and `min_size`."""
    sides = boxes[:, 2:] - boxes[:, :2]
    order = np.flatnonzero((scores > min_score) & (sides[:, 0] > min_size) & (sides[:, 1] > min_size))
    order = order[np.argsort(-scores[order], kind="stable")]
    keep = [True] * len(order)
    for higher_rank, lower_rank in _find_overlapping_pairs(boxes[order], iou_threshold).tolist():
        if keep[higher_rank]:
            keep[lower_rank] = False
    return order[keep]


def _find_overlapping_pairs(boxes: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the (K, 2) index pairs (i < j, sorted by i) of boxes whose IoU exceeds `iou_threshold`.

    A sweep along x compares only boxes whose left edges are close. OpenCV's NMS compares all pairs, which for
    thousands of boxes is slower than the network.
    """
    x_order = np.argsort(boxes[:, 0])
    x0, y0, x1, y1 = boxes[x_order].T.copy()
    areas = (x1 - x0) * (y1 - y0)
    positions = np.arange(len(boxes))
    sweep_ends = np.searchsorted(x0, x1 - iou_threshold * (x1 - x0), "right")
    pair_counts = np.maximum(sweep_ends - positions - 1, 0)
    left = positions.repeat(pair_counts)
    right = np.arange(pair_counts.sum()) + (sweep_ends - pair_counts.cumsum()).repeat(pair_counts)

    # This is the hot path, so it uses the sort order and avoids the clipping and division of `compute_box_iou`.
    widths = np.minimum(x1[left], x1[right]) - x0[right]
    heights = np.minimum(y1[left], y1[right]) - np.maximum(y0[left], y0[right])
    overlaps = widths * heights * (1 + iou_threshold) > iou_threshold * (areas[left] + areas[right])
    pairs = np.sort(x_order[np.stack([left[overlaps], right[overlaps]], axis=1)], axis=1)
    return pairs[np.argsort(pairs[:, 0])]
