"""Estimation of the belt's shift between two frames from the boxes of its lumps.

Whole-image correlation locks onto the lighting and the belt's streaks, which do not move. Lumps do, all by the same
amount. Each pair of similar boxes votes for a shift, and the shift that explains the most boxes is selected.
All boxes are XYXY, in belt units.
"""

import math
from typing import NamedTuple

import numpy as np

from coal_d2.structures.boxes import compute_box_area

_MATCH_IOU = 0.6
_STRICT_MATCH_IOU = 0.75  # seldom reached by two different lumps
_CONTAINED_TIP_IOU = 0.42  # credited to a truncated box that lies entirely within the other box
_MAX_CANDIDATES = 6
# A hypothesis scores up to 1 for each matched box, and loses this much for each box that it should match but does not.
_UNMATCHED_PENALTY = 0.3
_MIN_SCORE = 0.3
_CONFIDENT_SCORE = 1.5
_PRIOR_MARGIN = 0.6  # by which a candidate must beat the expected shift, so that one chance match cannot
_MIN_UNCONSTRAINED_MATCHES = 4  # boxes that must agree on a shift that contradicts the belt's direction


class ShiftEstimate(NamedTuple):
    """The result of `BoxMatcher.estimate_shift`.

    Attributes:
        shift: (2,) shift from the previous frame to the current one.
        is_measured: whether the boxes confirm it.
        reidentified_count: the number of lumps that match closely in both frames.
    """

    shift: np.ndarray
    is_measured: bool
    reidentified_count: int


class _Hypothesis(NamedTuple):
    """How well a shift explains the boxes in the region that both frames show.

    Attributes:
        score: about the number of well-matched boxes, less a penalty for the unmatched ones.
        shift: (2,) the shift, refined by the matched boxes.
        expected_count: the number of lumps that should match.
        reidentified_count: the number of lumps that match closely.
    """

    score: float
    shift: np.ndarray
    expected_count: int
    reidentified_count: int


def shift_boxes(boxes: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Translate (..., 4) boxes by a (2,) shift."""
    return boxes + np.concatenate([shift, shift])


def compute_clipped_iou(
    first: np.ndarray,
    second: np.ndarray,
    min_corner: np.ndarray,
    max_corner: np.ndarray,
    is_truncated: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (N, M) pairwise IoU of boxes after clipping them to a window.

    Args:
        first: (N, 4) boxes.
        second: (M, 4) boxes.
        min_corner, max_corner: the window's corners, (2,), or (N, 2) for one window per box of `first`.
        is_truncated: (N, M) booleans for the pairs in which the image border truncates a box. The visible tip of a
            lump is narrower than the lump, so for these pairs containment counts as a moderate match.
    """
    # With x and y on the first axis, NumPy's inner loop is long, which is faster than `compute_box_iou`.
    window_min = min_corner.T.reshape(2, -1, 1)
    window_max = max_corner.T.reshape(2, -1, 1)
    first = first.T[..., None]
    second = second.T.copy()[:, None]
    first_min = np.maximum(first[:2], window_min)
    first_max = np.minimum(first[2:], window_max)
    second_min = np.maximum(second[:2], window_min)
    second_max = np.minimum(second[2:], window_max)

    intersection = _compute_area(np.minimum(first_max, second_max) - np.maximum(first_min, second_min))
    first_area = _compute_area(first_max - first_min)
    second_area = _compute_area(second_max - second_min)
    iou = intersection / (first_area + second_area - intersection + 1e-9)
    if is_truncated is None:
        return iou
    tip_iou = _CONTAINED_TIP_IOU * is_truncated * intersection / (np.minimum(first_area, second_area) + 1e-9)
    return np.maximum(iou, tip_iou)


def _compute_area(sides: np.ndarray) -> np.ndarray:
    """Return the areas for (2, ...) widths and heights, of which negative ones count as 0."""
    width, height = np.maximum(sides, 0)
    return width * height


def _get_score(hypothesis: _Hypothesis) -> float:
    return hypothesis.score


class BoxMatcher:
    """Finds the shift between the boxes of two frames.

    Args:
        previous_boxes: (N, 4) boxes of the earlier frame.
        boxes: (M, 4) boxes of the later frame.
        field_of_view: (4,) box of the region that the camera sees.
    """

    def __init__(self, previous_boxes: np.ndarray, boxes: np.ndarray, field_of_view: np.ndarray) -> None:
        self.previous_boxes = previous_boxes
        self.boxes = boxes
        self.field_of_view = field_of_view
        self._min_extent = float((field_of_view[2:] - field_of_view[:2]).min())

    def estimate_shift(
        self, expected_shift: np.ndarray, direction: np.ndarray | None, has_prior: bool
    ) -> ShiftEstimate:
        """Test the expected shift, and search for a better one if it explains too few boxes.

        Args:
            expected_shift: (2,) shift that the belt's velocity predicts.
            direction: (2,) unit vector of the belt's motion, if it is known.
            has_prior: whether `expected_shift` comes from a measured or nominal speed.
        """
        box_count = min(len(self.previous_boxes), len(self.boxes))
        if box_count == 0:
            return ShiftEstimate(expected_shift, False, 0)

        best = self._evaluate_shift(expected_shift)
        if best.score < max(_CONFIDENT_SCORE, 0.5 * best.expected_count):
            margin = _PRIOR_MARGIN if has_prior else 0.0
            candidates = map(self._evaluate_shift, self._propose_shifts(direction, math.hypot(*expected_shift)))
            best_candidate = max(candidates, key=_get_score, default=best)
            if best_candidate.score > max(best.score + margin, _MIN_SCORE):
                best = best_candidate

        if best.score < _CONFIDENT_SCORE and direction is not None and box_count >= _MIN_UNCONSTRAINED_MATCHES:
            for candidate in map(self._evaluate_shift, self._propose_shifts()):
                if candidate.score > max(best.score, _MIN_UNCONSTRAINED_MATCHES - 1):
                    best = candidate

        is_measured = best.score > _MIN_SCORE
        return ShiftEstimate(best.shift, is_measured, best.reidentified_count if is_measured else 0)

    def _evaluate_shift(self, shift: np.ndarray) -> _Hypothesis:
        shifted_boxes = shift_boxes(self.previous_boxes, shift)
        min_corner = self.field_of_view[:2] + np.maximum(shift, 0)
        max_corner = self.field_of_view[2:] + np.minimum(shift, 0)
        iou = compute_clipped_iou(shifted_boxes, self.boxes, min_corner, max_corner)
        matched_indices = iou.argmax(1)
        best_iou = iou.max(1)
        is_matched = best_iou > _MATCH_IOU

        # A box of either frame should have a match if most of it is in the region that both frames show.
        all_boxes = np.concatenate([shifted_boxes, self.boxes])
        clipped_sides = np.minimum(all_boxes[:, 2:], max_corner) - np.maximum(all_boxes[:, :2], min_corner)
        should_match = _compute_area(clipped_sides.T) > 0.5 * compute_box_area(all_boxes)
        is_unmatched = np.concatenate([best_iou, iou.max(0)]) <= _MATCH_IOU
        unmatched_count = np.count_nonzero(should_match & is_unmatched)
        score = float((best_iou[is_matched] ** 3).sum()) - _UNMATCHED_PENALTY * unmatched_count

        if is_matched.any():
            shift = self._refine_shift(self.previous_boxes[is_matched], self.boxes[matched_indices[is_matched]], shift)
        reidentified_count = np.count_nonzero((best_iou > _STRICT_MATCH_IOU) & should_match[: len(best_iou)])
        return _Hypothesis(score, shift, int(np.count_nonzero(should_match)) // 2, int(reidentified_count))

    def _refine_shift(self, previous_boxes: np.ndarray, boxes: np.ndarray, default: np.ndarray) -> np.ndarray:
        """Return the mean shift of the edges of matched boxes, without those that the image border truncates."""
        margin = 0.01 * self._min_extent
        is_valid = (np.abs(previous_boxes - self.field_of_view) > margin) & (
            np.abs(boxes - self.field_of_view) > margin
        )
        # Truncation along one axis also changes the lump's visible extent along the other.
        is_axis_valid = is_valid[:, :2] & is_valid[:, 2:]
        is_valid &= np.tile(is_axis_valid[:, ::-1], 2)
        edge_counts = is_valid.reshape(-1, 2).sum(0)
        total_shift = ((boxes - previous_boxes) * is_valid).reshape(-1, 2).sum(0)
        return np.where(edge_counts > 0, total_shift / np.maximum(edge_counts, 1), default)

    def _propose_shifts(self, direction: np.ndarray | None = None, expected_distance: float = 0.0) -> list[np.ndarray]:
        """Return the shifts with the most votes from the corners of boxes of similar width or height.

        With a `direction`, only shifts that are plausible for a belt moving that way are considered.
        """
        previous_sides = (self.previous_boxes[:, 2:] - self.previous_boxes[:, :2])[:, None]
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        is_side_similar = np.abs(previous_sides - sides) < 0.08 * previous_sides + 0.004 * self._min_extent
        is_pair_similar = is_side_similar.any(2)
        # Both corners of a pair vote, with four times the weight if both the width and the height are similar.
        shifts = (self.boxes - self.previous_boxes[:, None])[is_pair_similar].reshape(-1, 2)
        weights = np.repeat(1 + 3 * is_side_similar.all(2)[is_pair_similar], 2)

        if direction is not None:
            tolerance = 0.03 * self._min_extent
            longitudinal = shifts @ direction
            lateral = shifts @ (direction[::-1] * (1, -1))
            # A belt reverses at about its forward speed, or slower.
            max_reverse_distance = 4 * tolerance + 1.3 * expected_distance
            max_lateral = tolerance + 0.1 * np.abs(longitudinal)
            is_plausible = (longitudinal > -max_reverse_distance) & (np.abs(lateral) < max_lateral)
            shifts = shifts[is_plausible]
            weights = weights[is_plausible]

        bin_size = 0.015 * self._min_extent
        bin_keys = np.round(shifts / bin_size) @ (1, 1j)  # one complex number per 2D bin
        _, bin_indices = np.unique(bin_keys, return_inverse=True)
        top_bins = np.argsort(-np.bincount(bin_indices, weights))[:_MAX_CANDIDATES]
        return [shifts[bin_indices == bin_index].mean(0) for bin_index in top_bins]
