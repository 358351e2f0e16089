"""The backend that runs a model's Detectron2 modules eagerly. It is the reference for every other backend."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from detectron2.structures import ImageList, Instances
from torch import nn

from coal_d2.modeling.roi_heads.roi_heads import CoalROIHeads
from coal_d2.processing import rescoring
from coal_d2.processing.backend import DetectionFilter, Detections, SemanticOutput
from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.tiling import run_tiled
from coal_d2.utils.limits import MAX_INSTANCES_PER_IMAGE

_PROPOSALS_PER_INSTANCE = 3  # with fewer proposals than this for each detection, the RPN's top-k may be the limit
_PIXELS_PER_TOPK = 1280 * 1280  # the RPN's top-k is multiplied by the frame's area in these units
_BOX_MASK_SIZE = 28
_LIMITS_LOCK = threading.Lock()  # the limits are attributes of a network, which threads may share


def get_box_predictor(network: nn.Module) -> nn.Module:
    """Return a detector's box predictor, or for cascade heads that of the last stage."""
    predictor = network.roi_heads.box_predictor
    return predictor[-1] if isinstance(predictor, nn.ModuleList) else predictor


def is_plain_detector(network: nn.Module) -> bool:
    """Return whether `network` is one of Detectron2's own meta-architectures, which have no `ModelSpec`."""
    return not hasattr(network, "spec")


@contextmanager
def override_detection_limits(
    network: nn.Module, topk_multiplier: int, min_score: float, max_count: int
) -> Iterator[None]:
    """Temporarily change a detector's test-time limits.

    Args:
        network: a GeneralizedRCNN.
        topk_multiplier: multiplies the RPN's top-k, before and after NMS.
        min_score: raises the box predictor's score threshold.
        max_count: replaces the box predictor's top-k.
    """
    rpn = network.proposal_generator
    predictor = get_box_predictor(network)
    with _LIMITS_LOCK:
        pre_nms_topk = rpn.pre_nms_topk[False]
        post_nms_topk = rpn.post_nms_topk[False]
        topk_per_image = predictor.test_topk_per_image
        score_threshold = predictor.test_score_thresh
        rpn.pre_nms_topk[False] = pre_nms_topk * topk_multiplier
        rpn.post_nms_topk[False] = post_nms_topk * topk_multiplier
        predictor.test_topk_per_image = max_count
        predictor.test_score_thresh = max(score_threshold, min_score)
        try:
            yield
        finally:
            rpn.pre_nms_topk[False] = pre_nms_topk
            rpn.post_nms_topk[False] = post_nms_topk
            predictor.test_topk_per_image = topk_per_image
            predictor.test_score_thresh = score_threshold


class TorchBackend:
    """Implements `processing.backend.Backend` for a CoalRCNN, a CoalSemanticSegmentor or a plain GeneralizedRCNN."""

    name = "torch"

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    def copy_for_worker(self, worker_count: int) -> "TorchBackend":
        return self

    @torch.no_grad()
    def predict_semantic(self, frame: np.ndarray, config: PostprocessConfig) -> SemanticOutput:
        surface_head = self.network.ground_head

        def run_dense(images: torch.Tensor) -> list[torch.Tensor]:
            features = self.network.backbone(images)
            outputs = [self.network.sem_seg_head.predict_probabilities(features)]
            if surface_head is not None:
                outputs.append(surface_head(features))
            return outputs

        outputs = self._run_tiled(run_dense, frame, config.max_tile_pixels)
        probabilities = outputs[0][0].contiguous().cpu().numpy()
        return SemanticOutput(probabilities, None if surface_head is None else _to_channels_last(outputs[1]))

    @torch.no_grad()
    def detect(
        self, frame: np.ndarray, size: tuple[int, int], detection_filter: DetectionFilter, config: PostprocessConfig
    ) -> Detections:
        if is_plain_detector(self.network):
            return self._run_plain_detector(frame[: size[0], : size[1]])

        feature_names = list(self.network.backbone.output_shape())

        def run_backbone(images: torch.Tensor) -> list[torch.Tensor]:
            tile_features = self.network.backbone(images)
            return [tile_features[name] for name in feature_names]

        features = dict(zip(feature_names, self._run_tiled(run_backbone, frame, config.max_tile_pixels)))
        # Only CoalROIHeads exposes its candidates before NMS. Other heads keep their own scores.
        should_rescore = config.enabled and isinstance(self.network.roi_heads, CoalROIHeads)
        instances = self._detect_uncapped(features, size, detection_filter, should_rescore)
        detections = _to_detections(instances)
        if should_rescore and instances.has("pred_masks"):
            detections = detections._replace(scores=rescoring.apply_mask_quality(detections.scores, detections.masks))
        if self.network.ground_head is not None:
            detections = detections._replace(surface_logits=_to_channels_last(self.network.ground_head(features)))
        return detections

    @torch.no_grad()
    def classify(self, patches: np.ndarray) -> np.ndarray:
        logits = self.network.classifier(torch.from_numpy(patches).to(self.network.device))
        return logits.float().cpu().numpy()

    def _run_plain_detector(self, image: np.ndarray) -> Detections:
        """Run Detectron2's own inference, with its own padding and limits."""
        tensor = torch.tensor(image).permute(2, 0, 1)
        if self.network.input_format == "RGB":
            tensor = tensor.flip(0)
        (instances,) = self.network.inference([{"image": tensor}], do_postprocess=False)
        return _to_detections(instances)

    def _detect_uncapped(
        self,
        features: dict[str, torch.Tensor],
        size: tuple[int, int],
        detection_filter: DetectionFilter,
        should_rescore: bool,
    ) -> Instances:
        """Run the RPN and ROI heads, doubling the RPN's top-k for as long as it may limit the detection count."""
        images = ImageList(torch.empty(0), [size])  # only its sizes are read
        rpn = self.network.proposal_generator
        max_count = MAX_INSTANCES_PER_IMAGE if detection_filter.max_count is None else detection_filter.max_count
        topk_multiplier = math.ceil(size[0] * size[1] / _PIXELS_PER_TOPK)
        while True:
            with override_detection_limits(self.network, topk_multiplier, detection_filter.min_score, max_count):
                proposals, _ = rpn(images, features)
                if should_rescore:
                    instances = self._run_roi_heads_with_objectness(features, proposals)
                else:
                    (instances,), _ = self.network.roi_heads(images, features, proposals)
                topk = min(rpn.pre_nms_topk[False], rpn.post_nms_topk[False])
            if len(instances) >= max_count or len(instances) * _PROPOSALS_PER_INSTANCE <= topk:
                return instances
            topk_multiplier *= 2

    def _run_roi_heads_with_objectness(
        self, features: dict[str, torch.Tensor], proposals: list[Instances]
    ) -> Instances:
        roi_heads = self.network.roi_heads
        (candidates,) = roi_heads.predict_candidates(features, proposals)
        objectness = proposals[0].objectness_logits.float().sigmoid()
        candidates.scores = rescoring.fuse_objectness(candidates.scores, objectness)
        (instances,) = roi_heads.forward_with_given_boxes(features, [roi_heads.select_detections(candidates)])
        return instances

    def _run_tiled(
        self, run_dense: Callable[[torch.Tensor], Sequence[torch.Tensor]], frame: np.ndarray, max_tile_pixels: int
    ) -> list[torch.Tensor]:
        """Apply `run_dense`, which maps a normalized (1, C, H, W) batch to (1, C, h, w) maps, to a uint8 frame."""

        def run_tile(tile: np.ndarray) -> list[torch.Tensor]:
            images = torch.tensor(tile, device=self.network.device)[None].permute(0, 3, 1, 2)
            normalized = (images - self.network.pixel_mean) / self.network.pixel_std
            return [output[0].permute(1, 2, 0) for output in run_dense(normalized)]

        outputs = run_tiled(run_tile, frame, max_tile_pixels, torch.Tensor.new_empty)
        return [output[None].permute(0, 3, 1, 2) for output in outputs]


def _to_channels_last(batch: torch.Tensor) -> np.ndarray:
    """Convert a (1, C, h, w) tensor to an (h, w, C) array."""
    return batch[0].permute(1, 2, 0).float().cpu().numpy()


def _to_detections(instances: Instances) -> Detections:
    if instances.has("pred_masks"):
        masks = instances.pred_masks[:, 0].float().cpu().numpy()
    else:  # a model with no mask head fills its boxes
        masks = np.ones((len(instances), _BOX_MASK_SIZE, _BOX_MASK_SIZE), np.float32)
    return Detections(
        boxes=instances.pred_boxes.tensor.float().cpu().numpy(),
        classes=instances.pred_classes.cpu().numpy(),
        scores=instances.scores.float().cpu().numpy(),
        masks=masks,
    )
