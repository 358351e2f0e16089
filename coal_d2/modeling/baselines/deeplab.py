"""DeepLabV3+, from segmentation-models-pytorch."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import DECODER_FEATURE, BaseBackbone
from coal_d2.modeling.baselines.libraries import import_model_library

_OUT_CHANNELS = 16


class DeepLabV3Plus(BaseBackbone):
    """Maps (N, C, H, W) BGR images to {"decoded": (N, 16, H, W)}."""

    def __init__(self, encoder: str, pretrained: bool = False, in_channels: int = 3) -> None:
        """
        Args:
            encoder: an encoder name of segmentation-models-pytorch.
            pretrained: whether to download the encoder's ImageNet weights.
        """
        super().__init__([DECODER_FEATURE], [_OUT_CHANNELS], [1], size_divisibility=16)
        weights = "imagenet" if pretrained else None
        with import_model_library("segmentation_models_pytorch", encoder, pretrained) as smp:
            self.body = smp.DeepLabV3Plus(
                encoder, encoder_weights=weights, in_channels=in_channels, classes=_OUT_CHANNELS
            )

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        rgb = x.flip(1)
        return {DECODER_FEATURE: F.relu(self.body(rgb))}


@BACKBONE_REGISTRY.register()
def build_deeplabv3plus_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> DeepLabV3Plus:
    return DeepLabV3Plus(cfg.MODEL.BASELINE.ENCODER, cfg.MODEL.BASELINE.PRETRAINED, input_shape.channels)
