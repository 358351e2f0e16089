"""The Muon optimizer (Jordan et al., 2024) for convolutional networks."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The RMS of a typical AdamW update. Muon's update is scaled to it, so both can share one learning rate.
_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum for the groups that set "use_muon", and AdamW for the other groups.

    `torch.optim.Muon` takes only 2-D weights, one at a time. This class takes convolutions too, batched by shape.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        betas: tuple[float, float],
        orthogonalization_dtype: torch.dtype = torch.float32,
    ) -> None:
        """
        Args:
            betas: AdamW's. The first is also Muon's momentum.
        """
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": 0.0, "use_muon": False})
        self.orthogonalization_dtype = orthogonalization_dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["use_muon"]:
                self._step_muon(parameters, group)
            else:
                self._step_adamw(parameters, group)

    def _step_adamw(self, parameters: list[nn.Parameter], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states):
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            foreach=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _step_muon(self, parameters: list[nn.Parameter], group: dict[str, Any]) -> None:
        parameters_by_shape = defaultdict(list)
        for parameter in parameters:
            parameters_by_shape[parameter.shape].append(parameter)
        for batch in parameters_by_shape.values():
            self._update_parameters(batch, group["lr"], group["weight_decay"], group["betas"][0])

    def _update_parameters(
        self, parameters: list[nn.Parameter], lr: float, weight_decay: float, momentum: float
    ) -> None:
        """Update parameters of one shape. The first one's state holds the velocities of all."""
        gradients = torch.stack([_to_channels_last(parameter.grad).flatten(1) for parameter in parameters])
        state = self.state[parameters[0]]
        if "velocity" not in state:
            state["velocity"] = torch.zeros_like(gradients)
        velocities = state["velocity"].lerp_(gradients, 1 - momentum)
        updates = orthogonalize(gradients.lerp(velocities, momentum), self.orthogonalization_dtype)
        step_size = lr * _UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        for parameter, update in zip(parameters, updates):
            weight = _to_channels_last(parameter)
            weight.mul_(1 - lr * weight_decay)
            weight.add_(update.reshape(weight.shape), alpha=-step_size)


def orthogonalize(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bring the singular values of (B, M, N) matrices close to 1, by a quintic Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.mT if is_tall else x


def _to_channels_last(weight: torch.Tensor) -> torch.Tensor:
    """Return a view in the memory order of this project's convolutions, so flattening it copies nothing."""
    return weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight
