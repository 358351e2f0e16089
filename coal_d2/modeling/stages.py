"""A model as tensor-in, tensor-out stages in which no shape depends on the data, for export and FLOP counting.

Frames and features are channels-last, as in NumPy and OpenCV.
"""

import torch
from torch import nn
from torch.nn import functional as F


class _Stage(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.training = False


class _DenseStage(_Stage):
    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        # Engines are much faster with one scalar than with three equal per-channel values.
        is_uniform = len(network.pixel_mean.unique()) == len(network.pixel_std.unique()) == 1
        self.statistics_count = 1 if is_uniform else len(network.pixel_mean)

    def run_backbone(self, frame: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the backbone's features for a (1, H, W, C) uint8 frame."""
        mean = self.network.pixel_mean.flatten()[: self.statistics_count]
        std = self.network.pixel_std.flatten()[: self.statistics_count]
        normalized = (frame.to(mean.dtype) - mean) / std
        return self.network.backbone(normalized.permute(0, 3, 1, 2))

    def run_surface_head(self, features: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        """Return a list of the surface head's (1, 2, h, w) logits, which is empty for a model without that head."""
        head = getattr(self.network, "ground_head", None)
        return [] if head is None else [head(features)]


class SemanticStage(_DenseStage):
    """Maps a frame to (1, K + 2, H, W) probabilities and, optionally, (1, 2, h, w) surface logits."""

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.run_backbone(frame)
        return self.network.sem_seg_head.predict_probabilities(features), *self.run_surface_head(features)


class TrunkStage(_DenseStage):
    """Maps a frame to (1, h, w, C) maps: RPN logits, RPN deltas, pooled features and, optionally, surface logits."""

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.run_backbone(frame)
        rpn = self.network.proposal_generator
        logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
        # This pooling is an identity. Without it, OpenVINO converts the output of a fused sum to channels-first and
        # back, which takes a third of the graph's time.
        pooled_levels = [F.max_pool2d(features[name], 1) for name in self.pooled_features]
        outputs = [*logits, *deltas, *pooled_levels, *self.run_surface_head(features)]
        return tuple(output.permute(0, 2, 3, 1) for output in outputs)

    @property
    def pooled_features(self) -> list[str]:
        """The names of the levels that the ROI heads pool from."""
        roi_heads = self.network.roi_heads
        return sorted({*roi_heads.in_features, *getattr(roi_heads, "mask_in_features", ())})


class BoxStage(_Stage):
    """Maps (N, S, S, C) pooled features to class logits and box deltas."""

    def forward(self, rois: torch.Tensor) -> tuple[torch.Tensor, ...]:
        roi_heads = self.network.roi_heads
        return roi_heads.box_predictor(roi_heads.box_head(rois.permute(0, 3, 1, 2)))


class MaskStage(nn.Module):
    """Maps (N, S, S, C) pooled features to (N, 1 or K, M, M) mask probabilities."""

    def __init__(self, mask_head: nn.Module) -> None:
        super().__init__()
        self.mask_head = mask_head
        self.training = False

    def forward(self, rois: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.mask_head.layers(rois.permute(0, 3, 1, 2)).sigmoid(),)


class ClassifierStage(_Stage):
    """Maps the result of `extract_classifier_patches` to (N, K) class logits."""

    def forward(self, patches: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (self.network.classifier(patches),)


def build_dense_stage(network: nn.Module) -> nn.Module:
    """Return the stage that takes the frame."""
    return TrunkStage(network) if hasattr(network, "roi_heads") else SemanticStage(network)
