"""Generate pseudo-labels for an image from a segmenter's detections and SAM's masks."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.inference.segmenter import Segmenter
from coal_d2.labeling.sam_predictor import SamMask, SamPredictor
from coal_d2.labeling.tiling import EmbeddedTile, iter_embedded_tiles
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask, compute_mask_iou, crop_mask, find_contours, suppress_overlapping_masks

_MIN_DETECTION_SCORE = 0.2  # for a detection's box to be used as a prompt
_MIN_AREA = 60  # pixels

# Each candidate has a quality score in [0, 1]. A detection's is a weighted sum of its confidence and its SAM mask's
# quality. A candidate from a point prompt has only the latter.
_CONFIDENCE_WEIGHT = 0.45
_MASK_QUALITY_WEIGHT = 0.55
_POINT_MASK_QUALITY_WEIGHT = 0.85
_SATURATING_SCORE_RATIO = 1.4  # a detection has full confidence at this multiple of the segmenter's threshold
_MIN_AGREEMENT_IOU = 0.5  # for SAM's mask to replace the segmenter's
_MIN_INSTANCE_QUALITY = 0.5
_MIN_IGNORE_QUALITY = 0.3
_MIN_RESOLVED_QUALITY = 0.7  # no more points are sampled on a candidate of this quality

# The ranges over which the factors of the mask quality rise from 0 to 1.
_PREDICTED_IOU_RANGE = (0.6, 0.92)
_STABILITY_RANGE = (0.6, 0.9)
_SOLIDITY_RANGE = (0.7, 0.9)

# From coarse to fine: the points per side, and the fraction of the tile that is decoded around each point.
_POINT_GRIDS = ((3, 1.0), (8, 0.5), (26, 0.19))
_MAX_FACET_TO_WINDOW_RATIO = 0.3
_BORDER_TOLERANCE = 2  # pixels
_MAX_EMPTY_BELT_FRACTION = 0.5

_MAX_OVERLAP_RATIO = 0.3
_AREA_EXPONENT = 0.12  # ranks an entire lump above a part of it that has a similar quality


@dataclass(frozen=True)
class PseudoLabels:
    """The labels of one image.

    Attributes:
        lumps: the instances, whose scores are quality scores in [0, 1].
        ignore_masks: possible lumps, which are trained neither as instances nor as background.
    """

    lumps: Lumps
    ignore_masks: list[CroppedMask]

    @property
    def confidence(self) -> float:
        """The area-weighted mean quality of all masks, with ignore masks counted as 0. It is 1 if there are none."""
        areas = self.lumps.areas
        total_area = areas.sum() + sum(np.count_nonzero(crop.mask) for crop in self.ignore_masks)
        return float(areas @ self.lumps.scores / total_area) if total_area else 1.0


class _Candidate(NamedTuple):
    crop: CroppedMask
    quality: float
    class_id: int | None  # None for a mask from a point prompt


def generate_pseudo_labels(image: np.ndarray, segmenter: Segmenter, predictor: SamPredictor) -> PseudoLabels:
    """Refine the segmenter's detections with SAM, and add the lumps that SAM finds at a grid of points.

    Args:
        image: (H, W, 3) BGR.
        segmenter: provides the box prompts, the classes and the mask of the empty belt.
        predictor: SAM.
    """
    detections = segmenter(image, threshold=_MIN_DETECTION_SCORE)
    candidates: list[_Candidate] = []
    for tile in iter_embedded_tiles(image, detections.boxes, predictor):
        tile_detections = detections[tile.box_indices]
        sam_masks = tile.predict_from_boxes(tile_detections.boxes)
        rows = zip(sam_masks, tile_detections.crops, tile_detections.scores, tile_detections.classes)
        for sam_mask, crop, score, class_id in rows:
            candidates.append(_refine_detection(sam_mask, crop, score / segmenter.spec.threshold, class_id))
        candidates += _propose_from_point_grids(tile, detections, candidates)
    return _select_candidates(candidates, detections)


def _refine_detection(sam_mask: SamMask, detected_crop: CroppedMask, score_ratio: float, class_id: int) -> _Candidate:
    """Use SAM's mask only if it agrees with the detected one, because SAM returns a mask for any box.

    `score_ratio` is the detection's score divided by the segmenter's threshold.
    """
    quality = _CONFIDENCE_WEIGHT * min(score_ratio / _SATURATING_SCORE_RATIO, 1)
    if compute_mask_iou(sam_mask.crop, detected_crop) < _MIN_AGREEMENT_IOU:
        return _Candidate(detected_crop, quality, class_id)
    return _Candidate(sam_mask.crop, quality + _MASK_QUALITY_WEIGHT * _compute_mask_quality(sam_mask), class_id)


def _compute_mask_quality(sam_mask: SamMask) -> float:
    """Return a score in [0, 1] that is high if SAM is confident and the mask is nearly convex, like a single lump."""
    area = np.count_nonzero(sam_mask.crop.mask)
    if area < _MIN_AREA:
        return 0.0
    hull = cv2.convexHull(np.concatenate(find_contours(sam_mask.crop)))
    # The hull passes through pixel centers, so it omits a band of half a pixel along its perimeter.
    hull_area = cv2.contourArea(hull) + cv2.arcLength(hull, True) / 2
    iou_factor = np.interp(sam_mask.predicted_iou, _PREDICTED_IOU_RANGE, (0, 1))
    stability_factor = np.interp(sam_mask.stability, _STABILITY_RANGE, (0, 1))
    solidity_factor = np.interp(area / hull_area, _SOLIDITY_RANGE, (0, 1))
    return float(iou_factor * stability_factor * solidity_factor)


def _propose_from_point_grids(
    tile: EmbeddedTile, detections: Lumps, existing_candidates: list[_Candidate]
) -> list[_Candidate]:
    """Return candidates for the lumps that the segmenter missed, by prompting SAM with points on the material."""
    if detections.ground is None:
        empty_belt_mask = np.zeros(detections.image_size, bool)
    else:
        empty_belt_mask = detections.ground.compute_empty_belt_mask(detections.image_size)
    is_resolved = empty_belt_mask.copy()
    tile_size = tile.embedding.image_size
    _, finest_window_fraction = _POINT_GRIDS[-1]
    proposals: list[_Candidate] = []
    for points_per_side, window_fraction in _POINT_GRIDS:
        # A coarse grid samples small candidates again, because they may be facets of one large lump.
        max_facet_size = _MAX_FACET_TO_WINDOW_RATIO * (window_fraction - finest_window_fraction) * max(tile_size)
        for crop, quality, _ in [*existing_candidates, *proposals]:
            if quality > _MIN_RESOLVED_QUALITY and max(crop.mask.shape) > max_facet_size:
                is_resolved[crop.window] |= crop.mask

        points = _build_point_grid(points_per_side, tile_size)
        x, y = (points + tile.origin).astype(int).T
        for point_masks in tile.embedding.predict_from_points(points[~is_resolved[y, x]], window_fraction):
            for tile_mask in point_masks:
                if tile_mask.is_truncated:
                    continue
                sam_mask = tile_mask.translate(tile.origin)
                quality = _POINT_MASK_QUALITY_WEIGHT * _compute_mask_quality(sam_mask)
                if quality > _MIN_IGNORE_QUALITY and _is_plausible_lump(sam_mask.crop, tile.bounds, empty_belt_mask):
                    proposals.append(_Candidate(sam_mask.crop, quality, None))
    return proposals


def _build_point_grid(points_per_side: int, image_size: tuple[int, int]) -> np.ndarray:
    """Return the (N, 2) centers (x, y) of the cells of a regular grid, in pixels."""
    height, width = image_size
    fractions = (np.arange(points_per_side) + 0.5) / points_per_side
    return np.stack(np.meshgrid(fractions, fractions), axis=-1).reshape(-1, 2) * (width, height)


def _is_plausible_lump(crop: CroppedMask, tile_bounds: tuple[int, ...], empty_belt_mask: np.ndarray) -> bool:
    """Reject a mask that spans the tile, like a belt or a heap, that the tile truncates, or that is on empty belt."""
    height, width = empty_belt_mask.shape
    touches_border = np.abs(np.subtract(crop.box, tile_bounds)) <= _BORDER_TOLERANCE  # left, top, right, bottom
    is_inner_border = np.not_equal(tile_bounds, (0, 0, width, height))
    spans_tile = (touches_border[:2] & touches_border[2:]).any()
    is_truncated = (touches_border & is_inner_border).any()
    if spans_tile or is_truncated:
        return False
    return bool(empty_belt_mask[crop.window][crop.mask].mean() < _MAX_EMPTY_BELT_FRACTION)


def _select_candidates(candidates: list[_Candidate], detections: Lumps) -> PseudoLabels:
    """Make the candidates disjoint, and divide them into instances and ignore masks by their quality."""
    candidates = [candidate for candidate in candidates if candidate.quality >= _MIN_IGNORE_QUALITY]
    areas = np.array([np.count_nonzero(candidate.crop.mask) for candidate in candidates])
    qualities = np.array([candidate.quality for candidate in candidates])
    priorities = qualities * areas**_AREA_EXPONENT
    # Every instance precedes every ignore mask.
    order = np.lexsort((-priorities, qualities < _MIN_INSTANCE_QUALITY)).tolist()
    visible_masks = suppress_overlapping_masks(
        [candidate.crop for candidate in candidates],
        order,
        detections.image_size,
        max_overlap_ratio=_MAX_OVERLAP_RATIO,
        min_visible_area=_MIN_AREA,
    )

    crops = []
    class_ids = []
    scores = []
    ignore_masks = []
    for index, visible_mask in visible_masks.items():
        crop, quality, class_id = candidates[index]
        visible_crop = crop_mask(visible_mask, crop.x, crop.y)
        if quality < _MIN_INSTANCE_QUALITY:
            ignore_masks.append(visible_crop)
            continue
        crops.append(visible_crop)
        class_ids.append(_infer_class_id(visible_crop, detections) if class_id is None else class_id)
        scores.append(quality)
    lumps = Lumps.from_crops(detections.image_size, crops, class_ids, scores, detections.class_names)
    return PseudoLabels(lumps, ignore_masks)


def _infer_class_id(crop: CroppedMask, detections: Lumps) -> int:
    """Return the class of the detection with the highest IoU, or the most frequent class if none overlaps."""
    if len(detections.class_names) == 1 or len(detections) == 0:
        return 0
    ious = [compute_mask_iou(crop, detected_crop) for detected_crop in detections.crops]
    if max(ious) > 0:
        return int(detections.classes[np.argmax(ious)])
    return int(np.bincount(detections.classes).argmax())
