"""Marker-based watershed: training targets for a semantic model, and instances from its output."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from coal_d2.processing import rescoring
from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask, paste_mask, split_id_map

IGNORED_LABEL = 255
_BOUNDARY_RADIUS_FRACTION = 0.3  # boundary width relative to the instance's inscribed radius
_MIN_BOUNDARY_DEPTH = 0.9  # just under the 3x3 distance transform's value one pixel inside an instance
_MAX_DEPTH = 1000  # the distance transform is unbounded in an image with no boundary


def build_semantic_targets(
    id_map: np.ndarray,
    classes: Sequence[int] | np.ndarray,
    background_label: int,
    postprocess_config: PostprocessConfig,
) -> tuple[np.ndarray, np.ndarray]:
    """Convert an instance id map to a semantic model's training targets.

    Args:
        id_map: (H, W) uint16. 0 is background, `i + 1` is instance `i`, and ids above `len(classes)` are ignored.
        classes: (N,) class index of each instance.
        background_label: the label of background pixels, which is the number of classes.
        postprocess_config: sets the maximum boundary width.

    Returns:
        (H, W) uint8 class labels and (H, W) uint8 markers (1 inside a marker, else 0). Both are `IGNORED_LABEL`
        at ignored ids.
    """
    instance_count = len(classes)
    label_of_id = np.full(max(int(id_map.max()), instance_count) + 1, IGNORED_LABEL, np.uint8)
    label_of_id[0] = background_label
    label_of_id[1 : instance_count + 1] = classes
    markers = compute_markers(id_map, postprocess_config).view(np.uint8)
    markers[id_map > instance_count] = IGNORED_LABEL
    return label_of_id[id_map], markers


def compute_markers(id_map: np.ndarray, postprocess_config: PostprocessConfig) -> np.ndarray:
    """Erode each instance by its boundary width, so that the markers of touching instances are disjoint.

    Args:
        id_map: (H, W) uint16 instance ids. Id 0 is background and has no marker.
        postprocess_config: sets the maximum boundary width.

    Returns:
        (H, W) bool.
    """
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    interior = cv2.morphologyEx(id_map, cv2.MORPH_GRADIENT, cross) == 0
    depth = np.minimum(cv2.distanceTransform(interior.view(np.uint8), cv2.DIST_L2, 3), _MAX_DEPTH)
    inscribed_radius = np.zeros(int(id_map.max()) + 1, np.float32)
    np.maximum.at(inscribed_radius, id_map.ravel(), depth.ravel())
    max_depth = postprocess_config.max_boundary_width - 1
    min_marker_depth = np.clip(_BOUNDARY_RADIUS_FRACTION * inscribed_radius, _MIN_BOUNDARY_DEPTH, max_depth)
    return (depth >= min_marker_depth[id_map]) & (id_map > 0)


def extract_instances(
    probabilities: np.ndarray,
    image_size: tuple[int, int],
    class_names: Sequence[str],
    postprocess_config: PostprocessConfig,
    min_side: int = 0,
) -> Lumps:
    """Grow each predicted marker to the background or to its neighbors: a watershed of the distance to markers.

    An instance's class is the one with the highest mean probability over its mask. Its score is that mean, times
    `rescoring.compute_marker_confidence` if `postprocess_config.enabled`.

    Args:
        probabilities: (K + 2, h, w): K classes, background and marker.
        image_size: the (height, width) of the result.
        class_names: the K class names.
        postprocess_config: the marker thresholds.
        min_side: if positive, only instances with a side of at least this many pixels of `probabilities` are
            returned, without a class map.

    Returns:
        The instances, by descending score.
    """
    class_probabilities = probabilities[:-2]
    background = probabilities[-2]
    marker_probabilities = probabilities[-1]
    foreground = background < 0.5
    markers = foreground & (marker_probabilities > postprocess_config.marker_threshold)
    id_map = _grow_markers(markers, foreground, postprocess_config)

    crops = []
    classes = []
    scores = []
    for instance_id, crop in split_id_map(id_map).items():
        if max(crop.mask.shape) < min_side:
            continue
        class_scores = np.array([channel[crop.window][crop.mask].mean() for channel in class_probabilities])
        score = float(class_scores.max())
        if postprocess_config.enabled:
            score *= rescoring.compute_marker_confidence(marker_probabilities[crop.window][crop.mask])
        if id_map.shape != image_size:
            crop = _resize_instance(instance_id, crop, id_map, background, image_size)
        crops.append(crop)
        classes.append(int(class_scores.argmax()))
        scores.append(score)

    lumps = Lumps.from_crops(image_size, crops, classes, scores, class_names)
    class_map = None if min_side else _build_class_map(class_probabilities, background, image_size)
    return replace(lumps[np.argsort(-lumps.scores)], class_map=class_map)


def _grow_markers(markers: np.ndarray, foreground: np.ndarray, postprocess_config: PostprocessConfig) -> np.ndarray:
    """Assign each foreground pixel the id of the nearest marker that is large enough and near enough, else 0."""
    component_count, components = cv2.connectedComponents(markers.view(np.uint8))
    is_valid = np.bincount(components[markers], minlength=component_count) >= postprocess_config.min_marker_area
    if not is_valid.any():
        return np.zeros_like(components)
    outside_markers = (~is_valid).view(np.uint8).take(components)
    distances, id_map = cv2.distanceTransformWithLabels(outside_markers, cv2.DIST_L2, 5)
    id_map *= foreground & (distances <= 2 * postprocess_config.max_boundary_width)
    return id_map


def _resize_instance(
    instance_id: int, crop: CroppedMask, id_map: np.ndarray, background: np.ndarray, image_size: tuple[int, int]
) -> CroppedMask:
    """Resize an instance's probabilities, rather than its binary mask, which keeps the contour smooth."""
    height, width = id_map.shape
    x0, y0, x1, y1 = crop.box
    padded_box = max(x0 - 1, 0), max(y0 - 1, 0), min(x1 + 1, width), min(y1 + 1, height)
    window = np.s_[padded_box[1] : padded_box[3], padded_box[0] : padded_box[2]]
    is_instance_or_background = (id_map[window] == instance_id) | (background[window] >= 0.5)
    soft_mask = (1 - background[window]) * is_instance_or_background
    box_scale = np.array([image_size[1] / width, image_size[0] / height] * 2)
    return paste_mask(soft_mask, padded_box * box_scale, image_size)


def _build_class_map(
    class_probabilities: np.ndarray, background: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray:
    """Return the (H, W) per-pixel argmax, which unlike instance classes shows a band of gangue in a lump of coal."""
    output_size = image_size[::-1]
    class_count = len(class_probabilities)
    class_map = np.zeros(image_size, np.uint8)
    if class_count > 1:
        max_probabilities = cv2.resize(class_probabilities[0], output_size)
        for class_id in range(1, class_count):
            channel = cv2.resize(class_probabilities[class_id], output_size)
            np.putmask(class_map, channel > max_probabilities, class_id)
            np.maximum(max_probabilities, channel, out=max_probabilities)
    np.putmask(class_map, cv2.resize(background, output_size) >= 0.5, class_count)
    return class_map
