"""The wrapper that adds preprocessing, multiscale passes, rescoring and the classifier to a network."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.modeling.postprocessing import sem_seg_postprocess
from torch import nn

from coal_d2.modeling.meta_arch.torch_backend import TorchBackend, get_box_predictor
from coal_d2.processing.composition import compose_specs, get_foreign_threshold, merge_foreign_objects
from coal_d2.processing.model_spec import ModelSpec
from coal_d2.processing.multiscale import predict_multiscale


class MultiscaleInference(nn.Module):
    """Runs `predict_multiscale` with the inputs and outputs of a Detectron2 model, like `GeneralizedRCNNWithTTA`.

    Its results equal those of `Segmenter`.
    """

    def __init__(self, network: nn.Module, foreign_network: nn.Module | None = None) -> None:
        """
        Args:
            network: a CoalRCNN or a CoalSemanticSegmentor, in eval mode.
            foreign_network: a CoalRCNN that detects foreign objects. Its class indices follow those of `network`.
        """
        super().__init__()
        self.network = network
        self.foreign_network = foreign_network

    def forward(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """
        Args:
            batched_inputs: for each image, "image" (C, H, W), and optionally the output's "height" and "width".

        Returns:
            For each image, "instances", and from a semantic model "sem_seg": (K + 1, height, width) probabilities.
        """
        return [self._predict_image(inputs) for inputs in batched_inputs]

    def _predict_image(self, inputs: dict[str, Any]) -> dict[str, Any]:
        image = _to_uint8_image(inputs["image"])
        height, width = image.shape[:2]
        output_size: tuple[int, int] = (inputs.get("height") or height, inputs.get("width") or width)
        spec = _adapt_to_loader(self.network.spec, image, output_size)
        threshold, max_count = self._get_limits()
        backend = TorchBackend(self.network)
        lumps, probabilities = predict_multiscale(backend, spec, image, threshold, max_count, output_size)

        if self.foreign_network is not None:
            foreign_spec = self.foreign_network.spec
            composed_spec = compose_specs(spec, foreign_spec)
            foreign_threshold = get_foreign_threshold(composed_spec, threshold)
            foreign_objects, _ = predict_multiscale(
                TorchBackend(self.foreign_network), foreign_spec, image, foreign_threshold, max_count, output_size
            )
            lumps = merge_foreign_objects(lumps, foreign_objects, composed_spec)

        outputs = {"instances": lumps.to_instances(masks=spec.has_masks).to(self.network.device)}
        if probabilities is not None:
            without_markers = torch.from_numpy(probabilities[:-1]).to(self.network.device)
            outputs["sem_seg"] = sem_seg_postprocess(without_markers, probabilities.shape[1:], *output_size)
        return outputs

    def _get_limits(self) -> tuple[float, int | None]:
        """Return the score threshold and the maximum instance count that the config sets."""
        if self.network.spec.is_semantic:
            return self.network.spec.min_score, None
        predictor = get_box_predictor(self.network)
        max_count = predictor.test_topk_per_image if predictor.test_topk_per_image >= 0 else None
        return predictor.test_score_thresh, max_count


def _to_uint8_image(image: torch.Tensor) -> np.ndarray:
    """Convert a (C, H, W) tensor with values from 0 to 255 to an (H, W, C) uint8 array."""
    image = image.permute(1, 2, 0)
    if image.is_floating_point():
        image = image.nan_to_num().round().clamp(0, 255).byte()
    return np.ascontiguousarray(image.cpu().numpy())


def _adapt_to_loader(spec: ModelSpec, image: np.ndarray, original_size: tuple[int, int]) -> ModelSpec:
    """Return `spec` without the preprocessing that a data loader has already applied to `image`."""
    height, width = original_size
    preprocessing = spec.preprocessing
    remaining_scale = preprocessing.scale * width / image.shape[1] if preprocessing.scale else 1.0
    preprocessing = replace(
        preprocessing,
        scale=remaining_scale,
        enhance=preprocessing.enhance and image.shape[2] == 3,
        roi_frame_size=preprocessing.roi_frame_size or (width, height),
    )
    return replace(spec, preprocessing=preprocessing)
