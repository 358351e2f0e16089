"""The exponential moving average of the weights, which is the model that is validated and saved."""

import copy

import torch
from detectron2.engine import HookBase
from torch import nn

# The decay is at most `iteration / (iteration + _DECAY_RAMP)`, so the average soon forgets the initial weights.
_DECAY_RAMP = 12


class WeightAverage(HookBase):
    """Average the parameters and buffers of `model`. With a `decay` of 0, the average equals the model.

    Attributes:
        average_model: a copy of `model` in evaluation mode, which holds the average.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model = model
        self._decay = decay
        self.average_model = copy.deepcopy(model).eval().requires_grad_(False)

    def before_train(self) -> None:
        self._average_tensors = _list_float_tensors(self.average_model)
        self._model_tensors = _list_float_tensors(self._model)

    @torch.no_grad()
    def after_step(self) -> None:
        decay = min(self._decay, self.trainer.iter / (self.trainer.iter + _DECAY_RAMP))
        torch._foreach_lerp_(self._average_tensors, self._model_tensors, 1 - decay)


def _list_float_tensors(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
