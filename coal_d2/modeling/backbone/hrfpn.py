"""HR-FPN: every pyramid level sums all backbone levels, then stacked residual pooling refines it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_resnet_backbone
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import STAGE_NAMES, BaseBackbone
from coal_d2.modeling.backbone.fpn import is_retinanet
from coal_d2.modeling.backbone.mfccm import MFCCM
from coal_d2.modeling.layers import build_conv_unit, upsample_2x

_SRP_INITIAL_GAIN = 0.2  # Pooling blurs mask boundaries, so the module starts near the identity.
_TOP_LEVEL_COUNT = 2  # P6 and P7, over a backbone that ends at stride 32.


class StackedResidualPooling(nn.Module):
    """SRP, which widens the receptive field by chained pooling. The input and the output are (N, C, H, W)."""

    def __init__(self, channels: int, pool_sizes: Sequence[int] = (1, 3, 5), kernel: int = 1, norm: str = "BN") -> None:
        """
        Args:
            channels: the channel count of the input and the output.
            pool_sizes: the kernel size of each step's stride-1 max pooling.
            kernel: the kernel size of each step's convolution.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        super().__init__()
        self.pool_sizes = tuple(pool_sizes)
        self.convs = nn.ModuleList(
            build_conv_unit(channels, channels, kernel, norm=norm, activation=None) for _ in pool_sizes
        )
        for conv in self.convs:
            if conv.norm is not None:
                nn.init.constant_(conv.norm.weight, _SRP_INITIAL_GAIN)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = x
        for pool_size, conv in zip(self.pool_sizes, self.convs):
            if pool_size > 1:
                residual = F.max_pool2d(residual, pool_size, stride=1, padding=pool_size // 2)
            residual = conv(residual)
            x = x + residual
        return x


class HRFPN(BaseBackbone):
    """A neck with a path from each input level to each output level, over any bottom-up backbone.

    Each path has its own 1x1 convolution, applied at the lower of its two resolutions. The levels above the
    coarsest input ("p6" and "p7") are subsampled from it, as P6 is in Detectron2's FPN.
    """

    @configurable
    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str] | None = None,
        out_channels: int = 256,
        out_features: Sequence[str] = ("p2", "p3", "p4", "p5", "p6"),
        srp_features: Sequence[str] = ("p2", "p3", "p4", "p5"),
        srp_kernel: int = 1,
        norm: str = "BN",
    ) -> None:
        """
        Args:
            bottom_up: the backbone that provides the input features.
            in_features: the names of the input features, from fine to coarse. The default is all of them.
            out_channels: the channel count of every output level.
            out_features: the output levels. Level "pK" has stride 2 ** K.
            srp_features: the levels that `StackedResidualPooling` refines.
            srp_kernel: the kernel size of its convolutions.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        input_shapes = bottom_up.output_shape()
        in_features = list(in_features or input_shapes)
        in_strides = [input_shapes[name].stride for name in in_features]
        if any(coarse != 2 * fine for fine, coarse in pairwise(in_strides)):
            raise ValueError(f"HR-FPN requires each input stride to be twice the previous one, got {in_strides}")
        first_level = in_strides[0].bit_length() - 1
        levels = [f"p{first_level + index}" for index in range(len(in_features) + _TOP_LEVEL_COUNT)]
        if not set(out_features) <= set(levels):
            raise ValueError(f"HR-FPN over {in_features} has levels {levels}, got out_features={list(out_features)}")
        out_strides = [2 ** int(name.removeprefix("p")) for name in out_features]
        super().__init__(out_features, [out_channels] * len(out_features), out_strides, in_strides[-1])

        self.bottom_up = bottom_up
        self.in_features = in_features
        self.fused_levels = levels[: len(in_features)]
        # A subsampled level needs every level from the coarsest fused one up to itself.
        top_index = max(levels.index(name) for name in out_features)
        self.subsampled_levels = levels[len(in_features) : top_index + 1]
        required_levels = set(out_features)
        if self.subsampled_levels:
            required_levels.add(self.fused_levels[-1])

        self.paths = nn.ModuleDict()
        self.refine = nn.ModuleDict()
        for level in self.fused_levels:
            if level not in required_levels:
                continue
            self.paths[level] = nn.ModuleList(
                nn.Conv2d(input_shapes[name].channels, out_channels, 1, bias=not norm) for name in in_features
            )
            self.refine[level] = nn.Sequential(get_norm(norm, out_channels) or nn.Identity())
            if level in srp_features:
                self.refine[level].append(StackedResidualPooling(out_channels, kernel=srp_kernel, norm=norm))

    @classmethod
    def from_config(cls, cfg: CfgNode, bottom_up: Backbone) -> dict[str, Any]:
        hrfpn_cfg = cfg.MODEL.HRFPN
        return {
            "bottom_up": bottom_up,
            "in_features": cfg.MODEL.FPN.IN_FEATURES,
            "out_channels": hrfpn_cfg.OUT_CHANNELS,
            "out_features": cfg.MODEL.RETINANET.IN_FEATURES if is_retinanet(cfg) else hrfpn_cfg.OUT_FEATURES,
            "srp_features": hrfpn_cfg.SRP_FEATURES,
            "srp_kernel": hrfpn_cfg.SRP_KERNEL,
            "norm": hrfpn_cfg.NORM,
        }

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Map (N, C, H, W) images to (N, out_channels, H / stride, W / stride) features by level name."""
        bottom_up_features = self.bottom_up(x)
        inputs = [bottom_up_features[name] for name in self.in_features]
        outputs = {}
        downsampled: list[torch.Tensor] = []  # The inputs up to the current level, at that level's resolution.
        for level, level_input in zip(self.fused_levels, inputs):
            downsampled = [F.avg_pool2d(feature, 2, ceil_mode=True) for feature in downsampled]
            downsampled.append(level_input)
            if level in self.paths:
                outputs[level] = self.refine[level](_sum_paths(self.paths[level], inputs, downsampled))
        for finer_level, level in pairwise([self.fused_levels[-1], *self.subsampled_levels]):
            outputs[level] = F.max_pool2d(outputs[finer_level], kernel_size=1, stride=2)
        return {name: outputs[name] for name in self._output_shapes}


def _sum_paths(paths: nn.ModuleList, inputs: list[torch.Tensor], downsampled: list[torch.Tensor]) -> torch.Tensor:
    """Project every input and sum the results at the resolution of `downsampled`.

    The coarser inputs are accumulated and upsampled together, by 2 at a time: one large resize instead of three.
    """
    level_index = len(downsampled) - 1
    total = paths[-1](inputs[-1])
    for index in reversed(range(len(inputs) - 1)):
        if index >= level_index:
            total = paths[index](inputs[index]) + upsample_2x(total, inputs[index])
        else:
            total = paths[index](downsampled[index]) + total
    return total


@BACKBONE_REGISTRY.register()
def build_mfccm_hrfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> HRFPN:
    """Build MFCCM with HR-FPN."""
    return HRFPN(cfg, MFCCM(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_resnet_hrfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> HRFPN:
    """Build Detectron2's ResNet with HR-FPN."""
    cfg = cfg.clone()
    cfg.defrost()
    # Detectron2's default is res4 alone.
    cfg.MODEL.RESNETS.OUT_FEATURES = list(cfg.MODEL.FPN.IN_FEATURES or STAGE_NAMES)
    return HRFPN(cfg, build_resnet_backbone(cfg, input_shape))
