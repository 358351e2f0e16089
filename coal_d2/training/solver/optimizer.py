"""Build the optimizer that a config names."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from coal_d2.training.solver.muon import Muon

# Output layers and depthwise kernels have fewer input or output channels, and are not orthogonalized.
_MIN_MUON_CHANNELS = 16
_ADAM_BETA2 = 0.999


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Return the optimizer in SOLVER.OPTIMIZER, which clips gradients as SOLVER.CLIP_GRADIENTS specifies."""
    solver = cfg.SOLVER
    groups = _group_parameters(solver, model)
    betas = (solver.MOMENTUM, _ADAM_BETA2)
    if solver.OPTIMIZER == "SGD":
        optimizer = torch.optim.SGD(groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True)
    elif solver.OPTIMIZER == "Adam":
        optimizer = torch.optim.Adam(groups, solver.BASE_LR, betas, foreach=True)
    elif solver.OPTIMIZER == "AdamW":
        optimizer = torch.optim.AdamW(groups, solver.BASE_LR, betas, foreach=True)
    else:
        dtype = torch.bfloat16 if solver.AMP.ENABLED else torch.float32
        optimizer = Muon(groups, solver.BASE_LR, betas, orthogonalization_dtype=dtype)
    if solver.CLIP_GRADIENTS.ENABLED:
        optimizer.register_step_pre_hook(lambda optimizer, *_: _clip_gradients(optimizer, solver.CLIP_GRADIENTS))
    return optimizer


def _group_parameters(solver: CfgNode, model: nn.Module) -> list[dict[str, Any]]:
    """Return the parameter groups. A checkpoint identifies each parameter by its position, so their order is fixed."""
    muon_parameters = []
    parameters_by_settings = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            is_vector = parameter.ndim <= 1
            if solver.OPTIMIZER == "Muon" and not is_vector and min(parameter.shape[:2]) >= _MIN_MUON_CHANNELS:
                muon_parameters.append(parameter)
                continue
            is_norm_parameter = "Norm" in type(module).__name__ or (is_vector and name != "bias")
            weight_decay = solver.WEIGHT_DECAY_NORM if is_norm_parameter else solver.WEIGHT_DECAY
            if name == "bias" and solver.WEIGHT_DECAY_BIAS is not None:
                weight_decay = solver.WEIGHT_DECAY_BIAS
            lr_factor = solver.BIAS_LR_FACTOR if name == "bias" else 1.0
            parameters_by_settings[is_vector, lr_factor, weight_decay].append(parameter)

    groups = []
    for settings in sorted(parameters_by_settings):
        _, lr_factor, weight_decay = settings
        parameters = parameters_by_settings[settings]
        groups.append({"params": parameters, "lr": solver.BASE_LR * lr_factor, "weight_decay": weight_decay})
    if muon_parameters:
        groups.append({"params": muon_parameters, "weight_decay": solver.WEIGHT_DECAY, "use_muon": True})
    return groups


def _clip_gradients(optimizer: torch.optim.Optimizer, clip_config: CfgNode) -> None:
    parameters = [
        parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None
    ]
    if clip_config.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(parameters, clip_config.CLIP_VALUE, foreach=True)
    elif clip_config.TOGETHER:
        nn.utils.clip_grad_norm_(parameters, clip_config.CLIP_VALUE, clip_config.NORM_TYPE, foreach=True)
    else:
        for parameter in parameters:
            nn.utils.clip_grad_norm_(parameter, clip_config.CLIP_VALUE, clip_config.NORM_TYPE)
