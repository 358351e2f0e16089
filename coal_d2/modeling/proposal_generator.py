"""A region proposal network that is accurate enough for the second stage to need only a few proposals."""

import math
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torch.nn import functional as F
from torchvision.ops import nms

from coal_d2.structures.boxes import compute_box_iou

_PRIOR_PROBABILITY = 0.02  # The objectness of an untrained head.
_CROWDED_INSTANCE_COUNT = 10  # Above this many instances in an image, each has less weight in the loss.
_GIOU_EPSILON = 1e-7

# Anchor assignment ranks the anchors nearest to each ground-truth box by
# (IoU + offset) ** IoU exponent * objectness ** score exponent * exp(-decay * squared distance).
_CANDIDATE_ANCHOR_COUNT = 64
_IOU_OFFSET = 0.01
_IOU_EXPONENT = 3
_SCORE_EXPONENT = 0.3
_DISTANCE_DECAY = 6
# Distances are relative to the box's size, which is at least this, so that small boxes reach the adjacent cells.
_MIN_DISTANCE_UNIT = 16


class AnchorMatches(NamedTuple):
    """Pairs of an anchor and a ground-truth box that selected it.

    Attributes:
        anchor_indices: (P,) indices of the anchors.
        gt_boxes: (P, 4) XYXY ground-truth boxes.
        ious: (P,) IoU of each anchor's predicted box with its ground-truth box.
        is_assigned: (P,) booleans, false where another ground-truth box selected the anchor with a higher IoU.
    """

    anchor_indices: torch.Tensor
    gt_boxes: torch.Tensor
    ious: torch.Tensor
    is_assigned: torch.Tensor


def compute_giou_loss(boxes: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the (N,) generalized IoU losses of (N, 4) XYXY `boxes` against (N, 4) `targets`.

    fvcore's and torchvision's versions index by a boolean mask, which synchronizes a GPU with the host.
    """
    minimum = torch.minimum(boxes, targets)
    maximum = torch.maximum(boxes, targets)
    intersection_size = (minimum[:, 2:] - maximum[:, :2]).clamp(min=0)
    enclosing_size = maximum[:, 2:] - minimum[:, :2]
    box_size = boxes[:, 2:] - boxes[:, :2]
    target_size = targets[:, 2:] - targets[:, :2]
    sizes = torch.stack([intersection_size, enclosing_size, box_size, target_size])
    intersection, enclosing_area, box_area, target_area = sizes[..., 0] * sizes[..., 1]
    union = box_area + target_area - intersection
    return 1 - intersection / (union + _GIOU_EPSILON) + (enclosing_area - union) / (enclosing_area + _GIOU_EPSILON)


def _sample_box_centers(maps: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Return the (N, A) values of (N, H, W) `maps` at the centers of (N, A, 4) `boxes`."""
    centers = ((boxes[..., :2] + boxes[..., 2:]) / 2).nan_to_num()
    height, width = maps.shape[1:]
    columns = centers[..., 0].clamp(0, width - 1).long()
    rows = centers[..., 1].clamp(0, height - 1).long()
    return maps.flatten(1).gather(1, rows * width + columns)


def _flatten_predictions(
    logit_maps: list[torch.Tensor], delta_maps: list[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return an RPN head's outputs in anchor order, as float32 (N, A) logits and (N, A, 4) deltas."""
    logits = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in logit_maps], 1)
    deltas = torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in delta_maps], 1)
    return logits.float(), deltas.reshape(deltas.shape[0], -1, 4).float()


def _suppress_non_peaks(logit_map: torch.Tensor) -> torch.Tensor:
    """Set a logit to -inf if an adjacent cell has a higher one, since it would propose the same box."""
    local_maximum = F.max_pool2d(logit_map, kernel_size=3, stride=1, padding=1)
    return logit_map.masked_fill(logit_map < local_maximum, -math.inf)


@PROPOSAL_GENERATOR_REGISTRY.register()
class CoalRPN(RPN):
    """Detectron2's RPN head and anchors, trained so that objectness predicts a proposal's IoU with its instance.

    Each instance is assigned the few anchors that already predict it best. Every other anchor is a negative, so no
    sampling is needed. Low-scoring proposals are dropped, so the second stage's cost follows the instance count.
    """

    @configurable
    def __init__(self, *, positives_per_lump: int = 6, score_threshold: float = 0.1, **kwargs: Any) -> None:
        """
        Args:
            positives_per_lump: the number of anchors that each instance selects.
            score_threshold: at inference, only proposals with a higher objectness probability are returned.
            kwargs: passed to `RPN`.
        """
        super().__init__(**kwargs)
        self.positives_per_lump = positives_per_lump
        self.score_threshold = score_threshold
        prior_logit = math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY))
        nn.init.constant_(self.rpn_head.objectness_logits.bias, prior_logit)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "positives_per_lump": cfg.MODEL.RPN.POSITIVES_PER_LUMP,
            "score_threshold": cfg.MODEL.RPN.SCORE_THRESH_TEST,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, torch.Tensor],
        gt_instances: list[Instances] | None = None,
        ignore_mask: torch.Tensor | None = None,
    ) -> tuple[list[Instances], dict[str, torch.Tensor]]:
        """
        Args:
            images: the N input images.
            features: (N, C, H / stride, W / stride) feature maps by name.
            gt_instances: each image's "gt_boxes". Required in training.
            ignore_mask: (N, H, W) booleans, true where there may be unlabeled instances. A predicted box that is
                centered there is not a negative example, either here or in the ROI heads.

        Returns:
            Each image's "proposal_boxes" and "objectness_logits" by descending score, and the losses in training.
        """
        feature_maps = [features[name] for name in self.in_features]
        anchors = Boxes.cat(self.anchor_generator(feature_maps)).tensor
        logit_maps, delta_maps = self.rpn_head(feature_maps)
        if not self.training:
            logit_maps = [_suppress_non_peaks(logit_map) for logit_map in logit_maps]
        logits, deltas = _flatten_predictions(logit_maps, delta_maps)
        with torch.no_grad():
            boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors.repeat(len(deltas), 1))
            boxes = boxes.view_as(deltas)

        losses = {}
        if self.training:
            assert gt_instances is not None, "CoalRPN requires gt_instances in training"
            if ignore_mask is None:
                is_ignored = torch.zeros_like(logits, dtype=torch.bool)
            else:
                is_ignored = _sample_box_centers(ignore_mask, boxes)
            losses = self._compute_losses(anchors, logits, deltas, boxes, gt_instances, is_ignored)
            logits = logits.masked_fill(is_ignored, -math.inf)
        return self._select_proposals(boxes, logits.detach(), images.image_sizes), losses

    def _select_proposals(
        self, boxes: torch.Tensor, logits: torch.Tensor, image_sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        """Apply top-k selection, clipping and NMS to (N, A, 4) `boxes` with (N, A) `logits`.

        The whole batch is filtered at once, since each count that is read synchronizes a GPU with the host.
        """
        topk = min(self.pre_nms_topk[self.training], logits.shape[1])
        logits, topk_indices = logits.nan_to_num(-math.inf).topk(topk)
        boxes = boxes.gather(1, topk_indices[..., None].expand(-1, -1, 4)).nan_to_num().clamp_(min=0)
        for image_boxes, (height, width) in zip(boxes, image_sizes):
            image_boxes[:, 0::2].clamp_(max=width)
            image_boxes[:, 1::2].clamp_(max=height)
        is_valid = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(2)
        if not self.training:
            is_valid &= logits.sigmoid() > self.score_threshold
        valid_first_order = is_valid.byte().argsort(dim=1, descending=True, stable=True)

        proposals = []
        for index, valid_count in enumerate(is_valid.sum(1).tolist()):
            keep = valid_first_order[index, :valid_count]
            keep = keep[nms(boxes[index, keep], logits[index, keep], self.nms_thresh)]
            keep = keep[: self.post_nms_topk[self.training]]
            image_proposals = Instances(image_sizes[index])
            image_proposals.proposal_boxes = Boxes(boxes[index, keep])
            image_proposals.objectness_logits = logits[index, keep]
            proposals.append(image_proposals)
        return proposals

    @torch.no_grad()
    def match_anchors(
        self, anchors: torch.Tensor, scores: torch.Tensor, boxes: torch.Tensor, gt_boxes: torch.Tensor
    ) -> AnchorMatches:
        """Select `positives_per_lump` anchors for each ground-truth box of one image.

        Args:
            anchors: (A, 4) XYXY anchors.
            scores: (A,) objectness probabilities.
            boxes: (A, 4) predicted boxes.
            gt_boxes: (G, 4) ground-truth boxes.
        """
        anchor_centers = (anchors[:, :2] + anchors[:, 2:]).T / 2
        gt_centers = (gt_boxes[:, :2, None] + gt_boxes[:, 2:, None]) / 2
        distance_units = (gt_boxes[:, 2:] - gt_boxes[:, :2]).clamp(min=_MIN_DISTANCE_UNIT)
        offsets = (anchor_centers - gt_centers) / distance_units[:, :, None]  # (G, 2, A)
        candidate_count = min(_CANDIDATE_ANCHOR_COUNT, len(anchors))
        squared_distances, candidates = offsets.square().sum(1).topk(candidate_count, largest=False, sorted=False)

        candidate_ious = compute_box_iou(gt_boxes[:, None], boxes[candidates])
        alignment = (
            (candidate_ious + _IOU_OFFSET) ** _IOU_EXPONENT
            * scores[candidates] ** _SCORE_EXPONENT
            * torch.exp(-_DISTANCE_DECAY * squared_distances)
        )
        positive_count = min(self.positives_per_lump, candidate_count)
        selected = alignment.topk(positive_count).indices
        anchor_indices = candidates.gather(1, selected).flatten()
        ious = candidate_ious.gather(1, selected).flatten()

        max_ious = torch.zeros_like(scores).scatter_reduce(0, anchor_indices, ious, "amax")
        matched_boxes = gt_boxes[:, None].expand(-1, positive_count, -1).flatten(0, 1)
        return AnchorMatches(anchor_indices, matched_boxes, ious, is_assigned=ious >= max_ious[anchor_indices])

    def _match_batch(
        self, anchors: torch.Tensor, scores: torch.Tensor, boxes: torch.Tensor, gt_instances: list[Instances]
    ) -> AnchorMatches:
        """Concatenate the matches of all images, with `anchor_indices` into the flattened (N * A) anchors."""
        batch_matches = []
        for index, instances in enumerate(gt_instances):
            matches = self.match_anchors(anchors, scores[index], boxes[index], instances.gt_boxes.tensor)
            batch_matches.append(matches._replace(anchor_indices=matches.anchor_indices + index * len(anchors)))
        return AnchorMatches(*(torch.cat(field) for field in zip(*batch_matches)))

    def _compute_losses(
        self,
        anchors: torch.Tensor,
        logits: torch.Tensor,
        deltas: torch.Tensor,
        boxes: torch.Tensor,
        gt_instances: list[Instances],
        is_ignored: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        """Return the losses of (N, A) `logits` and (N, A, 4) `deltas`, which decode to `boxes`."""
        scores = logits.detach().sigmoid()
        matches = self._match_batch(anchors, scores, boxes, gt_instances)
        # A crowded image has more weight than a sparse one, but sublinearly, so that gravel does not dominate.
        image_weights = torch.tensor([(len(instances) + _CROWDED_INSTANCE_COUNT) ** -0.5 for instances in gt_instances])
        image_weights = (image_weights / image_weights.mean()).to(logits.device, non_blocking=True)
        match_weights = matches.is_assigned * image_weights[matches.anchor_indices // len(anchors)]
        normalizer = match_weights.sum().clamp(min=self.positives_per_lump * len(gt_instances))

        # Quality focal loss, in which easy negatives have almost no weight.
        target_scores = torch.zeros_like(scores).flatten()
        target_scores = target_scores.scatter_reduce(0, matches.anchor_indices, matches.ious, "amax").view_as(scores)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
        focal_weights = (logits.sigmoid() - target_scores).square()
        is_supervised = ~is_ignored | (target_scores > 0)
        objectness_loss = (cross_entropy * focal_weights * is_supervised * image_weights[:, None]).sum()

        positive_boxes = self.box2box_transform.apply_deltas(
            deltas.flatten(0, 1)[matches.anchor_indices], anchors[matches.anchor_indices % len(anchors)]
        )
        localization_loss = (compute_giou_loss(positive_boxes, matches.gt_boxes) * match_weights).sum()

        losses = {"loss_rpn_cls": objectness_loss / normalizer, "loss_rpn_loc": localization_loss / normalizer}
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}
