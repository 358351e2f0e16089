"""The head that segments the surface into empty belt, fines and coarse material."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import ImageList
from torch import nn
from torch.nn import functional as F

from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, LABEL_STRIDE, LOAD, SURFACE_STRIDE, UNKNOWN

_LOGIT_COUNT = 2
_LABELS_PER_CELL = SURFACE_STRIDE // LABEL_STRIDE  # Along each axis.


class SurfaceHead(nn.Module):
    """Predicts two logits for each cell of 8x8 pixels: that it has material, and that the material is fines."""

    def __init__(self, input_shape: dict[str, ShapeSpec], loss_weight: float = 1.0) -> None:
        """
        Args:
            input_shape: the backbone's output shapes. The coarsest feature with a stride of at most 8 is used.
            loss_weight: multiplies the loss.
        """
        super().__init__()
        candidate_names = [name for name, shape in input_shape.items() if shape.stride <= SURFACE_STRIDE]
        if not candidate_names:
            raise ValueError(f"MODEL.GROUND requires a feature with a stride of at most {SURFACE_STRIDE}")
        self.in_feature = max(candidate_names, key=lambda name: input_shape[name].stride)
        feature_shape = input_shape[self.in_feature]
        self.pool_size = SURFACE_STRIDE // feature_shape.stride
        self.loss_weight = loss_weight
        self.predictor = nn.Conv2d(feature_shape.channels, _LOGIT_COUNT, 1)

    def forward(self, features: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return (N, 2, H / 8, W / 8) logits."""
        x = features[self.in_feature]
        if self.pool_size > 1:
            x = F.avg_pool2d(x, self.pool_size, ceil_mode=True)
        return self.predictor(x)

    def losses(self, features: dict[str, torch.Tensor], inputs: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
        """Return the binary cross-entropy of both logits, summed over them and averaged over all cells.

        A LOAD label supervises only the first logit, as does EMPTY_BELT. An UNKNOWN label supervises neither.

        Args:
            features: the backbone's outputs.
            inputs: the model's inputs. Each may have "surface", an (H / 4, W / 4) uint8 map of the labels in
                `structures.surface`.
        """
        logits = self(features).float()
        labels = _stack_labels(inputs, logits.shape[2:]).to(logits.device, non_blocking=True)
        one_hot = torch.stack([labels == label for label in (EMPTY_BELT, FINES, COARSE, LOAD)], 1).float()
        # The fraction of each cell that has each label.
        empty, fines, coarse, load = F.avg_pool2d(one_hot, _LABELS_PER_CELL).unbind(1)
        positive_weights = torch.stack([fines + coarse + load, fines], 1)
        negative_weights = torch.stack([empty, coarse], 1)
        cross_entropy = positive_weights * F.softplus(-logits) + negative_weights * F.softplus(logits)
        return {"loss_ground": cross_entropy.mean() * _LOGIT_COUNT * self.loss_weight}


def _stack_labels(inputs: Sequence[dict[str, Any]], logit_size: tuple[int, int]) -> torch.Tensor:
    """Batch the inputs' surface labels, padded with UNKNOWN to cover logits of (height, width) `logit_size`."""
    unlabeled = torch.full((1, 1), UNKNOWN, dtype=torch.uint8)
    label_maps = [model_input.get("surface", unlabeled) for model_input in inputs]
    labels = ImageList.from_tensors(label_maps, pad_value=UNKNOWN).tensor
    bottom_padding = _LABELS_PER_CELL * logit_size[0] - labels.shape[1]
    right_padding = _LABELS_PER_CELL * logit_size[1] - labels.shape[2]
    return F.pad(labels, (0, right_padding, 0, bottom_padding), value=UNKNOWN)


def build_surface_head(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> SurfaceHead | None:
    """Build the surface head, or return None if MODEL.GROUND.ENABLED is false."""
    if not cfg.MODEL.GROUND.ENABLED:
        return None
    return SurfaceHead(input_shape, cfg.MODEL.GROUND.LOSS_WEIGHT)
