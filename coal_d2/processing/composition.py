"""Composition of a lump model with a second, ordinary model that detects foreign objects."""

from dataclasses import replace

import numpy as np

from coal_d2.processing.model_spec import ModelSpec
from coal_d2.processing.multiscale import select_top_scores
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask, compute_intersection_area

_BOX_MASK_FILL_RATIO = 0.9  # a mask that fills more of its box than this was learned from box labels


def compose_specs(lump_spec: ModelSpec, foreign_spec: ModelSpec) -> ModelSpec:
    """Return the description of the composed model: `lump_spec` with the foreign classes appended."""
    return replace(
        lump_spec,
        classes=lump_spec.classes + foreign_spec.classes,
        parameter_count=lump_spec.parameter_count + foreign_spec.parameter_count,
        foreign_classes=foreign_spec.classes,
        foreign_threshold=foreign_spec.threshold,
    )


def get_foreign_threshold(spec: ModelSpec, threshold: float) -> float:
    """Return the foreign object model's threshold: the stored one, unless `threshold` requests every detection."""
    return threshold if threshold <= spec.min_score else spec.foreign_threshold


def merge_foreign_objects(lumps: Lumps, foreign_objects: Lumps, spec: ModelSpec) -> Lumps:
    """Merge the results of the two models, by descending score.

    The lump model also detects a plank as a lump, so lumps that lie on a confident foreign object are dropped.

    Args:
        lumps: the lump model's result.
        foreign_objects: the foreign object model's result, with its own class indices.
        spec: the result of `compose_specs`.
    """
    object_crops = foreign_objects[foreign_objects.scores >= spec.foreign_threshold].crops
    if object_crops:
        is_covered = [any(_is_part_of(crop, object_crop) for object_crop in object_crops) for crop in lumps.crops]
        lumps = lumps[~np.array(is_covered, bool)]
    class_offset = len(spec.classes) - len(spec.foreign_classes)
    merged = lumps.concatenate([replace(foreign_objects, classes=foreign_objects.classes + class_offset)])
    merged = replace(merged, class_names=spec.classes, foreign_names=spec.foreign_classes)
    return select_top_scores(merged, threshold=0, max_count=None)


def _is_part_of(lump: CroppedMask, foreign_object: CroppedMask) -> bool:
    is_small = max(lump.mask.shape) < max(foreign_object.mask.shape) / 2
    if is_small and np.count_nonzero(foreign_object.mask) > _BOX_MASK_FILL_RATIO * foreign_object.mask.size:
        return False  # a box-shaped mask also covers the small lumps around the object
    return compute_intersection_area(lump, foreign_object) > int(np.count_nonzero(lump.mask)) / 2
