"""Multiscale inference: from an image and a backend to scored instances.

`Segmenter` and the Detectron2 meta-architectures both call `predict_multiscale`, so their results agree.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.processing import rescoring
from coal_d2.processing.backend import SAME_BOX_TOLERANCE, Backend, DetectionFilter
from coal_d2.processing.classifier_patches import extract_classifier_patches, prepare_classifier_image
from coal_d2.processing.model_spec import ModelSpec, PostprocessConfig
from coal_d2.processing.preprocessing import PAD_VALUE, rasterize_polygon
from coal_d2.processing.watershed import extract_instances
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import paste_mask
from coal_d2.structures.surface import FINES_WIDTH, SURFACE_STRIDE, SurfaceMap
from coal_d2.utils.limits import check_pixels

MAX_FRAME_SPAN = 0.97  # the fraction of the frame's width or height that an instance of a coarse pass may span
MIN_EXCLUSION_SCORE = 0.5  # a coarser pass skips the boxes that the previous pass detected with this score
SURFACE_CHECK_FRACTION = 2 / 3  # of `large_instance_size`: the first pass's surface penalty applies above this size
_CLASSIFIER_BATCH_SIZE = 32


class Prediction(NamedTuple):
    """The instances of one image, and for a semantic model its (K + 2, h, w) probabilities at network resolution."""

    lumps: Lumps
    probabilities: np.ndarray | None = None


class _ScaledFrame(NamedTuple):
    """The network input of one pass.

    Attributes:
        pixels: (H, W, C) uint8, preprocessed and padded.
        size: (height, width) without padding.
        scale: the resize factor from the image.
        roi_polygon: the belt's vertices in image pixels, or empty.
    """

    pixels: np.ndarray
    size: tuple[int, int]
    scale: float
    roi_polygon: Sequence[Sequence[float]]


def predict_multiscale(
    backend: Backend,
    spec: ModelSpec,
    image: np.ndarray,
    threshold: float,
    max_count: int | None,
    output_size: tuple[int, int] | None = None,
) -> Prediction:
    """Segment an image at the model's scale, then at coarser scales for instances that exceed the receptive field.

    Args:
        backend: runs the network.
        spec: the model's description. If its postprocessing is disabled, there is one pass and no rescoring.
        image: (H, W, 3) uint8 BGR.
        threshold: the minimum score.
        max_count: the maximum number of instances, or None for no limit.
        output_size: the (height, width) of the result, by default that of `image`.

    Returns:
        The instances by descending score, and the first pass's probabilities.
    """
    config = spec.postprocess_config
    output_size = output_size or (image.shape[0], image.shape[1])
    frame = _prepare_frame(spec, image, spec.preprocessing.get_scale(*image.shape[:2]))
    detection_filter = DetectionFilter(threshold, max_count, size_penalty=config.size_penalty if config.enabled else 0)
    lumps, probabilities = _run_pass(backend, spec, frame, detection_filter, output_size)

    if config.enabled:
        lumps = _rescore_and_add_coarse_passes(backend, spec, image, frame, lumps, detection_filter)
    if spec.classifier_scale:
        lumps = _classify_instances(backend, spec, image, select_top_scores(lumps, threshold, max_count))
    return Prediction(select_top_scores(lumps, threshold, max_count), probabilities)


def select_top_scores(lumps: Lumps, threshold: float, max_count: int | None) -> Lumps:
    """Return at most `max_count` instances with a score of at least `threshold`, by descending score."""
    order = np.argsort(-lumps.scores, kind="stable")
    order = order[lumps.scores[order] >= threshold]
    return lumps[order[:max_count]]


def drop_frame_spanning_instances(lumps: Lumps) -> Lumps:
    """Drop the instances that reach two opposite edges: at a coarse scale, the belt or its load resembles one lump."""
    frame_sides = np.array(lumps.image_size[::-1])
    box_sides = lumps.boxes[:, 2:] - lumps.boxes[:, :2]
    return lumps[(box_sides <= MAX_FRAME_SPAN * frame_sides).all(axis=1)]


def _rescore_and_add_coarse_passes(
    backend: Backend,
    spec: ModelSpec,
    image: np.ndarray,
    frame: _ScaledFrame,
    lumps: Lumps,
    detection_filter: DetectionFilter,
) -> Lumps:
    """Extend the result `lumps` of the first pass on `frame` with passes at successively coarser scales."""
    config = spec.postprocess_config
    output_size = lumps.image_size
    image_to_output = image.shape[1] / output_size[1]
    min_checked_size = SURFACE_CHECK_FRACTION * config.large_instance_size
    lumps = _apply_penalties(lumps, lumps.ground, frame.scale * image_to_output, min_checked_size, config)

    min_side = config.large_instance_size // config.downsample_factor
    coarse_results = []
    finer_lumps = lumps
    while min(frame.size) >= config.min_multiscale_size:
        frame = _prepare_frame(spec, image, frame.scale / config.downsample_factor)
        excluded_boxes = _get_confident_boxes(finer_lumps, frame, min_side)
        coarse_filter = detection_filter._replace(min_side=min_side, excluded_boxes=excluded_boxes)
        coarse_lumps = _run_pass(backend, spec, frame, coarse_filter, output_size).lumps
        # The finer pass's surface map is the more reliable one, and it still resolves these instances' boundaries.
        finer_lumps = _apply_penalties(coarse_lumps, finer_lumps.ground, frame.scale * image_to_output, 0, config)
        coarse_results.append(drop_frame_spanning_instances(finer_lumps))
    lumps = lumps.concatenate(coarse_results)

    can_overlap = bool(coarse_results) or not spec.is_semantic  # the basins of one watershed are disjoint
    if not spec.has_masks or not can_overlap:
        return lumps
    return rescoring.decay_duplicate_scores(
        lumps, max_overlap_ratio=config.duplicate_overlap_ratio, score_decay=config.duplicate_score_decay
    )


def _prepare_frame(spec: ModelSpec, image: np.ndarray, scale: float) -> _ScaledFrame:
    check_pixels("the resized image", round(image.shape[1] * scale), round(image.shape[0] * scale))
    pixels = spec.preprocessing(image, scale)
    height, width, channel_count = pixels.shape
    pad_bottom = -height % spec.size_divisibility
    pad_right = -width % spec.size_divisibility
    if pad_bottom or pad_right:
        pixels = cv2.copyMakeBorder(pixels, 0, pad_bottom, 0, pad_right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)
    # OpenCV drops a channel axis of length 1.
    pixels = np.ascontiguousarray(pixels).reshape(height + pad_bottom, width + pad_right, channel_count)
    return _ScaledFrame(pixels, (height, width), scale, spec.preprocessing.get_roi_polygon(*image.shape[:2]))


def _run_pass(
    backend: Backend,
    spec: ModelSpec,
    frame: _ScaledFrame,
    detection_filter: DetectionFilter,
    output_size: tuple[int, int],
) -> Prediction:
    if spec.is_semantic:
        return _run_semantic_pass(backend, spec, frame, detection_filter.min_side, output_size)
    return _run_detector_pass(backend, spec, frame, detection_filter, output_size)


def _run_semantic_pass(
    backend: Backend, spec: ModelSpec, frame: _ScaledFrame, min_side: int, output_size: tuple[int, int]
) -> Prediction:
    probabilities, surface_logits = backend.predict_semantic(frame.pixels, spec.postprocess_config)
    height, width = frame.size
    probabilities = probabilities[:, :height, :width]
    if frame.roi_polygon:
        background = probabilities[-2]
        background[~rasterize_polygon(frame.roi_polygon, frame.size, frame.scale)] = 1
    lumps = extract_instances(probabilities, output_size, spec.classes, spec.postprocess_config, min_side)
    return Prediction(replace(lumps, ground=_build_surface_map(surface_logits, frame)), probabilities)


def _run_detector_pass(
    backend: Backend,
    spec: ModelSpec,
    frame: _ScaledFrame,
    detection_filter: DetectionFilter,
    output_size: tuple[int, int],
) -> Prediction:
    detections = backend.detect(frame.pixels, frame.size, detection_filter, spec.postprocess_config)
    indices = np.flatnonzero(detection_filter.select_boxes(detections.boxes, detections.scores))
    boxes = detections.boxes[indices] * _get_box_scale(frame, output_size)
    crops = [paste_mask(detections.masks[index], box, output_size) for index, box in zip(indices, boxes.tolist())]
    lumps = Lumps.from_crops(output_size, crops, detections.classes[indices], detections.scores[indices], spec.classes)
    return Prediction(replace(lumps, ground=_build_surface_map(detections.surface_logits, frame)))


def _get_box_scale(frame: _ScaledFrame, output_size: tuple[int, int]) -> list[float]:
    """Return the factors that convert an XYXY box from network pixels to output pixels."""
    return [output_size[1] / frame.size[1], output_size[0] / frame.size[0]] * 2


def _get_confident_boxes(finer_lumps: Lumps, frame: _ScaledFrame, min_side: int) -> np.ndarray | None:
    """Return the confident boxes of the previous pass that this pass could detect again, in `frame`'s pixels."""
    if not len(finer_lumps):
        return None
    boxes = finer_lumps.boxes[finer_lumps.scores >= MIN_EXCLUSION_SCORE]
    boxes = boxes / _get_box_scale(frame, finer_lumps.image_size)
    longer_sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    return boxes[longer_sides >= (1 - 2 * SAME_BOX_TOLERANCE) * min_side]


def _build_surface_map(logits: np.ndarray | None, frame: _ScaledFrame) -> SurfaceMap | None:
    if logits is None:
        return None
    row_count, column_count = (max(1, round(side / SURFACE_STRIDE)) for side in frame.size)
    logits = logits[:row_count, :column_count].transpose(2, 0, 1)
    load, fines = 0.5 + 0.5 * np.tanh(0.5 * logits)  # a sigmoid that cannot overflow
    if frame.roi_polygon:  # the head is not supervised outside the region of interest
        load *= rasterize_polygon(frame.roi_polygon, (row_count, column_count), frame.scale / SURFACE_STRIDE)
    return SurfaceMap(load, fines, FINES_WIDTH / frame.scale)


def _apply_penalties(
    lumps: Lumps, surface_map: SurfaceMap | None, scale: float, min_checked_size: float, config: PostprocessConfig
) -> Lumps:
    """Apply the size and surface penalties to the result of one pass.

    Args:
        scale: network pixels per pixel of `lumps`.
        min_checked_size: the surface penalty applies to instances above this size, in network pixels.
    """
    sizes = np.sqrt(lumps.areas) * scale
    if config.size_penalty:
        lumps = replace(lumps, scores=rescoring.apply_size_penalty(lumps.scores, sizes, config.size_penalty))
    if config.min_coarse_fraction and surface_map is not None:
        large_indices = np.flatnonzero(sizes > min_checked_size)
        lumps = rescoring.apply_surface_penalty(lumps, surface_map, large_indices, config.min_coarse_fraction)
    return lumps


def _classify_instances(backend: Backend, spec: ModelSpec, image: np.ndarray, lumps: Lumps) -> Lumps:
    """Replace each instance's class with the classifier's."""
    if not len(lumps):
        return lumps
    image, zoom = prepare_classifier_image(image, lumps.image_size, spec.preprocessing, spec.classifier_scale)
    crops = lumps.crops
    batch_logits = []
    for start in range(0, len(crops), _CLASSIFIER_BATCH_SIZE):
        patches = extract_classifier_patches(image, crops[start : start + _CLASSIFIER_BATCH_SIZE], zoom)
        batch_logits.append(backend.classify(patches))
    config = spec.postprocess_config
    logits = rescoring.add_class_vote(np.concatenate(batch_logits), lumps.classes, config.class_vote)
    scores = rescoring.apply_class_confidence(lumps.scores, logits) if config.enabled else lumps.scores
    return replace(lumps, classes=logits.argmax(axis=1), scores=scores)
