"""The multiscale mask head."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_MASK_HEAD_REGISTRY, BaseMaskRCNNHead
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.layers import build_conv_unit, upsample_2x


@ROI_MASK_HEAD_REGISTRY.register()
class MultiscaleMaskHead(BaseMaskRCNNHead):
    """A mask head that fuses three branches: at twice, half and the same resolution as the ROI features."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        conv_dim: int = 256,
        num_conv: int = 1,
        norm: str = "",
        **kwargs: Any,
    ) -> None:
        """
        Args:
            input_shape: the shape of the ROI features.
            num_classes: the number of foreground classes, or 1 for a class-agnostic mask.
            conv_dim: the channel count of the fused features. The fine and the coarse branch provide half each.
            num_conv: the number of 3x3 convolutions after the fusion.
            norm: a name that `detectron2.layers.get_norm` accepts.
        """
        super().__init__(**kwargs)
        in_channels = input_shape.channels
        half_dim = conv_dim // 2
        self.enlarge = nn.ConvTranspose2d(in_channels, half_dim, 2, stride=2)
        self.fine = build_conv_unit(half_dim, half_dim, norm=norm)
        self.coarse = nn.Sequential(
            build_conv_unit(in_channels, conv_dim, norm=norm),
            build_conv_unit(conv_dim, conv_dim - half_dim, norm=norm),
        )
        self.same = build_conv_unit(in_channels, conv_dim, norm=norm)
        self.fused = nn.Sequential(*(build_conv_unit(conv_dim, conv_dim, norm=norm) for _ in range(num_conv)))
        self.deconv = nn.ConvTranspose2d(conv_dim, half_dim, 2, stride=2)
        self.predictor = nn.Conv2d(half_dim, num_classes, 1)
        if not norm:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        nn.init.normal_(self.predictor.weight, std=0.01)
        nn.init.zeros_(self.predictor.bias)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        head_cfg = cfg.MODEL.ROI_MASK_HEAD
        return super().from_config(cfg, input_shape) | {
            "input_shape": input_shape,
            "num_classes": 1 if head_cfg.CLS_AGNOSTIC_MASK else cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "conv_dim": head_cfg.CONV_DIM,
            "num_conv": head_cfg.NUM_CONV,
            "norm": head_cfg.NORM,
        }

    def layers(self, x: torch.Tensor) -> torch.Tensor:
        """Map (N, C, M, M) ROI features to (N, num_classes, 2M, 2M) logits."""
        fine = self.fine(F.relu_(self.enlarge(x)))
        fine = F.avg_pool2d(fine, 2)
        coarse = self.coarse(F.avg_pool2d(x, 2, ceil_mode=True))
        coarse = upsample_2x(coarse, x)
        fused = self.fused(self.same(x) + torch.cat([fine, coarse], 1))
        return self.predictor(F.relu_(self.deconv(fused)))


class SmallMaskHead(MultiscaleMaskHead):
    """A mask head for boxes so small that a low pooler resolution loses no detail."""

    def __init__(self, output_size: int, input_shape: ShapeSpec, **kwargs: Any) -> None:
        """
        Args:
            output_size: the logits are resized to this height and width, to match those of the main mask head.
            input_shape: the shape of the ROI features, including their `width`.
            kwargs: passed to `MultiscaleMaskHead`.
        """
        super().__init__(input_shape=input_shape, **kwargs)
        # Bilinear resizing as a matrix product, since inference engines are slow to resize single-channel images.
        identity = torch.eye(2 * input_shape.width)
        resize_matrix = F.interpolate(identity[None], output_size, mode="linear")[0]
        self.register_buffer("stretch", resize_matrix, persistent=False)

    def layers(self, x: torch.Tensor) -> torch.Tensor:
        """Map (N, C, M, M) ROI features to (N, num_classes, output_size, output_size) logits."""
        logits = super().layers(x) @ self.stretch
        return (logits.transpose(2, 3) @ self.stretch).transpose(2, 3)
