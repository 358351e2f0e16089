"""The base class of the backbones: output shapes and layer freezing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import nn

logger = logging.getLogger(__name__)

# ResNet's feature names, so that Detectron2's configs apply unchanged.
STAGE_NAMES = ("res2", "res3", "res4", "res5")
STAGE_STRIDES = (4, 8, 16, 32)
# The single, full-resolution output of every semantic backbone.
DECODER_FEATURE = "decoded"


class BaseBackbone(Backbone):
    """A backbone that declares its outputs in its constructor, and can freeze pretrained layers."""

    def __init__(
        self, names: Sequence[str], channels: Sequence[int], strides: Sequence[int], size_divisibility: int = 0
    ) -> None:
        """
        Args:
            names: the name of each output feature.
            channels: the channel count of each output feature.
            strides: the stride of each output feature, in input pixels.
            size_divisibility: the input's height and width are padded to a multiple of this. 0 disables padding.
        """
        super().__init__()
        self._output_shapes = {
            name: ShapeSpec(channels=channel_count, stride=stride)
            for name, channel_count, stride in zip(names, channels, strides)
        }
        self._size_divisibility = size_divisibility
        self._frozen_modules: list[nn.Module] = []
        self._has_loaded_weights = False

    @property
    def size_divisibility(self) -> int:
        return self._size_divisibility

    def output_shape(self) -> dict[str, ShapeSpec]:
        return dict(self._output_shapes)

    def freeze_layers(self, layers: Iterable[nn.Module]) -> None:
        """Freeze the parameters and norm statistics of `layers`.

        This is called at construction, because `DefaultTrainer` builds its optimizer and `DistributedDataParallel`
        before it loads weights. The first `load_state_dict` unfreezes any layer for which it has no weights.
        """
        for layer in layers:
            layer.requires_grad_(False).eval()
            self._frozen_modules += [module for module in layer.modules() if module not in self._frozen_modules]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules:
            module.training = False
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, torch.Tensor], prefix: str, *args: Any) -> None:
        if self._frozen_modules and not self._has_loaded_weights:
            self._has_loaded_weights = True
            self._unfreeze_missing_layers(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _unfreeze_missing_layers(self, state_dict: Mapping[str, torch.Tensor], prefix: str) -> None:
        """Unfreeze the layers that would keep their random initialization after `state_dict` is loaded."""
        unfrozen_names = []
        for name, module in self.named_modules():
            if module in self._frozen_modules and not _has_weights_for(module, state_dict, f"{prefix}{name}."):
                self._unfreeze_module(module)
                unfrozen_names.append(prefix + name)
        # Containers and layers without parameters follow the parameters around them.
        for module in self.modules():
            parameters = list(module.parameters())
            if parameters and all(parameter.requires_grad for parameter in parameters):
                for submodule in module.modules():
                    if submodule in self._frozen_modules:
                        self._unfreeze_module(submodule)
        if unfrozen_names:
            logger.warning(
                "Unfroze %d layers that the checkpoint has no weights for, such as %s. An optimizer that was built "
                "before loading, as in DefaultTrainer, does not update them: lower MODEL.BACKBONE.FREEZE_AT",
                len(unfrozen_names),
                unfrozen_names[0],
            )

    def _unfreeze_module(self, module: nn.Module) -> None:
        """Unfreeze `module` itself, but not its children."""
        self._frozen_modules.remove(module)
        module.training = self.training
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(True)


def _has_weights_for(module: nn.Module, state_dict: Mapping[str, torch.Tensor], prefix: str) -> bool:
    """Return whether `state_dict` has a value for every direct parameter of `module`."""
    for name, parameter in module.named_parameters(recurse=False):
        value = state_dict.get(prefix + name)
        # A loader may fill the gaps of a checkpoint from the model's own state_dict, which aliases the parameters.
        if value is None or value.shape != parameter.shape or value.data_ptr() == parameter.data_ptr():
            return False
    return True


def get_freeze_at(cfg: CfgNode) -> int:
    """Return MODEL.BACKBONE.FREEZE_AT, or 0 if the config names no weights for MFCCM or DIRU-Net.

    Detectron2's default of 2 would otherwise freeze two randomly initialized stages. The model zoo's configs name
    .pkl files, which hold ResNet weights.
    """
    weights = cfg.MODEL.WEIGHTS or cfg.MODEL.PRETRAINED
    if not weights or weights.endswith(".pkl"):
        return 0
    return cfg.MODEL.BACKBONE.FREEZE_AT
