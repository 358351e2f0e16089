"""Upgrades of stored formats. This is the only module that knows about earlier format versions.

Each function takes parsed content of any released version and returns it in the current layout. Nothing here imports
torch, since bundles are read without it.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coal_d2.io.files import read_yaml, validate_format_version
from coal_d2.utils.errors import CoalError

JsonObject = dict[str, Any]

MODEL_FORMAT_VERSION = 5
BUNDLE_FORMAT_VERSION = 5
CHECKPOINT_VERSION = 3
RUN_CONFIG_VERSION = 3

_DETECTRON2_DEFAULT_CLASS_COUNT = 80
_REMOVED_CONFIG_KEYS = ("MODEL.TUNING.WHOLE_OVER_PART",)
_V1_CONFIG_DEFAULTS = {"MODEL.MFCCM.CONTRAST_STEM": True, "MODEL.DIRUNET.CONTRAST_STEM": True}

# Field names up to bundle version 4, mapped to the current ones. None marks a field that no longer exists.
_SPEC_FIELDS = {
    "semantic": "is_semantic",
    "outlines": "has_masks",
    "tuning": "postprocess_config",
    "parameters": "parameter_count",
    "confusion": "confusion_matrix",
    "foreign": None,
}
_PREPROCESSING_FIELDS = {
    "belt_outline": "roi_polygon",
    "outline_frame": "roi_frame_size",
    "stock_resize": "use_detectron2_resize",
}
_POSTPROCESS_FIELDS: dict[str, str | None] = {
    "large_frame": "min_multiscale_size",
    "large_lump": "large_instance_size",
    "shrink": "downsample_factor",
    "tile_pixels": "max_tile_pixels",
    "duplicate_cover": "duplicate_overlap_ratio",
    "duplicate_factor": "duplicate_score_decay",
    "whole_over_part": None,
    "rim_doubt": "size_penalty",
    "least_coarse": "min_coarse_fraction",
    "core_threshold": "marker_threshold",
    "smallest_core": "min_marker_area",
    "widest_rim": "max_boundary_width",
}
_DETECTOR_FIELDS = {
    "proposal_nms": "proposal_nms_threshold",
    "nms": "nms_threshold",
    "small_box": "small_box_size",
    "small_sampler": "small_mask_sampler",
    "max_candidates": None,
    "max_proposals": None,
    "max_detections": None,
}
_SAMPLER_FIELDS = {"samples": "sampling_ratio"}


def migrate_config_values(values: Mapping[str, Any]) -> JsonObject:
    """Upgrade the flat config of a model file, or of a run's complete config.yaml."""
    values = {key: value for key, value in values.items() if key not in _REMOVED_CONFIG_KEYS}
    # Before MODEL.TUNING.ENABLED existed, GeneralizedRCNN, which is also the default, was built as CoalRCNN.
    meta_architecture = values.get("MODEL.META_ARCHITECTURE", "GeneralizedRCNN")
    if "MODEL.TUNING.ENABLED" not in values and meta_architecture == "GeneralizedRCNN":
        values["MODEL.META_ARCHITECTURE"] = "CoalRCNN"
    return values


def migrate_model_metadata(metadata: JsonObject, version: int) -> JsonObject:
    """Upgrade the JSON in a model file's "coal_d2" entry."""
    if version < 5:
        model: JsonObject = {"confusion": []} | metadata  # added in version 3
        if version == 1:
            model["config"] = _V1_CONFIG_DEFAULTS | model["config"]
        metadata = {"models": _split_foreign_model(model)}
    return {"models": [model | {"config": migrate_config_values(model["config"])} for model in metadata["models"]]}


def _split_foreign_model(model: JsonObject) -> list[JsonObject]:
    """Up to version 4, a foreign object model was part of the lump model's config, classes and metadata."""
    if not model["config"].get("MODEL.FOREIGN"):
        return [model]
    foreign_config = json.loads(model["config"]["MODEL.FOREIGN"])
    foreign_class_count = foreign_config.get("MODEL.ROI_HEADS.NUM_CLASSES", _DETECTRON2_DEFAULT_CLASS_COUNT)
    foreign_model = {
        "classes": model["classes"][-foreign_class_count:],
        "config": foreign_config,
        "threshold": model["foreign_threshold"],
        "notice": "",
        "score": -1.0,
        "gmacs": 0.0,
        "confusion": [],
    }
    return [model | {"classes": model["classes"][:-foreign_class_count]}, foreign_model]


def migrate_bundle_manifest(manifest: JsonObject, version: int) -> JsonObject:
    """Upgrade the content of bundle.json."""
    if version >= 5:
        return manifest
    lump_model = _migrate_bundled_model(manifest["model"], manifest["detector"])
    models = [lump_model]
    foreign_spec = manifest["model"].get("foreign")
    if foreign_spec:
        lump_model["spec"]["classes"] = lump_model["spec"]["classes"][: -len(foreign_spec["classes"])]
        models.append(_migrate_bundled_model(foreign_spec, manifest["foreign_detector"]))
    return {"models": models, "weights_digest": manifest.get("weights_digest", "")}  # version 1 has no digest


def _migrate_bundled_model(spec: JsonObject, detector: JsonObject | None) -> JsonObject:
    spec = _rename_fields(spec, _SPEC_FIELDS)
    spec["preprocessing"] = _rename_fields(spec["preprocessing"], _PREPROCESSING_FIELDS)
    spec["postprocess_config"] = _rename_fields(spec.get("postprocess_config", {}), _POSTPROCESS_FIELDS)
    if detector is not None:
        detector = _rename_fields(detector, _DETECTOR_FIELDS)
        for name in ("box_sampler", "mask_sampler", "small_mask_sampler"):
            if detector.get(name):
                detector[name] = _rename_fields(detector[name], _SAMPLER_FIELDS)
    return {"spec": spec, "detector": detector}


def _rename_fields(fields: JsonObject, new_names: Mapping[str, str | None]) -> JsonObject:
    renamed = {}
    for name, value in fields.items():
        new_name = new_names.get(name, name)
        if new_name is not None:
            renamed[new_name] = value
    return renamed


def is_config_dump(values: JsonObject) -> bool:
    """Return whether dotted `values` are a whole config as `CfgNode.dump` writes it."""
    return "GLOBAL.HACK" in values


def migrate_run_config(values: JsonObject, source: Path) -> JsonObject:
    """Upgrade the dotted values of a dumped config to RUN_CONFIG_VERSION."""
    values = values | {"FALLBACKS": []}
    if "RUN_FORMAT" not in values and "SOLVER.CHECKPOINT_MINUTES" in values:  # version 1 has no version key
        values["RUN_FORMAT"] = 1
    if not values.get("RUN_FORMAT"):  # dumped by another trainer
        return values
    version = validate_format_version(source, values["RUN_FORMAT"], RUN_CONFIG_VERSION)
    if version < 2:
        if values["INPUT.SCALE"]:
            values["INPUT.MIN_SIZE_TEST"] = 0
        # The stored optimizer state has every layer of this project's backbones, whatever FREEZE_AT says.
        if "resnet" not in values["MODEL.BACKBONE.NAME"] + values["MODEL.BASELINE.BOTTOM_UP"]:
            values["MODEL.BACKBONE.FREEZE_AT"] = 0
        # The stored optimizer state has biases and norm parameters in one group.
        values["SOLVER.WEIGHT_DECAY_BIAS"] = values["SOLVER.WEIGHT_DECAY_NORM"]
        values["SOLVER.CLIP_GRADIENTS.TOGETHER"] = True
    if version < 3:
        values["SOLVER.MAX_WARMUP_FRACTION"] = 0.1
        values["SOLVER.NARROW_RUN.ENABLED"] = values.get("SOLVER.STRANDS.COUNT", 0) > 0
        values = {key: value for key, value in values.items() if not key.startswith("SOLVER.STRANDS.")}
    return migrate_config_values(values)


def migrate_checkpoint(checkpoint: JsonObject, source: Path) -> JsonObject:
    """Upgrade a training checkpoint to CHECKPOINT_VERSION."""
    if "format_version" not in checkpoint and "optimizer" in checkpoint.get("trainer", ()):
        # Detectron2's own format, which LazyConfig runs had.
        return checkpoint | {
            "iteration_count": checkpoint["iteration"] + 1,
            "classes": None,
            "trainable_keys": [],
            "average": checkpoint["model"],
            "trainer": checkpoint["trainer"] | {"hooks": {}},
        }
    if validate_format_version(source, checkpoint.get("format_version"), CHECKPOINT_VERSION) >= 3:
        return checkpoint

    progress = checkpoint["progress"]
    hooks = {
        "TimeLimit": {
            "elapsed_seconds": progress["seconds"],
            "reserved_seconds": progress["validation_seconds"],
            "seconds_per_iteration": progress["seconds"] / max(progress["iteration"], 1),
        },
        "ValidationHook": {"completed_count": progress["validations"]},
        "PlateauDecay": {
            "best_value": progress["plateau_best"],
            "last_change_iteration": progress["plateau_since"],
            "decay_count": progress["plateau_drops"],
        },
    }
    trainer = {
        "iteration": progress["iteration"],
        "optimizer": _merge_optimizer_states(checkpoint["optimizers"]),
        "grad_scaler": checkpoint["scaler"],
        "hooks": hooks,
    }
    return checkpoint | {"iteration_count": progress["iteration"], "trainer": trainer, "trainable_keys": []}


def list_legacy_checkpoints(directory: Path) -> list[Path]:
    """Return model_final.pth if it is a checkpoint, as in a finished LazyConfig run before CHECKPOINT_VERSION 3."""
    pointer_path = directory / "last_checkpoint"
    is_checkpoint = pointer_path.is_file() and pointer_path.read_bytes() == b"model_final.pth"
    return [directory / "model_final.pth"] if is_checkpoint else []


def list_unrecorded_patterns(directory: Path) -> list[str]:
    """Return glob patterns for the run files in `directory` that this project wrote without a manifest.

    Runs before RUN_CONFIG_VERSION 3 wrote no manifest, and a copy of a later run may lack its hidden files.
    """
    if has_run_config(directory):
        return ["*", "inference/*"]
    patterns = []
    if (directory / "inference" / "report.json").is_file():
        patterns.append("inference/*")
    # A LazyConfig run has Detectron2's own files, but not the config.yaml that Detectron2's scripts write.
    has_checkpoint_and_log = (directory / "last_checkpoint").is_file() and (directory / "log.txt").is_file()
    if has_checkpoint_and_log and not (directory / "config.yaml").exists():
        patterns += ["last_checkpoint", "model_*.pth", "metrics.json", "events.out.tfevents.*"]
    return patterns


def has_run_config(directory: Path) -> bool:
    """Return whether a run of any version wrote the config.yaml in `directory`."""
    try:
        config = read_yaml(directory / "config.yaml")
        is_run_config = "GLOBAL" in config and config.get("RUN_FORMAT", "CHECKPOINT_MINUTES" in config["SOLVER"])
    except (CoalError, OSError, KeyError, TypeError):
        return False
    # Detectron2's DefaultTrainer can dump a run's config too, but it writes no model.safetensors.
    has_other_model = (directory / "model_final.pth").exists() and not (directory / "model.safetensors").exists()
    return bool(is_run_config) and not has_other_model


def _merge_optimizer_states(optimizer_states: list[JsonObject]) -> JsonObject:
    """Concatenate optimizer states. Versions 1 and 2 have separate ones for AdamW and Muon."""
    merged: JsonObject = {"state": {}, "param_groups": []}
    for optimizer_state in optimizer_states:
        offset = sum(len(group["params"]) for group in merged["param_groups"])
        merged["state"] |= {offset + index: state for index, state in optimizer_state["state"].items()}
        for group in optimizer_state["param_groups"]:
            merged["param_groups"].append({"params": [offset + index for index in group["params"]]})
    return merged
