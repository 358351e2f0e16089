"""The MFCCM backbone: multichannel forward-linked confusion convolution modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from detectron2.utils.registry import Registry
from torch import nn

from coal_d2.modeling.backbone.base import STAGE_NAMES, STAGE_STRIDES, BaseBackbone, get_freeze_at
from coal_d2.modeling.backbone.fpn import build_fpn
from coal_d2.modeling.layers import build_conv_unit

MFCCM_BLOCK_REGISTRY = Registry("MFCCM_BLOCK")
MFCCM_BLOCK_REGISTRY.__doc__ = """
Registry for the blocks of MFCCM, selected by MODEL.MFCCM.BLOCK.

A registered class is constructed as `cls(channels, branches, norm)` and maps (N, C, H, W) to the same shape.
A subclass of `MFCCMBlock` can start from the weights of the plain block.
"""


def concatenate_and_shuffle(groups: Sequence[torch.Tensor]) -> torch.Tensor:
    """Interleave G tensors of (N, C, H, W): channel c of group g becomes channel c * G + g."""
    if torch.jit.is_tracing():
        # Inference engines fuse this form into one channel shuffle.
        concatenated = torch.cat(list(groups), 1)
        return concatenated.unflatten(1, (len(groups), -1)).transpose(1, 2).flatten(1, 2)
    channels_last = [group.permute(0, 2, 3, 1) for group in groups]
    return torch.stack(channels_last, -1).flatten(3).permute(0, 3, 1, 2)


@MFCCM_BLOCK_REGISTRY.register()
class MFCCMBlock(nn.Module):
    """Channel branches that are linked in series, each with a residual sum, followed by a channel shuffle.

    Branch i has passed through i + 1 convolutions, so the output mixes shallow and deep features.
    The input and the output are (N, C, H, W).
    """

    def __init__(self, channels: int, branches: int = 2, norm: str = "BN") -> None:
        """
        Args:
            channels: the channel count of the input and the output.
            branches: the number of equal channel groups.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        super().__init__()
        if channels % branches:
            raise ValueError(f"MFCCM channels={channels} must be divisible by branches={branches}")
        self.width = channels // branches
        # Export clears this where it can permute the weights of the following layers instead. That is valid only for
        # this exact class, since a subclass may apply layers of its own to the shuffled channels.
        self.shuffle = True
        self.units = nn.ModuleList(build_conv_unit(self.width, self.width, norm=norm) for _ in range(branches))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs: list[torch.Tensor] = []
        for unit, branch in zip(self.units, x.split(self.width, 1)):
            unit_input = branch + outputs[-1] if outputs else branch
            outputs.append(unit(unit_input) + branch)
        if self.shuffle:
            return concatenate_and_shuffle(outputs)
        return torch.cat(outputs, 1)


class MFCCM(BaseBackbone):
    """Four stages of MFCCM blocks, which map (N, C, H, W) to res2..res5 at strides 4 to 32."""

    @configurable
    def __init__(
        self,
        *,
        in_channels: int = 3,
        widths: Sequence[int] = (96, 192, 384, 768),
        depths: Sequence[int] = (2, 2, 4, 2),
        branches: int = 3,
        block_class: Callable[[int, int, str], nn.Module] = MFCCMBlock,
        stem_kernel: int = 8,
        contrast_stem: bool = False,
        norm: str = "BN",
        freeze_at: int = 0,
    ) -> None:
        """
        Args:
            in_channels: the channel count of the image.
            widths: the channel count of each stage.
            depths: the block count of each stage.
            branches: the branch count of each block.
            block_class: called as `block_class(channels, branches, norm)` to build each block.
            stem_kernel: the kernel size of the stride-4 stem.
            contrast_stem: whether the stem is a `ContrastConv`.
            norm: a name that `detectron2.layers.get_norm` accepts.
            freeze_at: as for a ResNet, 1 freezes the stem, 2 the stem and res2, and so on.
        """
        super().__init__(STAGE_NAMES, widths, STAGE_STRIDES)
        self.stages = nn.ModuleList()
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if index == 0:
                downsample = build_conv_unit(
                    in_channels, width, stem_kernel, stride=4, norm=norm, remove_mean=contrast_stem
                )
            else:
                downsample = build_conv_unit(widths[index - 1], width, stride=2, norm=norm)
            blocks = [block_class(width, branches, norm) for _ in range(depth)]
            self.stages.append(nn.Sequential(downsample, *blocks))
        stem = self.stages[0][0]
        self.freeze_layers([stem, *self.stages][:freeze_at])

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        mfccm_cfg = cfg.MODEL.MFCCM
        if mfccm_cfg.BLOCK not in MFCCM_BLOCK_REGISTRY:
            raise ValueError(
                f"MODEL.MFCCM.BLOCK '{mfccm_cfg.BLOCK}' is not in MFCCM_BLOCK_REGISTRY; "
                "import the module that registers it (--custom-imports MODULE)"
            )
        return {
            "in_channels": input_shape.channels,
            "widths": mfccm_cfg.WIDTHS,
            "depths": mfccm_cfg.DEPTHS,
            "branches": mfccm_cfg.BRANCHES,
            "block_class": MFCCM_BLOCK_REGISTRY.get(mfccm_cfg.BLOCK),
            "stem_kernel": mfccm_cfg.STEM_KERNEL,
            "contrast_stem": mfccm_cfg.CONTRAST_STEM,
            "norm": mfccm_cfg.NORM,
            "freeze_at": get_freeze_at(cfg),
        }

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        features = {}
        for name, stage in zip(STAGE_NAMES, self.stages):
            x = stage(x)
            features[name] = x
        return features


@BACKBONE_REGISTRY.register()
def build_mfccm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> MFCCM:
    """Build MFCCM without a neck."""
    return MFCCM(cfg, input_shape)


@BACKBONE_REGISTRY.register()
def build_mfccm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build MFCCM with Detectron2's FPN."""
    return build_fpn(cfg, MFCCM(cfg, input_shape))
