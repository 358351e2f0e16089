"""Report config keys that training would otherwise ignore."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from coal_d2.checkpoint.model_file import build_network
from coal_d2.modeling.config_values import MAIN_BRANCH_KEYS, build_default_config, flatten_config
from coal_d2.training.config.loader import COMMAND_LINE, SCHEDULE_KEYS
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

# Prefixes of the keys that must keep their defaults, each with the reason or the alternative.
UNSUPPORTED_KEYS = {
    "MODEL.LOAD_PROPOSALS": "proposals come from the RPN",
    "MODEL.KEYPOINT_ON": "lumps have no keypoints",
    "TEST.KEYPOINT_OKS_SIGMAS": "lumps have no keypoints",
    "DATASETS.PROPOSAL_FILES_": "proposals come from the RPN",
    "DATASETS.PRECOMPUTED_PROPOSAL_": "proposals come from the RPN",
    "INPUT.CROP.": "use INPUT.PATCH_SIZE",
    "INPUT.COLOR_AUG_SSD": "use INPUT.AUGMENT.COLOUR",
    "INPUT.FORMAT": "images are always BGR",
    "DATALOADER.SAMPLER_TRAIN": "see DATALOADER.BALANCE",
    "DATALOADER.REPEAT_": "see DATALOADER.BALANCE",
    "SOLVER.REFERENCE_WORLD_SIZE": "set IMS_PER_BATCH and BASE_LR for your number of GPUs",
    "TEST.AUG.": "there is no test-time augmentation",
    "TEST.PRECISE_BN.": "SOLVER.EMA_DECAY averages the batch norm statistics",
    "TEST.EXPECTED_RESULTS": "read inference/report.json",
    "GLOBAL.": "nothing reads it",
    "VERSION": "upgrade the file with Detectron2's upgrade_config",
} | {key: "only Detectron2's DefaultTrainer reads it" for key in MAIN_BRANCH_KEYS if not key.startswith("MODEL.")}

_CHOICES = {
    "MODEL.META_ARCHITECTURE": ("CoalRCNN", "GeneralizedRCNN", "CoalSemanticSegmentor"),
    "INPUT.MASK_FORMAT": ("polygon", "bitmask"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupCosineLR", "WarmupMultiStepLR", "Plateau"),
    "SOLVER.OPTIMIZER": ("SGD", "Adam", "AdamW", "Muon"),
    "SOLVER.PLATEAU_METRIC": ("score", "accuracy"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
}
# Prefixes of the MODEL keys that are read outside the network's constructors.
_TRAINING_MODEL_KEYS = (
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.PRETRAINED",
    "MODEL.TUNING.",
    "MODEL.BASELINE.PRETRAINED",
    "MODEL.CLASSIFIER.AUTO",
    "MODEL.CLASSIFIER.SHRINKAGE",
)
_KEYS_IGNORED_BY_COAL_RPN = (
    "BATCH_SIZE_PER_IMAGE",
    "BBOX_REG_LOSS_TYPE",
    "BOUNDARY_THRESH",
    "IOU_LABELS",
    "IOU_THRESHOLDS",
    "POSITIVE_FRACTION",
    "SMOOTH_L1_BETA",
)


def validate_config(cfg: CfgNode) -> None:
    """Raise CoalError if `cfg` has a value that training does not support."""
    values = dict(flatten_config(cfg))
    default_values = dict(flatten_config(build_default_config(values)))
    for key, value in values.items():
        for prefix, reason in UNSUPPORTED_KEYS.items():
            if key.startswith(prefix) and value != default_values[key]:
                raise CoalError(f"{key} {value}: not supported ({reason}); remove the key")
        if key in _CHOICES and value not in _CHOICES[key]:
            raise CoalError(f"{key} {value}: must be one of {', '.join(_CHOICES[key])}")
    if not any(values[key] > 0 for key in SCHEDULE_KEYS):
        raise CoalError("SOLVER: one of MAX_ITER, EPOCHS and MINUTES (--minutes) must be greater than 0")
    batch_size = cfg.SOLVER.IMS_PER_BATCH
    if batch_size < 1 or batch_size % comm.get_world_size():
        raise CoalError(f"SOLVER.IMS_PER_BATCH {batch_size}: must be a multiple of {comm.get_world_size()} processes")
    if not 0 < cfg.SOLVER.NARROW_RUN.TIME_FRACTION < 1:
        raise CoalError(f"SOLVER.NARROW_RUN.TIME_FRACTION must be in (0, 1), got {cfg.SOLVER.NARROW_RUN.TIME_FRACTION}")


def validate_device(device: str) -> None:
    """Raise CoalError unless this process can use `device`."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device)
    if not match:
        raise CoalError(f"MODEL.DEVICE {device}: not supported; use cpu, cuda or cuda:N")
    if device != "cpu" and not torch.cuda.is_available():
        raise CoalError(f"MODEL.DEVICE {device}: CUDA is not available; remove the key")
    if match[1] and int(match[1]) >= torch.cuda.device_count():
        raise CoalError(f"MODEL.DEVICE {device}: there are {torch.cuda.device_count()} GPUs, numbered from 0")
    if match[1] and comm.get_world_size() > 1:
        raise CoalError(f"MODEL.DEVICE {device}: would put every process on one GPU; set CUDA_VISIBLE_DEVICES instead")


def report_unused_keys(cfg: CfgNode, user_keys: Mapping[str, str]) -> None:
    """Raise CoalError for an override that has no effect on this run, and warn about such a key in a file.

    Args:
        user_keys: the result of `find_user_keys`.
    """
    if not user_keys:
        return
    reasons = _find_unused_model_keys(cfg) | _find_unused_solver_keys(cfg.SOLVER)
    for key in sorted(reasons.keys() & user_keys.keys()):
        message = f"{user_keys[key]}: {key} has no effect, because {reasons[key]}"
        if user_keys[key] == COMMAND_LINE:
            raise CoalError(f"{message}; remove the key")
        logger.warning("%s", message)  # a file may serve several models


def _find_unused_model_keys(cfg: CfgNode) -> dict[str, str]:
    model = cfg.MODEL
    candidates = {key for key, _ in flatten_config(model, "MODEL.") if not key.startswith(_TRAINING_MODEL_KEYS)}
    candidates |= {"TEST.DETECTIONS_PER_IMAGE", "VIS_PERIOD"}
    if model.MASK_ON:
        candidates.remove("MODEL.MASK_ON")
    reasons = dict.fromkeys(candidates - _trace_model_keys(cfg), "no part of this model reads it")

    if not model.BACKBONE.FREEZE_AT:
        reasons.pop("MODEL.BACKBONE.FREEZE_AT", None)
    elif not (model.WEIGHTS or model.PRETRAINED):
        reasons["MODEL.BACKBONE.FREEZE_AT"] = "only stages with initial weights are frozen"
    if model.PROPOSAL_GENERATOR.NAME == "CoalRPN":
        for name in _KEYS_IGNORED_BY_COAL_RPN:
            reasons[f"MODEL.RPN.{name}"] = "CoalRPN has its own assignment and losses"
    if model.ROI_HEADS.NAME == "CoalROIHeads":
        for head in ("ROI_BOX_HEAD", "ROI_MASK_HEAD"):
            if model[head].POOLER_TYPE not in ("ROIAlignV2", ""):
                reasons[f"MODEL.{head}.POOLER_TYPE"] = "CoalROIHeads always uses ROIAlignV2"
    return reasons


def _find_unused_solver_keys(solver: CfgNode) -> dict[str, str]:
    reasons = {}
    if solver.LR_SCHEDULER_NAME != "WarmupMultiStepLR" and solver.STEPS:
        reasons["SOLVER.STEPS"] = f"the scheduler is {solver.LR_SCHEDULER_NAME}"
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        reasons["SOLVER.GAMMA"] = "the scheduler is WarmupCosineLR"
    if solver.OPTIMIZER != "SGD":
        reasons["SOLVER.NESTEROV"] = f"the optimizer is {solver.OPTIMIZER}"
    if not solver.CLIP_GRADIENTS.ENABLED:
        for name in ("CLIP_TYPE", "CLIP_VALUE", "NORM_TYPE"):
            reasons[f"SOLVER.CLIP_GRADIENTS.{name}"] = "CLIP_GRADIENTS.ENABLED is False"
    return reasons


def _trace_model_keys(cfg: CfgNode) -> set[str]:
    """Return the keys that are read while the network is built."""
    accessed_keys: set[str] = set()

    class TracingNode(CfgNode):
        def __getitem__(self, name: str) -> Any:
            value = super().__getitem__(name)
            key = self.__dict__.get("prefix", "") + name
            if isinstance(value, CfgNode):
                value.__dict__["prefix"] = f"{key}."
            accessed_keys.add(key)
            return value

    cfg = TracingNode(cfg)
    cfg.MODEL.BASELINE.PRETRAINED = False  # this network is discarded, so it must not start a download
    build_network(cfg, "config")
    return accessed_keys
