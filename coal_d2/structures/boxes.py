"""Overlap of axis-aligned XYXY boxes."""

from typing import Any


def compute_box_area(boxes: Any) -> Any:
    """Return the (...,) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_intersection(first: Any, second: Any) -> Any:
    """Return the intersection areas of two broadcastable (..., 4) NumPy arrays or tensors."""
    # `clip` is the elementwise minimum and maximum that NumPy and torch share.
    width = first[..., 2].clip(max=second[..., 2]) - first[..., 0].clip(min=second[..., 0])
    height = first[..., 3].clip(max=second[..., 3]) - first[..., 1].clip(min=second[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def compute_box_iou(first: Any, second: Any) -> Any:
    """Return the IoU of two broadcastable (..., 4) NumPy arrays or tensors.

    `compute_box_iou(first[:, None], second)` returns the (N, M) pairwise IoU of (N, 4) and (M, 4) boxes.
    """
    intersection = compute_box_intersection(first, second)
    union = compute_box_area(first) + compute_box_area(second) - intersection
    return intersection / union.clip(min=1e-6)
