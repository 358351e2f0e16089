"""Loads the weights of a narrow MFCCM-Mask R-CNN into a wider and deeper one, preserving its outputs.

The narrow network, the source, is copied into a subset of the channels of the wide one, the target. Those channels
read the remaining, spare channels with weight 0. The spare channels keep their random initialization, so the zero
weights have a gradient in the first training step, and the spare channels have one from the second.

A block that only the target has adds `relu(gain * x + bias)` to the source's channels, with a gain of almost 0. With
a bias of 0, the first optimizer step would deactivate many of those ReLUs permanently. The bias is therefore
positive, and the layers that read the stage subtract the resulting offset through one spare channel that is constant.
Unlike a correction of their own biases, that is exact where they read zero padding.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.backbone.hrfpn import HRFPN
from coal_d2.modeling.backbone.mfccm import MFCCM, MFCCMBlock
from coal_d2.modeling.layers import ContrastConv
from coal_d2.modeling.roi_heads.mask_head import MultiscaleMaskHead

logger = logging.getLogger(__name__)

# The gain with which a residual layer that the source lacks adds to the source's channels.
# At exactly 0, its convolution would have no gradient.
_RESIDUAL_GAIN = 1e-4
_RESIDUAL_BIAS = 0.1  # Far above any learning rate.
_NORM_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var")


@torch.no_grad()
def load_widened_weights(wide_network: nn.Module, narrow_network: nn.Module) -> list[str]:
    """Set the weights of `wide_network` so that it computes the logits and box deltas of `narrow_network`.

    An optional head (mask, small mask or surface) is copied if both networks have it. A classifier is never copied,
    since it is fitted to each dataset.

    Args:
        wide_network: a Mask R-CNN with MFCCM and HR-FPN, which is modified in place.
        narrow_network: the same architecture, with at most as many channels and blocks.

    Returns:
        The names of the parameters of `wide_network` that have no source and keep their initialization, such as
        those that a subclass of `MFCCMBlock` adds. The outputs are preserved if those layers start as the identity.

    Raises:
        ValueError: if the networks differ in more than width and depth. `wide_network` is then unchanged.
    """
    widener = _Widener()
    widener.copy_network(wide_network, narrow_network)

    state_dict = wide_network.state_dict(keep_vars=True)
    for name, tensor in list(state_dict.items()):
        if tensor in widener.new_values:
            state_dict[name] = widener.new_values[tensor]
        else:
            del state_dict[name]
    wide_network.load_state_dict(state_dict, strict=False)

    unused_names = []
    for name, parameter in narrow_network.backbone.named_parameters(prefix="backbone"):
        if parameter not in widener.used_sources:
            unused_names.append(name)
    if unused_names:
        logger.warning("Cannot widen %d parameters, which are skipped: %s", len(unused_names), ", ".join(unused_names))
    parameter_names = [name for name, _ in wide_network.named_parameters()]
    return [name for name in parameter_names if name not in state_dict and not name.startswith("classifier.")]


def _validate_equal(name: str, *, source: object, target: object) -> None:
    if source != target:
        raise ValueError(f"{name} mismatch: source={source}, target={target}")


def _validate_type(name: str, expected_type: type, *, source: object, target: object) -> None:
    if not (isinstance(source, expected_type) and isinstance(target, expected_type)):
        raise ValueError(
            f"{name} must be {expected_type.__name__}: source={type(source).__name__}, target={type(target).__name__}"
        )


def _select_channels(target_count: int, source_count: int, groups: int = 1) -> torch.Tensor:
    """Return the indices of `source_count` target channels: the leading ones in each of `groups` equal groups."""
    if source_count > target_count:
        raise ValueError(f"channel count mismatch: source={source_count} exceeds target={target_count}")
    if target_count % groups or source_count % groups:
        raise ValueError(f"channel counts must be divisible by {groups}: source={source_count}, target={target_count}")
    return torch.arange(target_count).view(groups, -1)[:, : source_count // groups].flatten()


def _get_blocks(stage: nn.Sequential) -> list[MFCCMBlock]:
    """Return the MFCCM blocks of a stage. Any other layer after its first is assumed to keep the channel order."""
    return [layer for layer in stage if isinstance(layer, MFCCMBlock)]


def _get_convs(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


class _StageLayout(NamedTuple):
    """The location of the source's channels in the output of one of the target's stages.

    Attributes:
        indices: the channels that hold the source's output, plus the offset that the extra blocks add.
        constant_indices: one channel of constant value, or none if there is no offset.
        offset_ratio: the offset divided by that value.
    """

    indices: torch.Tensor
    constant_indices: torch.Tensor
    offset_ratio: float


class _Widener:
    """Computes the target's new weights without modifying the target.

    The `copy_*` methods take a target module, the corresponding source module and `in_indices`, the indices of the
    target's channels that hold the source's input. They return the indices that hold the source's output.

    Attributes:
        new_values: the new value of each of the target's tensors that changes.
        used_sources: the source's tensors that have been copied.
    """

    def __init__(self) -> None:
        self.new_values: dict[torch.Tensor, torch.Tensor] = {}
        self.used_sources: set[torch.Tensor] = set()

    def copy_network(self, target: nn.Module, source: nn.Module) -> None:
        feature_indices = self.copy_neck(target.backbone, source.backbone)
        _validate_equal("meta-architecture", source=type(source).__name__, target=type(target).__name__)
        self.copy_rpn(target.proposal_generator, source.proposal_generator, feature_indices)
        self.copy_roi_heads(target.roi_heads, source.roi_heads, feature_indices)
        if getattr(target, "ground_head", None) and source.ground_head:
            self.copy_predictor(
                "surface head", target.ground_head.predictor, source.ground_head.predictor, feature_indices
            )

    def copy_neck(self, target: HRFPN, source: HRFPN) -> torch.Tensor:
        """Copy the neck and its bottom-up backbone. All output levels use the same channel indices."""
        _validate_type("backbone", HRFPN, source=source, target=target)
        _validate_equal("HR-FPN in_features", source=source.in_features, target=target.in_features)
        if not set(source.paths) <= set(target.paths):
            raise ValueError(f"HR-FPN levels mismatch: source={list(source.paths)}, target={list(target.paths)}")
        layouts = self.copy_backbone(target.bottom_up, source.bottom_up)
        for level, source_paths in source.paths.items():
            for name, target_path, source_path in zip(target.in_features, target.paths[level], source_paths):
                out_indices = self.copy_layer(target_path, source_path, layouts[name].indices)
                self.subtract_offset(target_path, layouts[name])
            self.copy_refinement(target.refine[level], source.refine[level], out_indices)
        return out_indices

    def copy_refinement(self, target: nn.Sequential, source: nn.Sequential, indices: torch.Tensor) -> None:
        """Copy the norm and the optional stacked residual pooling (SRP) of one pyramid level."""
        self.copy_norm(target[0], source[0], indices)
        target_convs = _get_convs(target)
        source_convs = _get_convs(source)
        if not source_convs:
            for conv in target_convs:
                self.scale_residual(conv, indices)
            return
        self.copy_sequence("SRP", target_convs, source_convs, indices)

    def copy_backbone(self, target: MFCCM, source: MFCCM) -> dict[str, _StageLayout]:
        """Return the layout of each stage's output, by feature name."""
        _validate_type("bottom_up", MFCCM, source=source, target=target)
        in_channels = source.stages[0][0].in_channels
        _validate_equal("in_channels", source=in_channels, target=target.stages[0][0].in_channels)
        layout = _StageLayout(torch.arange(in_channels), torch.arange(0), 0.0)
        layouts = {}
        for name, target_stage, source_stage in zip(target.output_shape(), target.stages, source.stages):
            layout = self.copy_stage(name, target_stage, source_stage, layout)
            layouts[name] = layout
        return layouts

    def copy_stage(
        self, name: str, target: nn.Sequential, source: nn.Sequential, in_layout: _StageLayout
    ) -> _StageLayout:
        target_blocks = _get_blocks(target)
        source_blocks = _get_blocks(source)
        if len(source_blocks) > len(target_blocks):
            raise ValueError(
                f"{name} MFCCMBlock count mismatch: source={len(source_blocks)} exceeds target={len(target_blocks)}"
            )
        # Each shuffle moves the next finer subdivision of the channels to the front, where it selects the branch.
        groups = 1
        for target_block, source_block in zip(target_blocks, source_blocks):
            _validate_equal("branches", source=len(source_block.units), target=len(target_block.units))
            groups *= len(source_block.units)
        out_indices = _select_channels(target[0].out_channels, source[0].out_channels, groups)
        indices = self.copy_layer(target[0], source[0], in_layout.indices, out_indices)
        self.subtract_offset(target[0], in_layout)
        for target_block, source_block in zip(target_blocks, source_blocks):
            indices = self.copy_block(target_block, source_block, indices)

        extra_blocks = target_blocks[len(source_blocks) :]
        constant_indices = torch.arange(0)
        bias = 0.0
        if extra_blocks and len(out_indices) < target[0].out_channels:
            # The last channel is then a spare one.
            constant_indices = self.init_constant_channel(target, target[0].out_channels - 1)
            bias = _RESIDUAL_BIAS
        for extra_block in extra_blocks:
            indices = self.init_identity_block(extra_block, indices, bias)
        # The bias is added by each extra block to the source's channels, and by every layer to the constant channel.
        return _StageLayout(indices, constant_indices, len(extra_blocks) / (1 + len(target_blocks)))

    def init_constant_channel(self, stage: nn.Sequential, channel_index: int) -> torch.Tensor:
        """Make one channel of the stage's first layer constant through all blocks, and return its final index."""
        indices = torch.tensor([channel_index])
        self.scale_residual(stage[0], indices, _RESIDUAL_BIAS)
        for block in _get_blocks(stage):
            indices = self.init_identity_block(block, indices, _RESIDUAL_BIAS)
        return indices

    def subtract_offset(self, conv: nn.Module, in_layout: _StageLayout) -> None:
        """Cancel the offset in the input of a convolution that reads a stage's output."""
        weight = self.get_new_value(conv.weight)
        response = weight[:, in_layout.indices].sum(1, keepdim=True)
        weight[:, in_layout.constant_indices] -= in_layout.offset_ratio * response

    def copy_block(self, target: MFCCMBlock, source: MFCCMBlock, in_indices: torch.Tensor) -> torch.Tensor:
        branch_count = len(target.units)
        unit_indices = in_indices[: source.width]  # The same offsets apply in every branch.
        for target_unit, source_unit in zip(target.units, source.units):
            self.copy_layer(target_unit, source_unit, unit_indices, unit_indices)
        # Both blocks shuffle: channel c of branch b becomes channel c * branch_count + b.
        return (unit_indices[:, None] * branch_count + torch.arange(branch_count)).flatten()

    def init_identity_block(self, block: MFCCMBlock, in_indices: torch.Tensor, bias: float) -> torch.Tensor:
        """Make a block add only `bias` to the channels `in_indices`, before it shuffles them."""
        branch_indices = in_indices // block.width
        unit_indices = in_indices % block.width
        for branch_index, unit in enumerate(block.units):
            self.scale_residual(unit, unit_indices[branch_indices == branch_index], bias)
        return unit_indices * len(block.units) + branch_indices

    def copy_rpn(self, target: nn.Module, source: nn.Module, in_indices: torch.Tensor) -> None:
        _validate_equal("RPN in_features", source=source.in_features, target=target.in_features)
        target_head = target.rpn_head
        source_head = source.rpn_head
        _validate_type("rpn_head", StandardRPNHead, source=source_head, target=target_head)
        indices = self.copy_sequence("RPN", _get_convs(target_head.conv), _get_convs(source_head.conv), in_indices)
        self.copy_predictor("objectness_logits", target_head.objectness_logits, source_head.objectness_logits, indices)
        self.copy_predictor("anchor_deltas", target_head.anchor_deltas, source_head.anchor_deltas, indices)

    def copy_roi_heads(self, target: nn.Module, source: nn.Module, in_indices: torch.Tensor) -> None:
        _validate_equal("ROI heads", source=type(source).__name__, target=type(target).__name__)
        self.copy_box_branch(target, source, in_indices)
        if target.mask_on and source.mask_on:
            _validate_equal("mask_in_features", source=source.mask_in_features, target=target.mask_in_features)
            self.copy_mask_head(target.mask_head, source.mask_head, in_indices)
        if getattr(target, "small_mask_head", None) and source.small_mask_head:
            self.copy_mask_head(target.small_mask_head, source.small_mask_head, in_indices)

    def copy_box_branch(self, target: nn.Module, source: nn.Module, in_indices: torch.Tensor) -> None:
        """Copy the box head and the box predictor of the ROI heads `source`."""
        _validate_type("box_head", FastRCNNConvFCHead, source=source.box_head, target=target.box_head)
        _validate_type("box_predictor", FastRCNNOutputLayers, source=source.box_predictor, target=target.box_predictor)
        _validate_equal("ROI heads box_in_features", source=source.box_in_features, target=target.box_in_features)
        pooled_size = target.box_pooler.output_size
        _validate_equal("box_pooler output_size", source=source.box_pooler.output_size, target=pooled_size)

        indices = self.copy_sequence(
            "box_head convolution", target.box_head.conv_norm_relus, source.box_head.conv_norm_relus, in_indices
        )
        cell_count = pooled_size[0] * pooled_size[1]
        flattened_indices = (indices[:, None] * cell_count + torch.arange(cell_count)).flatten()
        indices = self.copy_sequence("box_head linear", target.box_head.fcs, source.box_head.fcs, flattened_indices)
        self.copy_predictor("cls_score", target.box_predictor.cls_score, source.box_predictor.cls_score, indices)
        self.copy_predictor("bbox_pred", target.box_predictor.bbox_pred, source.box_predictor.bbox_pred, indices)

    def copy_mask_head(self, target: MultiscaleMaskHead, source: MultiscaleMaskHead, in_indices: torch.Tensor) -> None:
        _validate_type("mask_head", MultiscaleMaskHead, source=source, target=target)
        self.copy_sequence("fine branch", [target.enlarge, target.fine], [source.enlarge, source.fine], in_indices)
        self.copy_sequence("coarse branch", target.coarse, source.coarse, in_indices)
        # The fine and the coarse branch are concatenated, then added to this one.
        fused_indices = _select_channels(target.same.out_channels, source.same.out_channels, groups=2)
        self.copy_layer(target.same, source.same, in_indices, fused_indices)
        indices = self.copy_sequence("mask_head fused", target.fused, source.fused, fused_indices)
        indices = self.copy_layer(target.deconv, source.deconv, indices)
        self.copy_predictor("mask_head predictor", target.predictor, source.predictor, indices)

    def copy_sequence(
        self, name: str, targets: Sequence[nn.Module], sources: Sequence[nn.Module], in_indices: torch.Tensor
    ) -> torch.Tensor:
        """Copy layers that are applied one after another."""
        _validate_equal(f"{name} layer count", source=len(sources), target=len(targets))
        indices = in_indices
        for target, source in zip(targets, sources):
            indices = self.copy_layer(target, source, indices)
        return indices

    def copy_predictor(self, name: str, target: nn.Module, source: nn.Module, in_indices: torch.Tensor) -> None:
        """Copy an output layer, whose size depends on the classes or anchors and not on the width."""
        _validate_equal(f"{name} output size", source=len(source.weight), target=len(target.weight))
        self.copy_layer(target, source, in_indices)

    def copy_layer(
        self, target: nn.Module, source: nn.Module, in_indices: torch.Tensor, out_indices: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Copy a convolution, transposed convolution or linear layer, with its norm.

        Args:
            out_indices: the target's output channels to write to. The default is the leading ones.
        """
        target_weight = self.get_new_value(target.weight)
        source_weight = source.effective_weight if isinstance(source, ContrastConv) else source.weight
        source_weight = source_weight.to(target_weight)
        if isinstance(target, nn.ConvTranspose2d):
            target_weight = target_weight.transpose(0, 1)
            source_weight = source_weight.transpose(0, 1)
        if source_weight.ndim == 4:
            # A smaller kernel is centered in a larger one.
            margin, remainder = divmod(target_weight.shape[2] - source_weight.shape[2], 2)
            if margin < 0 or remainder:
                raise ValueError(
                    f"kernel_size mismatch: source={source_weight.shape[2]}, target={target_weight.shape[2]}"
                )
            source_weight = F.pad(source_weight, (margin, margin, margin, margin))
        if out_indices is None:
            out_indices = _select_channels(len(target_weight), len(source_weight))

        rows = target_weight.new_zeros(len(source_weight), *target_weight.shape[1:])
        rows[:, in_indices] = source_weight
        if isinstance(target, ContrastConv):
            rows = ContrastConv.invert_mean_removal(rows)
        target_weight[out_indices] = rows
        self.used_sources.add(source.weight)

        self.copy_norm(getattr(target, "norm", None), getattr(source, "norm", None), out_indices)
        _validate_equal("bias", source=source.bias is not None, target=target.bias is not None)
        if target.bias is not None:
            self.copy_vector(target.bias, source.bias, out_indices)
        return out_indices

    def copy_norm(self, target: nn.Module | None, source: nn.Module | None, indices: torch.Tensor) -> None:
        """Copy a batch norm of any kind. Other norms mix channels, so the spare channels would change their output."""
        if isinstance(target, nn.Identity | None) and isinstance(source, nn.Identity | None):
            return
        if not (hasattr(target, "running_mean") and hasattr(source, "running_mean")):
            raise ValueError(
                f"norm must be a batch norm: source={type(source).__name__}, target={type(target).__name__}"
            )
        for name in _NORM_TENSOR_NAMES:
            self.copy_vector(getattr(target, name), getattr(source, name), indices)

    def copy_vector(self, target: torch.Tensor, source: torch.Tensor, indices: torch.Tensor) -> None:
        self.get_new_value(target)[indices] = source.to(target)
        self.used_sources.add(source)

    def scale_residual(self, conv: nn.Module, out_indices: torch.Tensor, bias: float = 0.0) -> None:
        """Make the channels `out_indices` of a convolution unit's output almost equal to `bias`."""
        # The whole unit is initialized deliberately, so none of its parameters is reported as having no source.
        for parameter in conv.parameters():
            self.get_new_value(parameter)
        if conv.norm is None:
            self.get_new_value(conv.weight)[out_indices] *= _RESIDUAL_GAIN
            self.get_new_value(conv.bias)[out_indices] = bias
        else:
            self.get_new_value(conv.norm.weight)[out_indices] = _RESIDUAL_GAIN
            self.get_new_value(conv.norm.bias)[out_indices] = bias

    def get_new_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the writable copy that will replace one of the target's tensors."""
        if tensor not in self.new_values:
            self.new_values[tensor] = tensor.detach().clone()
        return self.new_values[tensor]
