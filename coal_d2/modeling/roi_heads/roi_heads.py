"""ROI heads with class-agnostic NMS, fast pooling on a CPU, and a cheaper mask head for small boxes."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Boxes, Instances
from torch import nn
from torchvision.ops import nms

from coal_d2.modeling.roi_heads.mask_head import MultiscaleMaskHead, SmallMaskHead
from coal_d2.modeling.roi_heads.pooler import TablePooler

_SMALL_MASK_LOSS_WEIGHT = 0.25  # low, so that the full mask head dominates the features' gradient
_DEFAULT_SAMPLING_RATIO = 2  # replaces Detectron2's adaptive ratio of 0, which a fixed table of taps cannot express
_HARD_NEGATIVE_POOL_RATIO = 1.5  # negatives are sampled from this many times as many top-scoring candidates
_MASK_ROI_MULTIPLE = 8  # each new batch size builds new kernels, so ROI counts are rounded down to a multiple of this


@ROI_HEADS_REGISTRY.register()
class CoalROIHeads(StandardROIHeads):
    """StandardROIHeads with NMS across classes, so that no instance is both coal and gangue.

    As in StandardROIHeads, a detection's score is its class probability.
    """

    @configurable
    def __init__(
        self,
        *,
        mask_rois_per_image: int = 32,
        small_box_size: int = 0,
        small_mask_pooler: TablePooler | None = None,
        small_mask_head: SmallMaskHead | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            mask_rois_per_image: the maximum number of ROIs that the mask head trains on, averaged over the batch.
            small_box_size: boxes with an area below the square of this use the small pooler and head. 0 disables them.
            small_mask_pooler: a pooler of lower resolution than `mask_pooler`.
            small_mask_head: a mask head for that pooler, with the output size of `mask_head`.
            kwargs: the arguments of StandardROIHeads.
        """
        super().__init__(**kwargs)
        self.mask_rois_per_image = mask_rois_per_image
        self.small_box_size = small_box_size
        self.small_mask_pooler = small_mask_pooler
        self.small_mask_head = small_mask_head

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        arguments = super().from_config(cfg, input_shape)
        box_in_features = cfg.MODEL.ROI_HEADS.IN_FEATURES
        arguments["box_pooler"] = _build_table_pooler(cfg.MODEL.ROI_BOX_HEAD, box_in_features, input_shape)
        if not cfg.MODEL.MASK_ON:
            return arguments
        mask_cfg = cfg.MODEL.ROI_MASK_HEAD
        mask_in_features = mask_cfg.IN_FEATURES or box_in_features
        arguments["mask_in_features"] = mask_in_features
        arguments["mask_rois_per_image"] = mask_cfg.ROIS_PER_IMAGE
        if mask_cfg.POOLER_TYPE:  # PointRend has no pooler, and samples the features itself
            arguments["mask_pooler"] = _build_table_pooler(mask_cfg, mask_in_features, input_shape)
        if cfg.MODEL.SMALL_MASK_HEAD.ENABLED:
            arguments |= cls._init_small_mask_head(cfg, arguments, input_shape[mask_in_features[0]].channels)
        return arguments

    @classmethod
    def _init_small_mask_head(cls, cfg: CfgNode, arguments: dict[str, Any], channel_count: int) -> dict[str, Any]:
        mask_head = arguments["mask_head"]
        if not isinstance(mask_head, MultiscaleMaskHead):
            raise ValueError("MODEL.SMALL_MASK_HEAD needs MODEL.ROI_MASK_HEAD.NAME MultiscaleMaskHead")
        sampler = arguments["mask_pooler"].sampler
        resolution = cfg.MODEL.SMALL_MASK_HEAD.POOLER_RESOLUTION
        pooled_shape = ShapeSpec(channels=channel_count, height=resolution, width=resolution)
        return {
            "small_box_size": cfg.MODEL.SMALL_MASK_HEAD.BOX_SIZE,
            "small_mask_pooler": TablePooler(resolution, sampler.strides, sampler.sampling_ratio),
            "small_mask_head": SmallMaskHead(2 * sampler.resolution, **mask_head.from_config(cfg, pooled_shape)),
        }

    def predict_candidates(self, features: dict[str, torch.Tensor], proposals: list[Instances]) -> list[Instances]:
        """Return one detection for each proposal, in the same order, before thresholding and NMS.

        Returns:
            For each image, `pred_boxes`, `pred_classes`, and the class probabilities as `scores`.
        """
        predictions = self._run_box_head(features, proposals)
        batch_boxes = self.box_predictor.predict_boxes(predictions, proposals)
        batch_probabilities = self.box_predictor.predict_probs(predictions, proposals)
        candidates = []
        for image_proposals, boxes, probabilities in zip(proposals, batch_boxes, batch_probabilities):
            scores, classes = probabilities[:, :-1].max(dim=1)
            if boxes.shape[1] > 4:  # class-specific regression
                boxes = boxes.unflatten(1, (-1, 4))[torch.arange(len(boxes), device=boxes.device), classes]
            height, width = image_proposals.image_size
            boxes = boxes.nan_to_num().clamp_(min=0)
            boxes[:, 0::2].clamp_(max=width)
            boxes[:, 1::2].clamp_(max=height)
            candidates.append(Instances((height, width), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes))
        return candidates

    def select_detections(self, candidates: Instances) -> Instances:
        """Apply the score threshold, class-agnostic NMS and top-k to one image's candidates."""
        predictor = self.box_predictor
        is_valid = (candidates.scores > predictor.test_score_thresh) & candidates.pred_boxes.nonempty()
        indices = is_valid.nonzero()[:, 0]
        keep = nms(candidates.pred_boxes.tensor[indices], candidates.scores[indices], predictor.test_nms_thresh)
        if predictor.test_topk_per_image >= 0:
            keep = keep[: predictor.test_topk_per_image]
        return candidates[indices[keep]]

    def _sample_proposals(
        self, matched_idxs: torch.Tensor, matched_labels: torch.Tensor, gt_classes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sample only hard negatives. Proposals are sorted by objectness, and the late negatives are empty belt."""
        max_positive_count = int(self.batch_size_per_image * self.positive_fraction)
        positive_count = (matched_labels == 1).sum().clamp(max=max_positive_count)
        negative_count = self.batch_size_per_image - positive_count
        is_negative = matched_labels == 0
        is_easy = is_negative & (is_negative.cumsum(0) > _HARD_NEGATIVE_POOL_RATIO * negative_count)
        return super()._sample_proposals(matched_idxs, matched_labels.masked_fill(is_easy, -1), gt_classes)

    def _run_box_head(self, features: dict[str, torch.Tensor], proposals: list[Instances]) -> tuple[torch.Tensor, ...]:
        """Return class logits and box deltas, in float32 under autocast too."""
        levels = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(levels, [image.proposal_boxes for image in proposals])
        return tuple(output.float() for output in self.box_predictor(self.box_head(pooled)))

    def _forward_box(self, features: dict[str, torch.Tensor], proposals: list[Instances]) -> Any:
        if not self.training:
            return [self.select_detections(candidates) for candidates in self.predict_candidates(features, proposals)]
        if self.train_on_pred_boxes:
            return super()._forward_box(features, proposals)
        return self.box_predictor.losses(self._run_box_head(features, proposals), proposals)

    def _forward_mask(self, features: dict[str, torch.Tensor], instances: list[Instances]) -> Any:
        if not self.mask_on:
            return {} if self.training else instances
        if self.training:
            return self._compute_mask_losses(features, instances)
        if self.small_box_size:
            return self._predict_masks_by_size(features, instances)
        return super()._forward_mask(features, instances)

    def _compute_mask_losses(
        self, features: dict[str, torch.Tensor], proposals: list[Instances]
    ) -> dict[str, torch.Tensor]:
        proposals = self._sample_mask_rois(proposals)
        if self.mask_pooler is None:
            return self.mask_head(features, proposals)
        levels = [features[name] for name in self.mask_in_features]
        pooled = self.mask_pooler(levels, [image.proposal_boxes for image in proposals])
        losses = self.mask_head(pooled, proposals)
        if self.small_box_size:
            losses["loss_small_mask"] = self._compute_small_mask_loss(levels, proposals)
        return losses

    def _sample_mask_rois(self, proposals: list[Instances]) -> list[Instances]:
        """Return a random subset of the foreground proposals."""
        classes = torch.cat([image.gt_classes for image in proposals]).cpu()  # on the host: one GPU synchronization
        foreground_indices = (classes < self.num_classes).nonzero()[:, 0]
        roi_count = min(len(foreground_indices), self.mask_rois_per_image * len(proposals))
        if roi_count >= _MASK_ROI_MULTIPLE:
            roi_count -= roi_count % _MASK_ROI_MULTIPLE
        permutation = torch.randperm(len(foreground_indices))
        return _select_proposals(proposals, foreground_indices[permutation[:roi_count]])

    def _compute_small_mask_loss(self, levels: list[torch.Tensor], proposals: list[Instances]) -> torch.Tensor:
        """Train on the smaller half of the ROIs, so that the head tracks the features even if no box is small."""
        assert self.small_mask_pooler is not None
        assert self.small_mask_head is not None
        areas = torch.cat([image.proposal_boxes.area() for image in proposals]).cpu()
        # All small boxes tie, and the noise breaks the tie.
        order = (areas.clamp(min=self.small_box_size**2) + torch.rand(len(areas))).argsort()
        proposals = _select_proposals(proposals, order[: (len(order) + 1) // 2])
        pooled = self.small_mask_pooler(levels, [image.proposal_boxes for image in proposals])
        return _SMALL_MASK_LOSS_WEIGHT * self.small_mask_head(pooled, proposals)["loss_mask"]

    def _predict_masks_by_size(self, features: dict[str, torch.Tensor], instances: list[Instances]) -> list[Instances]:
        assert self.small_mask_pooler is not None
        assert self.small_mask_head is not None
        levels = [features[name] for name in self.mask_in_features]
        small_selections = [image.pred_boxes.area() < self.small_box_size**2 for image in instances]
        large_instances = [image[~is_small] for image, is_small in zip(instances, small_selections)]
        small_instances = [image[is_small] for image, is_small in zip(instances, small_selections)]
        large_masks = _predict_masks(self.mask_pooler, self.mask_head, levels, large_instances)
        small_masks = _predict_masks(self.small_mask_pooler, self.small_mask_head, levels, small_instances)
        for index, image in enumerate(instances):
            original_order = small_selections[index].byte().argsort(stable=True).argsort()
            image.pred_masks = torch.cat([large_masks[index], small_masks[index]])[original_order]
        return instances


def _build_table_pooler(head_cfg: CfgNode, in_features: list[str], input_shape: dict[str, ShapeSpec]) -> TablePooler:
    strides = [input_shape[name].stride for name in in_features]
    return TablePooler(head_cfg.POOLER_RESOLUTION, strides, head_cfg.POOLER_SAMPLING_RATIO or _DEFAULT_SAMPLING_RATIO)


def _predict_masks(
    pooler: nn.Module, mask_head: nn.Module, levels: list[torch.Tensor], instances: list[Instances]
) -> list[torch.Tensor]:
    pooled = pooler(levels, [image.pred_boxes for image in instances])
    return [image.pred_masks for image in mask_head(pooled, instances)]


def _select_proposals(proposals: list[Instances], indices: torch.Tensor) -> list[Instances]:
    """Select by `indices`, a CPU tensor that indexes the concatenation of all images' proposals."""
    counts = [len(image) for image in proposals]
    is_selected = torch.zeros(sum(counts), dtype=torch.bool).index_fill_(0, indices, True)
    selected_proposals = []
    for image, image_selection in zip(proposals, is_selected.split(counts)):
        image_indices = image_selection.nonzero()[:, 0].to(image.gt_classes.device, non_blocking=True)
        selected_proposals.append(image[image_indices])
    return selected_proposals
