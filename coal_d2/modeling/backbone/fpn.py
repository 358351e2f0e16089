"""Detectron2's FPN over any bottom-up backbone."""

from detectron2.config import CfgNode
from detectron2.modeling import FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7


def is_retinanet(cfg: CfgNode) -> bool:
    """Return whether the model is a RetinaNet, whose pyramid levels are in MODEL.RETINANET.IN_FEATURES."""
    return cfg.MODEL.META_ARCHITECTURE == "RetinaNet"


def build_fpn(cfg: CfgNode, bottom_up: Backbone) -> FPN:
    """Build the FPN that MODEL.FPN describes. It ends at P6, or at P7 for a RetinaNet, as it does over a ResNet."""
    input_shapes = bottom_up.output_shape()
    if is_retinanet(cfg):
        top_block = LastLevelP6P7(input_shapes["res5"].channels, cfg.MODEL.FPN.OUT_CHANNELS)
    else:
        top_block = LastLevelMaxPool()
    return FPN(
        bottom_up=bottom_up,
        in_features=cfg.MODEL.FPN.IN_FEATURES or list(input_shapes),
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=top_block,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
