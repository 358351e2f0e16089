"""Translation between config keys and the preprocessing and postprocessing parameters."""

from detectron2.config import CfgNode

from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.preprocessing import Preprocessing

# `merge_from_file` ignores these, so that the config.yaml of an earlier run still loads.
REMOVED_CONFIG_KEYS = ("MODEL.TUNING.WHOLE_OVER_PART",)

# Maps each key of MODEL.TUNING to its field of PostprocessConfig.
_FIELD_NAMES = {
    "ENABLED": "enabled",
    "LARGE_FRAME": "min_multiscale_size",
    "LARGE_LUMP": "large_instance_size",
    "SHRINK": "downsample_factor",
    "TILE_PIXELS": "max_tile_pixels",
    "DUPLICATE_COVER": "duplicate_overlap_ratio",
    "DUPLICATE_FACTOR": "duplicate_score_decay",
    "RIM_DOUBT": "size_penalty",
    "LEAST_COARSE": "min_coarse_fraction",
    "CLASS_VOTE": "class_vote",
    "CORE_THRESHOLD": "marker_threshold",
    "SMALLEST_CORE": "min_marker_area",
    "WIDEST_RIM": "max_boundary_width",
}


def add_postprocess_config(cfg: CfgNode) -> None:
    """Add `MODEL.TUNING` and `MODEL.FOREIGN` to the root node `cfg`."""
    defaults = PostprocessConfig()
    cfg.MODEL.TUNING = CfgNode({key: getattr(defaults, name) for key, name in _FIELD_NAMES.items()})
    cfg.MODEL.FOREIGN = ""
    for key in REMOVED_CONFIG_KEYS:
        if key not in cfg.__dict__[CfgNode.DEPRECATED_KEYS]:  # yacs rejects a second registration
            cfg.register_deprecated_key(key)


def build_postprocess_config(cfg: CfgNode) -> PostprocessConfig:
    return PostprocessConfig(**{name: cfg.MODEL.TUNING[key] for key, name in _FIELD_NAMES.items()})


def build_preprocessing(cfg: CfgNode) -> Preprocessing:
    return Preprocessing(
        scale=cfg.INPUT.SCALE,
        short_side=cfg.INPUT.MIN_SIZE_TEST,
        long_side=cfg.INPUT.MAX_SIZE_TEST,
        enhance=cfg.INPUT.ENHANCE,
        roi_polygon=cfg.INPUT.BELT_OUTLINE,
        roi_frame_size=cfg.INPUT.OUTLINE_FRAME,
        use_detectron2_resize=cfg.INPUT.STOCK_RESIZE,
    )
