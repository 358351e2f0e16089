"""The U-Net family at the sizes in Table 2 of the DIRU-Net paper, which no library's versions match.

Each network maps (N, C, H, W) images to {"decoded": (N, width, H, W)}, where `width` is its finest level's.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import DECODER_FEATURE, BaseBackbone
from coal_d2.modeling.layers import build_conv_unit, upsample_2x

_UNET_LEVEL_COUNT = 5
_RESUNET_LEVEL_COUNT = 4
_RECURRENT_CONV_COUNT = 2
_RECURRENT_STEP_COUNT = 3
_VGG16_DEPTHS = (2, 2, 3, 3, 3)


def _build_conv_stack(*widths: int) -> nn.Module:
    """Build a 3x3 convolution unit between each two consecutive `widths`."""
    return nn.Sequential(*(build_conv_unit(*channels) for channels in pairwise(widths)))


def _build_double_conv(in_channels: int, width: int) -> nn.Module:
    return _build_conv_stack(in_channels, width, width)


def _run_pooled_encoder(encoder: nn.ModuleList, x: torch.Tensor) -> list[torch.Tensor]:
    """Return the output of each block, from fine to coarse, with max pooling between the blocks."""
    features = [encoder[0](x)]
    for block in encoder[1:]:
        features.append(block(F.max_pool2d(features[-1], 2)))
    return features


class _RecurrentBlock(nn.Module):
    """R2U-Net's block: two convolutions, each applied three times, and a residual sum."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.entry = nn.Conv2d(in_channels, width, 1)
        self.convs = nn.ModuleList()
        self.norms = nn.ModuleList()
        for _ in range(_RECURRENT_CONV_COUNT):
            self.convs.append(nn.Conv2d(width, width, 3, padding=1, bias=False))
            # Each step has its own norm, since their statistics differ.
            self.norms.append(nn.ModuleList(nn.BatchNorm2d(width) for _ in range(_RECURRENT_STEP_COUNT)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = self.entry(x)
        out = shortcut
        for conv, norms in zip(self.convs, self.norms):
            conv_input = out
            out = F.relu(norms[0](conv(conv_input)))
            for norm in norms[1:]:
                out = F.relu(norm(conv(conv_input + out)))
        return shortcut + out


class UNet(BaseBackbone):
    """U-Net with five levels, upsampling by interpolation and a convolution: 34.5 M parameters at width 64."""

    def __init__(
        self, in_channels: int, width: int = 64, block: Callable[[int, int], nn.Module] = _build_double_conv
    ) -> None:
        """
        Args:
            block: called as `block(in_channels, out_channels)` to build each encoder and decoder block.
        """
        super().__init__([DECODER_FEATURE], [width], [1], size_divisibility=2 ** (_UNET_LEVEL_COUNT - 1))
        widths = [width * 2**level for level in range(_UNET_LEVEL_COUNT)]
        self.encoder = nn.ModuleList(block(*channels) for channels in pairwise([in_channels, *widths]))
        self.enlarge = nn.ModuleList(build_conv_unit(*channels) for channels in pairwise(reversed(widths)))
        self.decoder = nn.ModuleList(block(*channels) for channels in pairwise(reversed(widths)))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        *skips, x = _run_pooled_encoder(self.encoder, x)
        for up_conv, block, skip in zip(self.enlarge, self.decoder, reversed(skips)):
            upsampled = up_conv(upsample_2x(x, skip, "nearest"))
            x = block(torch.cat([skip, upsampled], 1))
        return {DECODER_FEATURE: x}


class UNetPlusPlus(BaseBackbone):
    """U-Net++, with nested skip paths: each node receives all earlier nodes of its level."""

    def __init__(self, in_channels: int, width: int = 32) -> None:
        super().__init__([DECODER_FEATURE], [width], [1], size_divisibility=2 ** (_UNET_LEVEL_COUNT - 1))
        widths = [width * 2**level for level in range(_UNET_LEVEL_COUNT)]
        self.encoder = nn.ModuleList(_build_double_conv(*channels) for channels in pairwise([in_channels, *widths]))
        self.nodes = nn.ModuleList()
        for level, level_width in enumerate(widths[:-1]):
            # Node `column` receives that many nodes of its level, and one of twice the width from the coarser level.
            columns = range(1, _UNET_LEVEL_COUNT - level)
            self.nodes.append(
                nn.ModuleList(_build_double_conv((column + 2) * level_width, level_width) for column in columns)
            )

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        node_outputs = [[feature] for feature in _run_pooled_encoder(self.encoder, x)]
        for level in reversed(range(len(self.nodes))):
            level_outputs = node_outputs[level]
            for node, coarser_output in zip(self.nodes[level], node_outputs[level + 1]):
                upsampled = upsample_2x(coarser_output, level_outputs[0])
                level_outputs.append(node(torch.cat([*level_outputs, upsampled], 1)))
        return {DECODER_FEATURE: node_outputs[0][-1]}


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_unit(in_channels, width, stride=stride),
            build_conv_unit(width, width, activation=None),
        )
        self.shortcut = build_conv_unit(in_channels, width, stride=stride, activation=None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class ResUNet(BaseBackbone):
    """ResUNet: four levels of residual blocks with 3x3 shortcuts."""

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__([DECODER_FEATURE], [width], [1], size_divisibility=2 ** (_RESUNET_LEVEL_COUNT - 1))
        widths = [width * 2**level for level in range(_RESUNET_LEVEL_COUNT)]
        self.encoder = nn.ModuleList([_ResidualBlock(in_channels, width)])
        self.encoder.extend(_ResidualBlock(fine, coarse, stride=2) for fine, coarse in pairwise(widths))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(channels, channels, 2, stride=2) for channels in reversed(widths[1:])
        )
        self.decoder = nn.ModuleList(_ResidualBlock(coarse + fine, fine) for coarse, fine in pairwise(reversed(widths)))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        features = []
        for block in self.encoder:
            x = block(x)
            features.append(x)
        for deconv, block, skip in zip(self.enlarge, self.decoder, reversed(features[:-1])):
            x = block(torch.cat([skip, deconv(x)], 1))
        return {DECODER_FEATURE: x}


class SegNet(BaseBackbone):
    """SegNet: VGG-16's convolutions and a mirrored decoder, which upsamples with the max-pooling indices."""

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__([DECODER_FEATURE], [width], [1], size_divisibility=2 ** len(_VGG16_DEPTHS))
        widths = [in_channels, width, 2 * width, 4 * width, 8 * width, 8 * width]
        stage_widths = []
        for (input_width, output_width), depth in zip(pairwise(widths), _VGG16_DEPTHS):
            stage_widths.append([input_width] + [output_width] * depth)
        self.encoder = nn.ModuleList(_build_conv_stack(*stage) for stage in stage_widths)
        # The segmentation head takes the place of the decoder's last convolution.
        stage_widths[0] = stage_widths[0][1:]
        self.decoder = nn.ModuleList(_build_conv_stack(*reversed(stage)) for stage in reversed(stage_widths))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        pooling_indices = []
        for stage in self.encoder:
            x, indices = F.max_pool2d(stage(x), 2, return_indices=True)
            pooling_indices.append(indices)
        for stage in self.decoder:
            x = stage(F.max_unpool2d(x, pooling_indices.pop(), 2))
        return {DECODER_FEATURE: x}


@BACKBONE_REGISTRY.register()
def build_unet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> UNet:
    return UNet(input_shape.channels, cfg.MODEL.BASELINE.WIDTH)


@BACKBONE_REGISTRY.register()
def build_r2unet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> UNet:
    return UNet(input_shape.channels, cfg.MODEL.BASELINE.WIDTH, _RecurrentBlock)


@BACKBONE_REGISTRY.register()
def build_unetplusplus_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> UNetPlusPlus:
    return UNetPlusPlus(input_shape.channels, cfg.MODEL.BASELINE.WIDTH // 2)


@BACKBONE_REGISTRY.register()
def build_resunet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResUNet:
    return ResUNet(input_shape.channels, cfg.MODEL.BASELINE.WIDTH)


@BACKBONE_REGISTRY.register()
def build_segnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> SegNet:
    return SegNet(input_shape.channels, cfg.MODEL.BASELINE.WIDTH)
