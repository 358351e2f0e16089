"""DIRU-Net: a U-Net of depthwise inverted residual blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import DECODER_FEATURE, BaseBackbone, get_freeze_at
from coal_d2.modeling.backbone.depthwise import DilatedDepthwise
from coal_d2.modeling.layers import Activation, build_conv_unit, upsample_2x


class DIRBlock(nn.Module):
    """The depthwise inverted residual block.

    It computes `hidden = act(conv1x1(x)) + skip` and `out = act(hidden + pointwise(depthwise(hidden)))`.
    The residual sum is omitted if `width` differs from `out_channels`.
    """

    def __init__(
        self, in_channels: int, width: int, out_channels: int, activation: Activation, dilation: int, norm: str
    ) -> None:
        """
        Args:
            width: the channel count of `hidden`, and of the skip connection.
            dilation: the dilation of the 3x3 depthwise convolution.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        super().__init__()
        self.entry = build_conv_unit(in_channels, width, 1, norm=norm, activation=None)
        self.depthwise = DilatedDepthwise(width, dilation, norm=get_norm(norm, width), activation=activation)
        self.pointwise = build_conv_unit(width, out_channels, 1, norm=norm, activation=None)
        self.activation = activation
        self.residual = width == out_channels

    def forward(self, x: torch.Tensor, skip: torch.Tensor | None = None, upsample: str = "nearest") -> torch.Tensor:
        """
        Args:
            x: (N, in_channels, H, W), or half of that resolution if there is a `skip`.
            skip: the encoder's (N, width, H, W) features, in a decoder block.
            upsample: the interpolation mode, "nearest" or "bilinear".

        Returns:
            (N, out_channels, H, W) features.
        """
        # The paper upsamples first. Linear pointwise layers commute with upsampling, and cost a quarter before it.
        hidden = self.entry(x)
        if skip is None:
            hidden = self.activation(hidden)
        elif upsample == "nearest":
            # The activation commutes with nearest-neighbor upsampling too.
            hidden = upsample_2x(self.activation(hidden), skip, upsample) + skip
        else:
            hidden = self.activation(upsample_2x(hidden, skip, upsample)) + skip
        out = self.pointwise(self.depthwise(hidden))
        if self.residual:
            out = out + hidden
        return self.activation(out)


class DIRUNet(BaseBackbone):
    """Maps (N, C, H, W) to {"decoded": (N, widths[0], H, W)}, with ReLU at full resolution and Hardswish below."""

    @configurable
    def __init__(
        self,
        *,
        in_channels: int = 1,
        widths: Sequence[int] = (16, 32, 64, 128, 256, 512),
        dilation: int = 3,
        upsample: str = "nearest",
        contrast_stem: bool = False,
        norm: str = "BN",
        freeze_at: int = 0,
    ) -> None:
        """
        Args:
            in_channels: the channel count of the image.
            widths: the channel count of the stem, then of each encoder block.
            dilation: the dilation of the depthwise convolutions.
            upsample: the decoder's interpolation mode, "nearest" or "bilinear".
            contrast_stem: whether the stem is a `ContrastConv`.
            norm: a name that `detectron2.layers.get_norm` accepts.
            freeze_at: 1 freezes the stem, 2 the stem and the first encoder block, and so on.
        """
        stem_width, *encoder_widths = widths
        pooling_count = len(encoder_widths) - 1
        super().__init__([DECODER_FEATURE], [stem_width], [1], size_divisibility=2**pooling_count)
        if upsample not in ("nearest", "bilinear"):
            raise ValueError(f"DIRU-Net's upsample must be 'nearest' or 'bilinear', got '{upsample}'")
        self.upsample = upsample
        self.stem = build_conv_unit(in_channels, stem_width, norm=norm, remove_mean=contrast_stem)
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()
        for level, width in enumerate(encoder_widths):
            activation = F.relu_ if level == 0 else F.hardswish
            self.encoder.append(DIRBlock(widths[level], width, width, activation, dilation, norm))
            if level < pooling_count:
                out_channels = stem_width if level == 0 else width
                decoder_block = DIRBlock(encoder_widths[level + 1], width, out_channels, activation, dilation, norm)
                self.decoder.insert(0, decoder_block)
        self.freeze_layers([self.stem, *self.encoder][:freeze_at])

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        dirunet_cfg = cfg.MODEL.DIRUNET
        return {
            "in_channels": input_shape.channels,
            "widths": dirunet_cfg.WIDTHS,
            "dilation": dirunet_cfg.DILATION,
            "upsample": dirunet_cfg.UPSAMPLE,
            "contrast_stem": dirunet_cfg.CONTRAST_STEM,
            "norm": dirunet_cfg.NORM,
            "freeze_at": get_freeze_at(cfg),
        }

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.encoder[0](self.stem(x))
        skips = []
        for block in self.encoder[1:]:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for block in self.decoder:
            x = block(x, skips.pop(), self.upsample)
        return {DECODER_FEATURE: x}


@BACKBONE_REGISTRY.register()
def build_dirunet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DIRUNet:
    """Build DIRU-Net without its output convolution, which `CoalSemSegHead` holds."""
    return DIRUNet(cfg, input_shape)
