"""Promptable segmentation with SAM 2.1. torch and transformers are imported on first use."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from coal_d2.structures.masks import CroppedMask, fill_largest_component, paste_mask
from coal_d2.utils.errors import CoalError

DEFAULT_SAM_MODEL = "facebook/sam2.1-hiera-tiny"
SAM_INPUT_SIZE = 1024  # every image is resized to a square of this side, regardless of its aspect ratio

_MODEL_TYPES = ("sam2", "sam2_video")  # the video model includes the image model
_PIXEL_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
_PIXEL_STD = np.array([58.395, 57.12, 57.375], np.float32)
# Sizes are in cells of the image embedding.
_EMBEDDING_SIZE = 64
_WINDOW_SIZES = (12, 16, 24, 32, 48, _EMBEDDING_SIZE)
_WINDOW_TO_BOX_RATIO = 1.5
_WINDOW_PADDING = 6
_MAX_CELLS_PER_BATCH = 8192
_MASK_UPSAMPLING = 4  # the resolution of the mask logits relative to the embedding


class SamMask(NamedTuple):
    """A mask that SAM predicted.

    Attributes:
        crop: the mask, in image coordinates.
        predicted_iou: SAM's estimate of the mask's IoU with the object.
        stability: the area at the logit threshold +1 divided by the area at -1.
        is_truncated: the mask reaches a border of the decoded window that is not a border of the image.
    """

    crop: CroppedMask
    predicted_iou: float
    stability: float
    is_truncated: bool

    def translate(self, offset_xy: np.ndarray) -> "SamMask":
        """Return the mask shifted by (x, y) pixels."""
        crop = CroppedMask(self.crop.x + int(offset_xy[0]), self.crop.y + int(offset_xy[1]), self.crop.mask)
        return self._replace(crop=crop)


class SamPredictor:
    """SAM 2.1 on the GPU if there is one, or else on the CPU."""

    def __init__(self, model_name: str | None = None) -> None:
        """
        Args:
            model_name: a Hugging Face model id or a model directory. The default is `DEFAULT_SAM_MODEL`.
        """
        model_name = model_name or DEFAULT_SAM_MODEL
        if not (find_spec("transformers") and find_spec("torch")):
            raise CoalError('the teacher model is not installed; run `pip install ".[label]"` in a clone')
        import torch

        model = _load_model(model_name)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = model.to(device).eval().requires_grad_(False)

    def embed_image(self, image: np.ndarray) -> "ImageEmbedding":
        """Run the encoder on an (H, W, 3) BGR image. This takes seconds; each prompt then takes milliseconds."""
        import torch

        image_size = image.shape[:2]
        interpolation = cv2.INTER_AREA if min(image_size) > SAM_INPUT_SIZE else cv2.INTER_LINEAR
        resized = cv2.resize(image, (SAM_INPUT_SIZE, SAM_INPUT_SIZE), interpolation=interpolation)
        normalized_rgb = (resized[..., ::-1] - _PIXEL_MEAN) / _PIXEL_STD
        batch = torch.from_numpy(normalized_rgb).permute(2, 0, 1)[None].to(self.model.device)
        return ImageEmbedding(self.model, self.model.get_image_embeddings(batch), image_size)


def _load_model(model_name: str) -> Any:
    """Return a `Sam2Model` in which every tensor is from the checkpoint, or raise CoalError."""
    import transformers
    from safetensors import SafetensorError

    def make_error(reason: str) -> CoalError:
        return CoalError(
            f"{model_name}: {reason}; on a machine with internet access run "
            f"`hf download {DEFAULT_SAM_MODEL} --local-dir sam`, copy that directory here and add --teacher sam"
        )

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    unavailable_reason = "contains no SAM 2.1 model" if Path(model_name).exists() else "could not be downloaded"
    try:
        config, _ = transformers.PreTrainedConfig.get_config_dict(model_name)
        if config.get("model_type") not in _MODEL_TYPES:
            raise make_error(f"is not a SAM 2.1 model (model_type={config.get('model_type')})")
        model, loading_info = transformers.Sam2Model.from_pretrained(
            model_name, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except SafetensorError as error:
        raise make_error(f"its weights file is truncated or damaged ({error})") from None
    except (OSError, ValueError, TypeError, AttributeError):
        raise make_error(unavailable_reason) from None
    # `from_pretrained` initializes these tensors randomly, and only logs them.
    random_count = len(loading_info["missing_keys"]) + len(loading_info["mismatched_keys"])
    if random_count:
        raise make_error(f"is not a complete SAM 2.1 model ({random_count} tensors are missing or have another shape)")
    return model


class ImageEmbedding:
    """The features of one image, from which masks are predicted for box and point prompts.

    SAM's mask decoder attends to the entire embedding for each prompt, which is nearly all of its cost. A lump is
    small, so the decoder receives only a window around the prompt.

    Attributes:
        image_size: (height, width) of the image.
    """

    def __init__(self, model: Any, features: list[Any], image_size: tuple[int, int]) -> None:
        self.image_size = image_size
        self._model = model
        # Four (C, H, W) maps: features at 4, 2 and 1 times the embedding's resolution, and the positional encoding.
        self._feature_maps = [batch[0] for batch in (*features, model.get_image_wide_positional_embeddings())]
        self._scale_xy = SAM_INPUT_SIZE / np.array(image_size[::-1])

    def predict_from_boxes(self, boxes: np.ndarray) -> list[SamMask]:
        """Return one mask for each of the (N, 4) XYXY `boxes`, which are in image pixels."""
        import torch

        corners = np.reshape(boxes, (-1, 2, 2)) * self._scale_xy
        if len(corners) == 0:
            return []
        # The prompt encoder adds 0.5 to convert pixel indices to pixel centers, but box edges are continuous.
        prompts = torch.tensor(corners.reshape(-1, 1, 4) - 0.5, dtype=torch.float32, device=self._model.device)
        prompt_embeddings, _ = self._model.get_prompt_embeddings(input_boxes=prompts)

        box_sizes = np.ptp(corners, axis=1).max(axis=1)
        min_window_sizes = _WINDOW_TO_BOX_RATIO * box_sizes * _EMBEDDING_SIZE / SAM_INPUT_SIZE + _WINDOW_PADDING
        window_sizes = np.take(_WINDOW_SIZES, np.searchsorted(_WINDOW_SIZES, min_window_sizes), mode="clip")
        masks_by_index: dict[int, SamMask] = {}
        for window_size in np.unique(window_sizes).tolist():
            indices = np.flatnonzero(window_sizes == window_size)
            centers = corners[indices].mean(axis=1)
            predictions = self._decode(prompt_embeddings[indices], centers, window_size, multimask_output=False)
            for index, (mask,) in zip(indices.tolist(), predictions):
                masks_by_index[index] = mask
        return [masks_by_index[index] for index in range(len(corners))]

    def predict_from_points(self, points: np.ndarray, window_fraction: float) -> list[list[SamMask]]:
        """Return three nested masks for each point, such as a facet, its lump and the heap.

        Args:
            points: (N, 2) foreground points (x, y), in image pixels.
            window_fraction: the fraction of the image's width and height that is decoded around each point.
        """
        import torch

        centers = np.reshape(points, (-1, 2)) * self._scale_xy
        if len(centers) == 0:
            return []
        prompts = torch.tensor(centers[:, None, None], dtype=torch.float32, device=self._model.device)
        labels = torch.ones(prompts.shape[:3], dtype=torch.int, device=self._model.device)
        prompt_embeddings, _ = self._model.get_prompt_embeddings(input_points=prompts, input_labels=labels)
        window_size = round(window_fraction * _EMBEDDING_SIZE)
        return list(self._decode(prompt_embeddings, centers, window_size, multimask_output=True))

    def _decode(
        self, prompt_embeddings: Any, centers: np.ndarray, window_size: int, multimask_output: bool
    ) -> Iterator[list[SamMask]]:
        """Yield the masks of each prompt, decoded in a window around its center, which is in input pixels."""
        origins = np.round(centers * _EMBEDDING_SIZE / SAM_INPUT_SIZE - window_size / 2)
        origins = np.clip(origins, 0, _EMBEDDING_SIZE - window_size).astype(int)
        batch_size = max(1, _MAX_CELLS_PER_BATCH // window_size**2)
        for start in range(0, len(origins), batch_size):
            batch_origins = origins[start : start + batch_size]
            *high_resolution_features, image_embeddings, positional_embeddings = (
                _crop_windows(feature_map, batch_origins, window_size) for feature_map in self._feature_maps
            )
            logits, predicted_ious, *_ = self._model.mask_decoder(
                image_embeddings=image_embeddings,
                image_positional_embeddings=positional_embeddings,
                sparse_prompt_embeddings=prompt_embeddings[start : start + batch_size],
                dense_prompt_embeddings=self._model.prompt_encoder.no_mask_embed.weight[..., None, None],
                multimask_output=multimask_output,
                high_resolution_features=high_resolution_features,
            )
            outputs = zip(batch_origins, logits[:, 0].cpu().numpy(), predicted_ious[:, 0].tolist())
            for origin, prompt_logits, prompt_ious in outputs:
                yield [
                    self._postprocess_mask(mask_logits, predicted_iou, origin, window_size)
                    for mask_logits, predicted_iou in zip(prompt_logits, prompt_ious)
                ]

    def _postprocess_mask(
        self, logits: np.ndarray, predicted_iou: float, origin: np.ndarray, window_size: int
    ) -> SamMask:
        """Convert the square `logits` of the window at `origin` to its largest component, without holes."""
        is_positive = logits > 0
        component = fill_largest_component(is_positive)
        x, y, width, height = cv2.boundingRect(component.view(np.uint8))
        top_left = np.array([x, y])
        bottom_right = np.array([x + width, y + height])
        is_truncated_before = (top_left == 0) & (origin > 0)
        is_truncated_after = (bottom_right == len(logits)) & (origin + window_size < _EMBEDDING_SIZE)
        is_truncated = bool((is_truncated_before | is_truncated_after).any())
        stability = float((logits > 1).sum() / ((logits > -1).sum() + 1e-6))

        # A margin of one element, replicated at the border, keeps upsampling from clipping or rounding the mask.
        component_logits = np.where(component == is_positive, logits, -logits)
        cropped_logits = np.pad(component_logits, 1, "edge")[y : y + height + 2, x : x + width + 2]
        corners = _MASK_UPSAMPLING * origin + np.array([top_left - 1, bottom_right + 1])
        logit_stride = SAM_INPUT_SIZE / _EMBEDDING_SIZE / _MASK_UPSAMPLING
        box = (corners * logit_stride / self._scale_xy).ravel()
        crop = paste_mask(cropped_logits + np.float32(0.5), box, self.image_size)  # it thresholds at 0.5
        return SamMask(crop, predicted_iou, stability, is_truncated)


def _crop_windows(feature_map: Any, origins: np.ndarray, window_size: int) -> Any:
    """Return a batch of windows of a (C, H, W) map. The (N, 2) `origins` and `window_size` are in embedding cells."""
    import torch

    upsampling = feature_map.shape[-1] // _EMBEDDING_SIZE
    size = window_size * upsampling
    return torch.stack([feature_map[:, y : y + size, x : x + size] for x, y in (origins * upsampling).tolist()])
