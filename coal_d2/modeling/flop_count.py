"""The computational cost of a model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from coal_d2.modeling.baselines.timm_backbone import TimmBackbone
from coal_d2.modeling.meta_arch.torch_backend import override_detection_limits
from coal_d2.modeling.proposal_generator import CoalRPN
from coal_d2.modeling.stages import build_dense_stage

_PROBE_SIZE = 128  # the cost of a convolution is proportional to the pixel count, so a small frame suffices
_PROPOSALS_PER_INSTANCE = 3  # typical of CoalRPN
_FLOPS_PER_MAC = 2


def _make_input_formula(macs_per_element: int) -> Callable[..., int]:
    def count_flops(input_shape: Sequence[int], *args: Any, **kwargs: Any) -> int:
        return _FLOPS_PER_MAC * macs_per_element * math.prod(input_shape)

    return count_flops


def _make_output_formula(macs_per_element: int) -> Callable[..., int]:
    def count_flops(*args: Any, out_shape: Sequence[int], **kwargs: Any) -> int:
        return _FLOPS_PER_MAC * macs_per_element * math.prod(out_shape)

    return count_flops


# torch counts only convolutions and matrix products. These are the other costs that fvcore counts, and with it the
# tables of Detectron2's model zoo.
_ELEMENTWISE_FORMULAS = {
    torch.ops.aten.native_batch_norm: _make_input_formula(2),
    torch.ops.aten._native_batch_norm_legit_no_training: _make_input_formula(2),
    torch.ops.aten.cudnn_batch_norm: _make_input_formula(2),
    torch.ops.aten.native_group_norm: _make_input_formula(5),
    torch.ops.aten.native_layer_norm: _make_input_formula(5),
    torch.ops.aten.upsample_nearest2d: _make_output_formula(1),
    torch.ops.aten._unsafe_index: _make_output_formula(1),  # what the counter decomposes nearest upsampling into
    torch.ops.aten.upsample_bilinear2d: _make_output_formula(4),
}


@torch.no_grad()
def count_gmacs(network: nn.Module, height: int = 480, width: int = 640, instance_count: int = 10) -> float:
    """Return the billions of multiply-accumulates for one network input.

    Args:
        network: a detector or a semantic model, in eval mode.
        height: the input height, in pixels.
        width: the input width, in pixels.
        instance_count: the number of instances in the input.
    """
    may_have_attention = any(isinstance(module, TimmBackbone) for module in network.modules())
    probe_height, probe_width = (height, width) if may_have_attention else (_PROBE_SIZE, _PROBE_SIZE)
    frame = torch.zeros(1, probe_height, probe_width, len(network.pixel_mean), dtype=torch.uint8, device=network.device)
    with FlopCounterMode(display=False, custom_mapping=_ELEMENTWISE_FORMULAS) as counter:
        build_dense_stage(network)(frame)
    flops = counter.get_total_flops() * height * width / (probe_height * probe_width)

    if hasattr(network, "roi_heads"):
        rpn = network.proposal_generator
        # Detectron2's RPN has no score threshold, so it always returns its top-k.
        is_thresholded = isinstance(rpn, CoalRPN)
        proposal_count = _PROPOSALS_PER_INSTANCE * instance_count if is_thresholded else rpn.post_nms_topk[False]
        flops_per_proposal, flops_per_mask = _count_roi_flops(network)
        flops += proposal_count * flops_per_proposal + instance_count * flops_per_mask
    return flops / _FLOPS_PER_MAC / 1e9


def _count_roi_flops(network: nn.Module) -> tuple[int, int]:
    """Return the FLOPs of one proposal and of one mask. The ROI heads are run as they are, so any kind is supported."""
    device = network.device
    image_size = (_PROBE_SIZE, _PROBE_SIZE)
    features = {}
    for name, shape in network.backbone.output_shape().items():
        side = _PROBE_SIZE // shape.stride
        features[name] = torch.zeros(1, shape.channels, side, side, device=device)
    boxes = Boxes(torch.tensor([[0.0, 0.0, _PROBE_SIZE, _PROBE_SIZE]], device=device))

    proposals = Instances(image_size, proposal_boxes=boxes, objectness_logits=torch.zeros(1, device=device))
    with (
        override_detection_limits(network, topk_multiplier=1, min_score=1, max_count=0),  # so that no mask is computed
        FlopCounterMode(display=False) as box_counter,
    ):
        network.roi_heads(ImageList(torch.empty(0), [image_size]), features, [proposals])

    instances = Instances(image_size, pred_boxes=boxes, pred_classes=torch.zeros(1, dtype=torch.long, device=device))
    with FlopCounterMode(display=False) as mask_counter:
        network.roi_heads.forward_with_given_boxes(features, [instances])
    return box_counter.get_total_flops(), mask_counter.get_total_flops()
