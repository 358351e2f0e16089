"""Splits a model into tensor-in, tensor-out graphs, and describes the steps between them."""

import copy
from typing import NamedTuple

import torch
from detectron2.modeling import FastRCNNOutputLayers
from torch import nn

from coal_d2.checkpoint.bundle_manifest import BundledModel, DetectorSpec
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.export.fusion import fuse_layers
from coal_d2.modeling import CoalRCNN, CoalROIHeads, CoalRPN
from coal_d2.modeling.stages import BoxStage, ClassifierStage, MaskStage, TrunkStage, build_dense_stage
from coal_d2.processing.classifier_patches import PATCH_SIZE
from coal_d2.utils.errors import CoalError

_EXAMPLE_FRAME_SIZE = (128, 192)
_EXAMPLE_ROI_COUNT = 2


class NotExportableError(CoalError):
    """The model has parts that only Detectron2's own forward pass can run."""


class Graph(NamedTuple):
    """A stage in eval mode, and a valid input for it."""

    stage: nn.Module
    example_input: torch.Tensor


def describe_model(model: TrainedModel) -> BundledModel:
    """Return the model's entry in a bundle's manifest, or raise NotExportableError."""
    spec = model.spec
    return BundledModel(spec, None if spec.is_semantic else _describe_detector(model.network))


def build_graphs(model: TrainedModel) -> dict[str, Graph]:
    """Return the graphs of a fused copy of the model, under the names of `BundledModel.graph_names`."""
    network = copy.deepcopy(model.network).eval().requires_grad_(False)
    fuse_layers(network)
    frame = torch.zeros(1, *_EXAMPLE_FRAME_SIZE, len(network.pixel_mean), dtype=torch.uint8)
    graphs = {"dense": Graph(build_dense_stage(network), frame)}
    if network.spec.is_semantic:
        return graphs

    heads = network.roi_heads
    feature_shapes = network.backbone.output_shape()

    def make_example_rois(pooler: nn.Module, in_features: list[str]) -> torch.Tensor:
        return torch.zeros(_EXAMPLE_ROI_COUNT, *pooler.output_size, feature_shapes[in_features[0]].channels)

    graphs["box"] = Graph(BoxStage(network), make_example_rois(heads.box_pooler, heads.box_in_features))
    graphs["mask"] = Graph(MaskStage(heads.mask_head), make_example_rois(heads.mask_pooler, heads.mask_in_features))
    if heads.small_box_size:
        small_rois = make_example_rois(heads.small_mask_pooler, heads.mask_in_features)
        graphs["small_mask"] = Graph(MaskStage(heads.small_mask_head), small_rois)
    if network.classifier is not None:
        patches = torch.zeros(_EXAMPLE_ROI_COUNT, 2 * PATCH_SIZE, PATCH_SIZE, 4, dtype=torch.uint8)
        graphs["classes"] = Graph(ClassifierStage(network), patches)
    return graphs


def _describe_detector(network: nn.Module) -> DetectorSpec:
    rpn = network.proposal_generator
    heads = network.roi_heads
    # Exact types, since the NumPy decoder cannot reproduce what a subclass overrides.
    is_exportable = (
        isinstance(network, CoalRCNN)
        and type(rpn) is CoalRPN
        and type(heads) is CoalROIHeads
        and type(heads.box_predictor) is FastRCNNOutputLayers
        and getattr(heads, "mask_pooler", None) is not None
    )
    if not is_exportable:
        raise NotExportableError("only a CoalRCNN with CoalRPN, CoalROIHeads and pooled masks can be exported")

    feature_shapes = network.backbone.output_shape()
    anchor_generator = rpn.anchor_generator
    return DetectorSpec(
        rpn_strides=list(anchor_generator.strides),
        cell_anchors=[level.tolist() for level in anchor_generator.cell_anchors],
        anchor_offset=anchor_generator.offset,
        rpn_box_weights=rpn.box2box_transform.weights,
        min_objectness=rpn.score_threshold,
        min_box_size=rpn.min_box_size,
        proposal_nms_threshold=rpn.nms_thresh,
        pooled_strides=[feature_shapes[name].stride for name in TrunkStage(network).pooled_features],
        box_sampler=heads.box_pooler.sampler,
        mask_sampler=heads.mask_pooler.sampler,
        box_weights=heads.box_predictor.box2box_transform.weights,
        min_score=heads.box_predictor.test_score_thresh,
        nms_threshold=heads.box_predictor.test_nms_thresh,
        small_box_size=heads.small_box_size,
        small_mask_sampler=heads.small_mask_pooler.sampler if heads.small_box_size else None,
    )
