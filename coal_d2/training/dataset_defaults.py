"""Fill the config keys that are left at `auto` from the data, the initial weights and the machine."""

import math
import random
from collections.abc import Collection

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from coal_d2.data.dataset import Dataset, Sample, compute_lump_sizes, has_one_class_per_image
from coal_d2.inference.backends.openvino_engine import has_native_bfloat16
from coal_d2.modeling.config_values import ConfigValues
from coal_d2.modeling.postprocess_config import build_preprocessing
from coal_d2.training.config.loader import SIZE_KEYS, is_semantic
from coal_d2.training.config.validation import validate_device
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.utils.cpu import get_cpu_count
from coal_d2.utils.errors import CoalError

# The logit that the box head's class adds to the classifier's.
_CLASS_VOTE = 0.3
# Images are upsampled until 95% of instances have this size in network pixels, by at most _MAX_SCALE.
_MIN_INSTANCE_SIZE = 14
_MAX_SCALE = 2.0
# Smaller images are upsampled towards INPUT.LUMP_SIZE, up to this many pixels.
_MAX_UPSAMPLED_PIXELS = 640 * 480
_MAX_ASPECT_RATIO = 8
_SIZE_DIVISIBILITY = 32
# The iteration count per labeled instance, and its bounds, for a narrow network or a GPU, and for a wide one on a CPU.
_FULL_SCHEDULE = (1.2, 1200, 6000)
_SHORT_SCHEDULE = (0.15, 150, 1000)
# A warm-up at `auto` takes at most this fraction of the run.
_MAX_WARMUP_FRACTION = 0.1


def fill_auto_keys(cfg: CfgNode, dataset: Dataset, initial_weights: InitialWeights | None) -> None:
    """Set each key in `cfg.FALLBACKS` that has a rule here, and then clear that list.

    Args:
        cfg: the result of `load_config`, which is modified in place.
        dataset: has a train split.
        initial_weights: supplies the settings that its tensors were trained with, such as the anchor sizes.
    """
    samples = dataset.splits["train"]
    if not any(sample.instances for sample in samples):
        raise CoalError(f"{dataset.source}: the train split has no labeled instance")
    if cfg.SEED < 0:
        cfg.SEED = comm.all_gather(random.randrange(2**31))[0]

    # Each rule may read the keys that the rules before it have set.
    fill_machine_keys(cfg)
    _set_auto_values(cfg, _derive_label_values(cfg, dataset))
    _set_auto_values(cfg, _derive_normalization(cfg))
    _set_auto_values(cfg, _derive_input_size(cfg, samples))
    if not is_semantic(cfg):
        _set_auto_values(cfg, _derive_detector_values(cfg, dataset))
    if initial_weights:
        _set_auto_values(cfg, initial_weights.get_inherited_values(cfg))
    is_widened = initial_weights is not None and initial_weights.requires_widening(cfg)
    is_resumed = bool(cfg.MODEL.PRETRAINED) and initial_weights is None
    if not is_resumed:
        cfg.SOLVER.NARROW_RUN.ENABLED &= is_widened and not cfg.MODEL.WEIGHTS and cfg.MODEL.DEVICE == "cpu"
    _set_auto_values(cfg, _derive_schedule(cfg, samples, is_widened))
    if "SOLVER.WARMUP_ITERS" in cfg.FALLBACKS:
        cfg.SOLVER.MAX_WARMUP_FRACTION = min(cfg.SOLVER.MAX_WARMUP_FRACTION, _MAX_WARMUP_FRACTION)
    cfg.FALLBACKS = []


def fill_machine_keys(cfg: CfgNode) -> None:
    """Set the device, mixed precision and the loader's worker count, where they are at `auto`."""
    _set_auto_values(cfg, {"MODEL.DEVICE": "cuda" if torch.cuda.is_available() else "cpu"})
    validate_device(cfg.MODEL.DEVICE)
    is_cpu = cfg.MODEL.DEVICE == "cpu"
    values = {
        # A CPU without native bfloat16 emulates it, which is far slower than float32.
        "SOLVER.AMP.ENABLED": not is_cpu or has_native_bfloat16(),
        "DATALOADER.NUM_WORKERS": get_cpu_count() // 4 if is_cpu else min(8, get_cpu_count() - 1),
    }
    _set_auto_values(cfg, values)


def adapt_heads_to_point_rend(cfg: CfgNode, user_keys: Collection[str]) -> None:
    """Let a PointRend mask head sample its own features, which Detectron2 takes from the box head's levels."""
    model = cfg.MODEL
    if is_semantic(cfg) or "PointRend" not in model.ROI_MASK_HEAD.NAME:
        return
    if "MODEL.ROI_MASK_HEAD.POOLER_TYPE" not in user_keys:
        model.ROI_MASK_HEAD.POOLER_TYPE = ""
    if "MODEL.ROI_HEADS.IN_FEATURES" not in user_keys:
        levels = {*model.ROI_HEADS.IN_FEATURES, *model.ROI_MASK_HEAD.IN_FEATURES, *model.POINT_HEAD.IN_FEATURES}
        model.ROI_HEADS.IN_FEATURES = sorted(levels)


def _set_auto_values(cfg: CfgNode, values: ConfigValues) -> None:
    for key, value in values.items():
        if key in cfg.FALLBACKS:
            cfg.merge_from_list([key, value])


def _derive_label_values(cfg: CfgNode, dataset: Dataset) -> ConfigValues:
    samples = dataset.splits["train"]
    class_count = len(dataset.classes)
    # An empty belt is a real case. The catalog has RLE masks, which Detectron2's mapper reads only as bitmasks.
    values: ConfigValues = {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False, "INPUT.MASK_FORMAT": "bitmask"}

    for head in ("SEM_SEG_HEAD" if is_semantic(cfg) else "ROI_HEADS", "POINT_HEAD"):
        if head in cfg.MODEL:
            key = f"MODEL.{head}.NUM_CLASSES"
            if key not in cfg.FALLBACKS and class_count != cfg.MODEL[head].NUM_CLASSES:
                raise CoalError(f"{key} {cfg.MODEL[head].NUM_CLASSES}: {dataset.source} has {class_count} classes")
            values[key] = class_count

    if is_semantic(cfg):
        values["INPUT.ENHANCE"] = class_count == 1
    elif cfg.MODEL.CLASSIFIER.AUTO and cfg.MODEL.META_ARCHITECTURE == "CoalRCNN":
        values["MODEL.CLASSIFIER.ENABLED"] = class_count > 1
        # If each image has one class, the box head would learn the illumination of each recording.
        if class_count > 1 and not has_one_class_per_image(samples):
            values["MODEL.TUNING.CLASS_VOTE"] = _CLASS_VOTE

    image_sizes = {(sample.width, sample.height) for sample in samples}
    if cfg.INPUT.BELT_OUTLINE and len(image_sizes) == 1:
        values["INPUT.OUTLINE_FRAME"] = list(image_sizes.pop())
    return values


def _derive_normalization(cfg: CfgNode) -> ConfigValues:
    channel_count = 1 if cfg.INPUT.ENHANCE else 3
    if "MODEL.PIXEL_MEAN" not in cfg.FALLBACKS and len(cfg.MODEL.PIXEL_MEAN) != channel_count:
        raise CoalError(f"MODEL.PIXEL_MEAN: must have {channel_count} values with INPUT.ENHANCE {cfg.INPUT.ENHANCE}")
    if channel_count == 3:
        return {}
    return {
        "MODEL.PIXEL_MEAN": [float(np.mean(cfg.MODEL.PIXEL_MEAN))],
        "MODEL.PIXEL_STD": [float(np.mean(cfg.MODEL.PIXEL_STD))],
    }


def _derive_input_size(cfg: CfgNode, samples: list[Sample]) -> ConfigValues:
    samples = [sample for sample in samples if sample.instances]
    median_short_side = float(np.median([min(sample.size) for sample in samples]))
    # Only this project's meta-architectures resize by INPUT.SCALE. Others rely on Detectron2's test loader.
    is_plain_model = cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
    if cfg.INPUT.SCALE and is_plain_model:
        return _make_fixed_side_values(round(cfg.INPUT.SCALE * median_short_side))
    if cfg.INPUT.SCALE:
        return _make_fixed_scale_values(cfg.INPUT.SCALE, median_short_side)

    explicit_keys = set(SIZE_KEYS) - set(cfg.FALLBACKS)
    if explicit_keys & {"INPUT.MIN_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST"}:
        side = cfg.INPUT.MIN_SIZE_TEST if "INPUT.MIN_SIZE_TEST" in explicit_keys else max(cfg.INPUT.MIN_SIZE_TRAIN)
        return {"INPUT.MIN_SIZE_TEST": side, "INPUT.MIN_SIZE_TRAIN": (side,), "INPUT.STOCK_RESIZE": True}

    scale = _choose_scale(samples, cfg.INPUT.LUMP_SIZE)
    if explicit_keys or is_plain_model or _has_several_resolutions(samples):
        return _make_fixed_side_values(_round_to_divisibility(scale * median_short_side))
    if scale != 1:  # round the resized width, so that no column is padding
        median_width = float(np.median([sample.width for sample in samples]))
        scale = _round_to_divisibility(scale * median_width) / median_width
    return _make_fixed_scale_values(scale, median_short_side)


def _choose_scale(samples: list[Sample], target_size: int) -> float:
    """Return the resize factor that brings the median instance to `target_size`, within the limits above."""
    sizes = compute_lump_sizes(samples)
    median_pixel_count = np.median([sample.width * sample.height for sample in samples])
    max_upsampling = max(1.0, math.sqrt(_MAX_UPSAMPLED_PIXELS / median_pixel_count))
    scale = min(max_upsampling, target_size / np.median(sizes))
    scale = max(scale, _MIN_INSTANCE_SIZE / np.percentile(sizes, 5))
    return float(min(scale, _MAX_SCALE))


def _has_several_resolutions(samples: list[Sample]) -> bool:
    """Return whether the images show one field of view at several resolutions, so instance size follows image size."""
    short_sides = np.array([min(sample.size) for sample in samples])
    log_sizes = np.log([np.median(compute_lump_sizes([sample])) for sample in samples])
    relative_size_deviation = np.std(log_sizes - np.log(short_sides))
    return bool(short_sides.max() > 1.5 * short_sides.min() and relative_size_deviation < 0.8 * np.std(log_sizes))


def _round_to_divisibility(length: float) -> int:
    return max(1, round(length / _SIZE_DIVISIBILITY)) * _SIZE_DIVISIBILITY


def _make_fixed_side_values(side: int) -> ConfigValues:
    return {
        "INPUT.MIN_SIZE_TRAIN": (side,),
        "INPUT.MAX_SIZE_TRAIN": _MAX_ASPECT_RATIO * side,
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.MAX_SIZE_TEST": _MAX_ASPECT_RATIO * side,
        "INPUT.STOCK_RESIZE": True,
    }


def _make_fixed_scale_values(scale: float, median_short_side: float) -> ConfigValues:
    side = max(1, round(scale * median_short_side))
    return {
        "INPUT.SCALE": scale,
        "INPUT.MIN_SIZE_TRAIN": (side,),
        "INPUT.MAX_SIZE_TRAIN": _MAX_ASPECT_RATIO * side,
        # Detectron2's test loaders then leave images unchanged, and the model resizes them.
        "INPUT.MIN_SIZE_TEST": 0,
    }


def _derive_detector_values(cfg: CfgNode, dataset: Dataset) -> ConfigValues:
    preprocessing = build_preprocessing(cfg)
    sizes = np.concatenate(
        [compute_lump_sizes([sample]) * preprocessing.get_scale(*sample.size) for sample in dataset.splits["train"]]
    )
    level_count = len(cfg.MODEL.RPN.IN_FEATURES)
    min_size, max_size = np.percentile(sizes, [10, 95])
    max_size = max(max_size, min_size * 1.6 ** (level_count - 1))
    anchor_sizes = [round(size) for size in np.geomspace(min_size, max_size, max(level_count, 3))]

    max_instance_count = max(len(sample.instances) for sample in dataset)
    # CoalRPN's cost follows the instance count, so its limits can allow for denser images than the data has.
    is_coal_rpn = cfg.MODEL.PROPOSAL_GENERATOR.NAME == "CoalRPN"
    max_detections = max(1000 if is_coal_rpn else 100, math.ceil(1.5 * max_instance_count / 100) * 100)
    max_proposals = max(1000, 3 * max_detections)
    return {
        "MODEL.ANCHOR_GENERATOR.SIZES": [[size] for size in anchor_sizes] if level_count >= 3 else [anchor_sizes],
        "TEST.DETECTIONS_PER_IMAGE": max_detections,
        "MODEL.RPN.POST_NMS_TOPK_TEST": max_proposals,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 4 * max_proposals if is_coal_rpn else max_proposals,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": max(1000, 3 * max_instance_count),
        "MODEL.RPN.PRE_NMS_TOPK_TRAIN": max(2000, 3 * max_instance_count),
    }


def _derive_schedule(cfg: CfgNode, samples: list[Sample], is_widened: bool) -> ConfigValues:
    instance_count = sum(len(sample.instances) for sample in samples)

    def compute_iterations(rate: float, minimum: int, maximum: int) -> int:
        return int(np.clip(rate * instance_count, minimum, maximum))

    schedule = _SHORT_SCHEDULE if is_widened and cfg.MODEL.DEVICE == "cpu" else _FULL_SCHEDULE
    return {
        "SOLVER.MAX_ITER": compute_iterations(*schedule),
        "SOLVER.NARROW_RUN.MAX_ITER": compute_iterations(*_FULL_SCHEDULE),
    }
