"""The meta-architecture of this project's Mask R-CNN models."""

import json
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage

from coal_d2.modeling.classifier import LumpClassifier
from coal_d2.modeling.config_values import build_frozen_config
from coal_d2.modeling.meta_arch.multiscale_inference import MultiscaleInference
from coal_d2.modeling.meta_arch.torch_backend import get_box_predictor
from coal_d2.modeling.postprocess_config import build_postprocess_config, build_preprocessing
from coal_d2.modeling.proposal_generator import CoalRPN
from coal_d2.modeling.surface_head import SurfaceHead, build_surface_head
from coal_d2.processing.model_spec import ModelSpec, PostprocessConfig
from coal_d2.processing.preprocessing import Preprocessing


@META_ARCH_REGISTRY.register()
class CoalRCNN(GeneralizedRCNN):
    """A GeneralizedRCNN with an optional surface head and classifier, whose inference is `MultiscaleInference`.

    It applies its own preprocessing, so `DefaultPredictor` and Detectron2's test loader agree with `Segmenter`.
    """

    @configurable
    def __init__(
        self,
        *,
        preprocessing: Preprocessing | None = None,
        postprocess_config: PostprocessConfig | None = None,
        surface_head: SurfaceHead | None = None,
        classifier: LumpClassifier | None = None,
        foreign_network: "CoalRCNN | None" = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            preprocessing: applied at inference. By default, frames are not resized.
            postprocess_config: the multiscale and rescoring constants.
            surface_head: predicts empty belt and fines.
            classifier: predicts the classes. The ROI heads then have one class, unless
                `postprocess_config.class_vote` is set.
            foreign_network: a trained model of foreign objects. It is held here only because `DefaultPredictor`
                builds a single module; `Segmenter` loads it as a separate model.
            kwargs: the arguments of GeneralizedRCNN.
        """
        super().__init__(**kwargs)
        self.classifier = classifier
        self.foreign = foreign_network
        self.ground_head = surface_head
        preprocessing = preprocessing or Preprocessing(scale=0)
        self.spec: ModelSpec = _build_detector_spec(self, preprocessing, postprocess_config or PostprocessConfig())
        if classifier is not None:
            class_names = tuple(map(str, range(classifier.linear.out_features)))
            self.spec = replace(self.spec, classes=class_names, classifier_scale=preprocessing.scale or 1.0)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        classifier = None
        if cfg.MODEL.CLASSIFIER.ENABLED:
            classifier = LumpClassifier(cfg.MODEL.ROI_HEADS.NUM_CLASSES)
            if not cfg.MODEL.TUNING.CLASS_VOTE:
                cfg = _make_class_agnostic(cfg)
        arguments = super().from_config(cfg)
        if cfg.MODEL.FOREIGN:
            arguments["foreign_network"] = CoalRCNN(build_frozen_config(json.loads(cfg.MODEL.FOREIGN), "MODEL.FOREIGN"))
        return arguments | {
            "preprocessing": build_preprocessing(cfg),
            "postprocess_config": build_postprocess_config(cfg),
            "surface_head": build_surface_head(cfg, arguments["backbone"].output_shape()),
            "classifier": classifier,
        }

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """
        Args:
            batched_inputs: as for GeneralizedRCNN. A training input may also have the targets of SurfaceHead, and
                the (H, W) boolean ignore mask of CoalRPN as "ignore_mask".
        """
        if not self.training or self.proposal_generator is None:
            return super().forward(batched_inputs)
        images = self.preprocess_image(batched_inputs)
        gt_instances = [inputs["instances"].to(self.device) for inputs in batched_inputs]
        if self.classifier is not None and not self.spec.postprocess_config.class_vote:
            for instances in gt_instances:
                instances.gt_classes = torch.zeros_like(instances.gt_classes)

        features = self.backbone(images.tensor)
        if "ignore_mask" in batched_inputs[0] and isinstance(self.proposal_generator, CoalRPN):
            ignore_masks = ImageList.from_tensors([inputs["ignore_mask"] for inputs in batched_inputs]).tensor
            ignore_masks = ignore_masks.to(self.device, non_blocking=True)
            proposals, losses = self.proposal_generator(images, features, gt_instances, ignore_masks)
        else:
            proposals, losses = self.proposal_generator(images, features, gt_instances)
        _, detector_losses = self.roi_heads(images, features, proposals, gt_instances)
        losses |= detector_losses
        if self.ground_head is not None:
            losses |= self.ground_head.losses(features, batched_inputs)
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(batched_inputs, proposals)
        return losses

    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        """With `detected_instances`, or without `do_postprocess`, this is GeneralizedRCNN's own inference."""
        if detected_instances is not None or not do_postprocess:
            return super().inference(batched_inputs, detected_instances, do_postprocess)
        return MultiscaleInference(self, self.foreign)(batched_inputs)


def build_plain_detector_spec(network: GeneralizedRCNN, cfg: CfgNode) -> ModelSpec:
    """Describe a plain GeneralizedRCNN such that `Segmenter` reproduces Detectron2's own inference."""
    preprocessing = build_preprocessing(cfg)
    if not preprocessing.scale:
        preprocessing = replace(preprocessing, use_detectron2_resize=True)
    return _build_detector_spec(network, preprocessing, PostprocessConfig(enabled=False))


def _build_detector_spec(
    network: GeneralizedRCNN, preprocessing: Preprocessing, postprocess_config: PostprocessConfig
) -> ModelSpec:
    return ModelSpec(
        classes=tuple(map(str, range(network.roi_heads.num_classes))),
        is_semantic=False,
        preprocessing=preprocessing,
        size_divisibility=max(network.backbone.size_divisibility, 1),
        min_score=get_box_predictor(network).test_score_thresh,
        has_masks=network.roi_heads.mask_on,
        postprocess_config=postprocess_config,
    )


def _make_class_agnostic(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 1
    if "POINT_HEAD" in cfg.MODEL:
        cfg.MODEL.POINT_HEAD.NUM_CLASSES = 1
    return cfg
