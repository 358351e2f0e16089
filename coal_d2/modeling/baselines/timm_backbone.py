"""Any timm model as a backbone, with or without a neck."""

import math
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.base import STAGE_NAMES, STAGE_STRIDES, BaseBackbone
from coal_d2.modeling.backbone.fpn import build_fpn
from coal_d2.modeling.backbone.hrfpn import HRFPN
from coal_d2.modeling.baselines.libraries import import_model_library

# The options that enable dynamic input sizes in the ViT family and in the Swin family.
_DYNAMIC_SIZE_OPTIONS = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})
_PROBE_SIZE = (96, 160)


class TimmBackbone(BaseBackbone):
    """Maps (N, C, H, W) BGR images, as Detectron2 provides them, to res2..res5.

    A stride that the model lacks is resized from the nearest one, as ViTDet does for a plain ViT. A model with a
    fixed input size is applied to non-overlapping windows of that size.
    """

    def __init__(self, name: str, pretrained: bool = False, in_channels: int = 3) -> None:
        """
        Args:
            name: a timm model name.
            pretrained: whether to download its weights.
        """
        with import_model_library("timm", name, pretrained) as timm:
            body, window = _create_model(timm, name, pretrained=pretrained, features_only=True, in_chans=in_channels)
        indices = [_find_nearest_feature(body.feature_info.reduction(), stride) for stride in STAGE_STRIDES]
        channels = [body.feature_info.channels()[index] for index in indices]
        super().__init__(STAGE_NAMES, channels, STAGE_STRIDES, size_divisibility=STAGE_STRIDES[-1])
        self.body = body
        self.indices = indices
        self.window = window
        self.channels_last = getattr(body, "output_fmt", None) == "NHWC"

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        rgb = x.flip(1)
        if self.window is None:
            return dict(zip(STAGE_NAMES, self._extract_features(rgb)))
        return dict(zip(STAGE_NAMES, self._extract_windowed_features(rgb, *self.window)))

    def _extract_features(self, x: torch.Tensor) -> list[torch.Tensor]:
        body_outputs = self.body(x)
        features = []
        for index, stride in zip(self.indices, STAGE_STRIDES):
            feature = body_outputs[index]
            if self.channels_last:
                feature = feature.permute(0, 3, 1, 2)
            size = _compute_feature_size(x, stride)
            if feature.shape[2:] != size:
                feature = _resize_feature(feature, size)
            features.append(feature)
        return features

    def _extract_windowed_features(self, x: torch.Tensor, window_height: int, window_width: int) -> list[torch.Tensor]:
        padded = F.pad(x, (0, -x.shape[3] % window_width, 0, -x.shape[2] % window_height))
        # (N, rows, columns, C, window_height, window_width)
        windows = padded.unflatten(3, (-1, window_width)).unflatten(2, (-1, window_height)).permute(0, 2, 4, 1, 3, 5)
        features = []
        for window_features, stride in zip(self._extract_features(windows.flatten(0, 2)), STAGE_STRIDES):
            stitched = window_features.unflatten(0, windows.shape[:3]).permute(0, 3, 1, 4, 2, 5)
            stitched = _resize_feature(stitched.flatten(4).flatten(2, 3), _compute_feature_size(padded, stride))
            height, width = _compute_feature_size(x, stride)
            features.append(stitched[..., :height, :width])
        return features


def _create_model(timm: ModuleType, name: str, **kwargs: Any) -> tuple[nn.Module, tuple[int, int] | None]:
    """Return the model and its fixed (height, width) input size, which is None if it accepts any size."""
    if not timm.is_model(name):
        raise ValueError(f"timm has no model '{name}'")
    pretrained_cfg = timm.get_pretrained_cfg(name)
    if pretrained_cfg is None or not pretrained_cfg.fixed_input_size:
        return timm.create_model(name, **kwargs), None
    for options in _DYNAMIC_SIZE_OPTIONS:
        with suppress(TypeError, AssertionError, RuntimeError), torch.no_grad():
            model = timm.create_model(name, **kwargs, **options)
            # Some models accept the option and ignore it.
            model.eval()(torch.zeros(1, kwargs["in_chans"], *_PROBE_SIZE))
            return model.train(), None
    return timm.create_model(name, **kwargs), pretrained_cfg.input_size[1:]


def _find_nearest_feature(feature_strides: list[int], target_stride: int) -> int:
    """Return the index of the last feature whose stride is nearest to `target_stride` on a log scale."""
    last_index_by_stride = {stride: index for index, stride in enumerate(feature_strides)}
    nearest_stride = min(last_index_by_stride, key=lambda stride: abs(math.log(stride / target_stride)))
    return last_index_by_stride[nearest_stride]


def _resize_feature(x: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return F.interpolate(x, size, mode="bilinear").to(x.dtype)  # CUDA autocast returns float32.


def _compute_feature_size(images: torch.Tensor, stride: int) -> tuple[int, int]:
    return (images.shape[2] + stride - 1) // stride, (images.shape[3] + stride - 1) // stride


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    return TimmBackbone(cfg.MODEL.BASELINE.ENCODER, cfg.MODEL.BASELINE.PRETRAINED, input_shape.channels)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return build_fpn(cfg, build_timm_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_timm_hrfpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> HRFPN:
    return HRFPN(cfg, build_timm_backbone(cfg, input_shape))
