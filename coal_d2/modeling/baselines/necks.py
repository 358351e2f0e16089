"""PAN and BiFPN, the necks that the MFCCM paper compares with HR-FPN. Both return p2..p6."""

from abc import abstractmethod

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import STAGE_NAMES, BaseBackbone
from coal_d2.modeling.backbone.fpn import build_fpn
from coal_d2.modeling.layers import build_conv_unit, upsample_2x

_LEVEL_NAMES = ("p2", "p3", "p4", "p5", "p6")
_LEVEL_STRIDES = (4, 8, 16, 32, 64)
_TRANSITION_COUNT = len(STAGE_NAMES) - 1  # Between adjacent levels of p2..p5.
_FUSION_EPSILON = 1e-4


class _BaseNeck(BaseBackbone):
    """A neck that fuses p2..p5 and subsamples p6 from p5."""

    def __init__(self, bottom_up: Backbone, channels: int) -> None:
        super().__init__(_LEVEL_NAMES, [channels] * len(_LEVEL_NAMES), _LEVEL_STRIDES, size_divisibility=32)
        self.bottom_up = bottom_up

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        levels = self.fuse_features(self.bottom_up(x))
        levels.append(F.max_pool2d(levels[-1], kernel_size=1, stride=2))
        return dict(zip(_LEVEL_NAMES, levels))

    @abstractmethod
    def fuse_features(self, features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Return p2..p5 from the outputs of `bottom_up`."""


class PAN(_BaseNeck):
    """An FPN followed by a bottom-up path from the finest level to the coarsest (Liu et al., 2018)."""

    def __init__(self, fpn: Backbone, channels: int, norm: str) -> None:
        super().__init__(fpn, channels)
        self.down = nn.ModuleList(
            build_conv_unit(channels, channels, stride=2, norm=norm) for _ in range(_TRANSITION_COUNT)
        )
        self.merge = nn.ModuleList(build_conv_unit(channels, channels, norm=norm) for _ in range(_TRANSITION_COUNT))

    def fuse_features(self, features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        levels = [features["p2"]]
        for name, downsample, merge in zip(_LEVEL_NAMES[1:], self.down, self.merge):
            levels.append(merge(downsample(levels[-1]) + features[name]))
        return levels


class _WeightedFusion(nn.Module):
    """EfficientDet's fast normalized fusion, followed by a depthwise separable convolution."""

    def __init__(self, input_count: int, channels: int, norm: str) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.pointwise = build_conv_unit(channels, channels, 1, norm=norm, activation=None)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        weights = F.relu(self.weights)
        weights = weights / (weights.sum() + _FUSION_EPSILON)
        weighted_sum = sum(x * weight for x, weight in zip(inputs, weights))
        return self.pointwise(self.depthwise(F.silu(weighted_sum)))


class BiFPN(_BaseNeck):
    """One layer of EfficientDet's neck: weighted fusion top-down, then bottom-up (Tan et al., 2020)."""

    def __init__(self, bottom_up: Backbone, channels: int, norm: str) -> None:
        super().__init__(bottom_up, channels)
        input_shapes = bottom_up.output_shape()
        self.lateral = nn.ModuleList(
            build_conv_unit(input_shapes[name].channels, channels, 1, norm=norm, activation=None)
            for name in STAGE_NAMES
        )
        self.top_down = nn.ModuleList(_WeightedFusion(2, channels, norm) for _ in range(_TRANSITION_COUNT))
        # The coarsest level has no top-down node, and therefore one input fewer.
        self.back_up = nn.ModuleList(_WeightedFusion(input_count, channels, norm) for input_count in (3, 3, 2))

    def fuse_features(self, features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        laterals = [conv(features[name]) for name, conv in zip(STAGE_NAMES, self.lateral)]
        top_down_levels = [laterals[-1]]
        for lateral, fusion in zip(reversed(laterals[:-1]), self.top_down):
            upsampled = upsample_2x(top_down_levels[0], lateral, "nearest")
            top_down_levels.insert(0, fusion(lateral, upsampled))

        levels = [top_down_levels[0]]
        for index, fusion in enumerate(self.back_up, 1):
            downsampled = F.max_pool2d(levels[-1], kernel_size=3, stride=2, padding=1)
            if index < _TRANSITION_COUNT:
                levels.append(fusion(laterals[index], top_down_levels[index], downsampled))
            else:
                levels.append(fusion(laterals[index], downsampled))
        return levels


def _build_bottom_up(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return BACKBONE_REGISTRY.get(cfg.MODEL.BASELINE.BOTTOM_UP)(cfg, input_shape)


@BACKBONE_REGISTRY.register()
def build_pan_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> PAN:
    fpn = build_fpn(cfg, _build_bottom_up(cfg, input_shape))
    return PAN(fpn, cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.FPN.NORM or "BN")


@BACKBONE_REGISTRY.register()
def build_bifpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BiFPN:
    return BiFPN(_build_bottom_up(cfg, input_shape), cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.FPN.NORM or "BN")
