"""The meta-architecture and head of DIRU-Net and the semantic baselines."""

from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, SEM_SEG_HEADS_REGISTRY, SemanticSegmentor
from detectron2.structures import BitMasks, ImageList, Instances
from torch import nn
from torch.nn import functional as F

from coal_d2.modeling.meta_arch.multiscale_inference import MultiscaleInference
from coal_d2.modeling.postprocess_config import build_postprocess_config, build_preprocessing
from coal_d2.modeling.surface_head import SurfaceHead, build_surface_head
from coal_d2.processing.model_spec import ModelSpec, PostprocessConfig
from coal_d2.processing.preprocessing import Preprocessing, enhance_image
from coal_d2.processing.watershed import IGNORED_LABEL, build_semantic_targets, compute_markers
from coal_d2.structures.masks import crop_mask, paint_masks


@SEM_SEG_HEADS_REGISTRY.register()
class CoalSemSegHead(nn.Module):
    """The 3x3 output convolution, with a logit for each class, for the background and for watershed markers.

    A marker is an instance without its boundary. The markers of touching instances are disjoint, which separates them.
    """

    @configurable
    def __init__(self, input_shape: dict[str, ShapeSpec], *, num_classes: int, marker_loss_weight: float = 1.0) -> None:
        """
        Args:
            input_shape: the shape of the single input feature.
            num_classes: the number of foreground classes. The background's label is `num_classes`.
            marker_loss_weight: 0 selects the paper's plain cross-entropy. No markers are then learned, and touching
                instances merge.
        """
        super().__init__()
        ((self.in_feature, shape),) = input_shape.items()
        self.num_classes = num_classes
        self.marker_loss_weight = marker_loss_weight
        self.predictor = nn.Conv2d(shape.channels, num_classes + 2, 3, padding=1)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES,
            "marker_loss_weight": cfg.MODEL.SEM_SEG_HEAD.CORE_LOSS_WEIGHT,
        }

    def forward(self, features: dict[str, torch.Tensor]) -> torch.Tensor:
        """Map (N, C, H, W) features to (N, num_classes + 2, H, W) logits."""
        return self.predictor(features[self.in_feature]).float().contiguous()

    def predict_probabilities(self, features: dict[str, torch.Tensor]) -> torch.Tensor:
        """Return (N, num_classes + 2, H, W): a softmax over the classes and background, then the marker probability."""
        logits = self(features)
        class_probabilities = logits[:, :-1].softmax(dim=1)
        background = class_probabilities[:, -1:]
        marker_probabilities = logits[:, -1:].sigmoid() if self.marker_loss_weight else 1 - background
        return torch.cat([class_probabilities, marker_probabilities], dim=1)

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, markers: torch.Tensor) -> dict[str, torch.Tensor]:
        """
        Args:
            logits: (N, num_classes + 2, H, W).
            labels: (N, H, W) class labels, or `IGNORED_LABEL`.
            markers: (N, H, W): 1 inside markers, 0 outside, or `IGNORED_LABEL`.
        """
        is_labeled = labels != IGNORED_LABEL
        pixel_count = is_labeled.sum().clamp(min=1)
        class_loss = F.cross_entropy(logits[:, :-1], labels, ignore_index=IGNORED_LABEL, reduction="sum")
        losses = {"loss_sem_seg": class_loss / pixel_count}
        if self.marker_loss_weight:
            # Boundaries have double weight: they are few pixels, and one gap in a boundary merges two instances.
            is_boundary = (labels < self.num_classes) & (markers == 0)
            weights = (1 + is_boundary.float()) * (is_labeled & (markers != IGNORED_LABEL))
            targets = (markers == 1).float()
            marker_loss = F.binary_cross_entropy_with_logits(logits[:, -1], targets, weights, reduction="sum")
            losses["loss_core"] = marker_loss / pixel_count * self.marker_loss_weight
        return losses


@META_ARCH_REGISTRY.register()
class CoalSemanticSegmentor(SemanticSegmentor):
    """A SemanticSegmentor that also returns scored instances. Its inference is `MultiscaleInference`."""

    @configurable
    def __init__(
        self,
        *,
        preprocessing: Preprocessing | None = None,
        postprocess_config: PostprocessConfig | None = None,
        min_score: float = 0.05,
        surface_head: SurfaceHead | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            preprocessing: applied at inference. By default, frames are not resized.
            postprocess_config: the watershed, multiscale and rescoring constants.
            min_score: the minimum score of a returned instance.
            surface_head: predicts empty belt and fines.
            kwargs: the arguments of SemanticSegmentor.
        """
        super().__init__(**kwargs)
        self.ground_head = surface_head
        self.spec = ModelSpec(
            classes=tuple(map(str, range(self.sem_seg_head.num_classes))),
            is_semantic=True,
            preprocessing=preprocessing or Preprocessing(scale=0),
            size_divisibility=max(self.backbone.size_divisibility, 1),
            min_score=min_score,
            postprocess_config=postprocess_config or PostprocessConfig(),
        )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        arguments = super().from_config(cfg)
        return arguments | {
            "preprocessing": build_preprocessing(cfg),
            "postprocess_config": build_postprocess_config(cfg),
            "min_score": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "surface_head": build_surface_head(cfg, arguments["backbone"].output_shape()),
        }

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """
        Args:
            batched_inputs: each has "image". For training it also has either "instances" with masks, as from
                Detectron2's mapper, or "sem_seg" (H, W; the background is `num_classes` and 255 is ignored) and
                optionally "markers" (H, W; 1 inside markers).

        Returns:
            The losses in training, otherwise the outputs of `MultiscaleInference`.
        """
        if not self.training:
            return MultiscaleInference(self)(batched_inputs)
        images = [self._preprocess_image(inputs["image"]) for inputs in batched_inputs]
        features = self.backbone(ImageList.from_tensors(images, self.backbone.size_divisibility).tensor)
        targets = [self._get_targets(inputs) for inputs in batched_inputs]
        labels = self._pad_targets([image_labels for image_labels, _ in targets])
        markers = self._pad_targets([image_markers for _, image_markers in targets])
        losses = self.sem_seg_head.losses(self.sem_seg_head(features), labels.long(), markers)
        if self.ground_head is not None:
            losses |= self.ground_head.losses(features, batched_inputs)
        return losses

    def _preprocess_image(self, image: torch.Tensor) -> torch.Tensor:
        if self.spec.preprocessing.enhance and len(image) == 3:  # Detectron2's mapper does not enhance
            bgr_image = image.permute(1, 2, 0).byte().contiguous().cpu().numpy()
            image = torch.from_numpy(enhance_image(bgr_image))[None]
        return (image.to(self.device, non_blocking=True) - self.pixel_mean) / self.pixel_std

    def _get_targets(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one image's (H, W) class labels and markers."""
        if "markers" in inputs:
            return inputs["sem_seg"], inputs["markers"]
        background_label = self.sem_seg_head.num_classes
        config = self.spec.postprocess_config
        if "instances" in inputs:
            instances = inputs["instances"]
            classes = instances.gt_classes.cpu().numpy()
            labels, markers = build_semantic_targets(_build_id_map(instances), classes, background_label, config)
        else:
            labels = inputs["sem_seg"].cpu().numpy()
            _, id_map = cv2.connectedComponents((labels < background_label).view(np.uint8), ltype=cv2.CV_16U)
            markers = compute_markers(id_map, config).view(np.uint8)
        return torch.from_numpy(labels), torch.from_numpy(markers)

    def _pad_targets(self, targets: list[torch.Tensor]) -> torch.Tensor:
        padded = ImageList.from_tensors(targets, self.backbone.size_divisibility, IGNORED_LABEL)
        return padded.tensor.to(self.device, non_blocking=True)


def _build_id_map(instances: Instances) -> np.ndarray:
    """Return an (H, W) uint16 map in which instance `i` has id `i + 1`. Smaller instances cover larger ones."""
    id_map = np.zeros(instances.image_size, np.uint16)
    if not len(instances):
        return id_map
    if not instances.has("gt_masks"):
        raise ValueError("CoalSemanticSegmentor trains on masks: set MODEL.MASK_ON True")
    gt_masks = instances.gt_masks
    if not isinstance(gt_masks, BitMasks):
        gt_masks = BitMasks.from_polygon_masks(gt_masks, *instances.image_size)
    masks = gt_masks.tensor.cpu().numpy()
    order = np.argsort(-masks.sum(axis=(1, 2)))
    return paint_masks(id_map, [crop_mask(masks[index]) for index in order], order + 1)
