"""Maps a dataset sample to one augmented training input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.modeling.postprocess_config import build_postprocess_config, build_preprocessing
from coal_d2.training.targets import build_instance_input, build_semantic_input, build_surface_target
from coal_d2.training.transforms.copy_paste import CopyPaste
from coal_d2.training.transforms.geometry import sample_crop_center, sample_orientation, warp_sample
from coal_d2.training.transforms.photometry import PhotometricAugmentation
from coal_d2.training.transforms.sample import SegmentationSample
from coal_d2.training.transforms.surface import (
    REHEARSAL_SAMPLE_COUNT,
    add_surface_pseudo_labels,
    paste_fines,
    render_rehearsal_sample,
)

# Such crops have the scale and pixel grid of inference, and therefore its texture.
_EXACT_GRID_PROBABILITY = 0.3
_ANY_ANGLE_PROBABILITY = 0.6  # Among the other crops.
_INSTANCE_CROP_PROBABILITY = 0.6  # That a patch is near an instance, instead of uniformly located.
_MAX_INSTANCE_PATCH_RATIO = 0.75  # The size of that instance, relative to the patch's.

_MIN_PASTE_LIMIT = 3  # The maximum number of pasted instances in a small crop.
_AREA_PER_EXTRA_PASTE = 160**2  # In pixels.

_REHEARSAL_ZOOM_RANGE = (0.7, 1.2)
_REHEARSAL_CAMERA_PROBABILITY = 0.7

# Images are cached at up to this multiple of the inference resolution, so that zooming in shows real detail.
_CACHE_OVERSAMPLING = 2


class CoalDatasetMapper:
    """Builds Detectron2 training inputs for samples by index, and caches the decoded samples in memory.

    Attributes:
        samples: the training samples, with surface pseudo-labels if the model has a surface head.
        use_bitmasks: whether the instances' masks are full-size `BitMasks`.
    """

    def __init__(self, cfg: CfgNode, samples: Sequence[Sample]) -> None:
        self.input_cfg = cfg.INPUT
        self.preprocessing = build_preprocessing(cfg)
        self.postprocess_config = build_postprocess_config(cfg)

        self.is_semantic = cfg.MODEL.META_ARCHITECTURE == "CoalSemanticSegmentor"
        self.background_label = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
        self.has_surface_head = cfg.MODEL.GROUND.ENABLED
        self.supports_ignore_mask = cfg.MODEL.PROPOSAL_GENERATOR.NAME == "CoalRPN"
        # The instances in rehearsal samples are unlabeled, so the model must be able to ignore them.
        self.use_rehearsal = self.has_surface_head and (self.supports_ignore_mask or self.is_semantic)
        # PointRend and Detectron2's training visualization read whole masks, not only their crops.
        reads_whole_masks = "PointRend" in cfg.MODEL.ROI_MASK_HEAD.NAME or cfg.VIS_PERIOD > 0
        self.use_bitmasks = reads_whole_masks and not self.is_semantic
        # A mask head has a finer resolution than the network's input.
        self.id_map_scale = 1 if self.is_semantic else 2

        self.samples = add_surface_pseudo_labels(samples, self.preprocessing) if self.has_surface_head else samples
        augment_cfg = cfg.INPUT.AUGMENT
        self.photometric_augmentation = PhotometricAugmentation(
            light_strength=augment_cfg.LIGHT,
            color_strength=augment_cfg.COLOUR,
            dust_probability=augment_cfg.DUST,
            blur_probability=augment_cfg.BLUR,
            noise_probability=augment_cfg.NOISE,
            camera_probability=augment_cfg.CAMERA,
        )
        self.copy_paste = CopyPaste(self.id_map_scale)
        self.cache: dict[int, SegmentationSample] = {}
        self.remaining_cache_bytes = cfg.DATALOADER.CACHE_GB * 2**30 / max(cfg.DATALOADER.NUM_WORKERS, 1)

    def __call__(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """Return a training input for `samples[index]`, with the keys that `training.targets` describes."""
        augment_cfg = self.input_cfg.AUGMENT
        crop = self._sample_crop(self.samples[index], rng)
        if self.use_rehearsal and rng.random() < augment_cfg.FINES:
            return self._build_model_input(self._sample_rehearsal_crop(crop.extent, rng))
        if augment_cfg.COPY_PASTE:
            self._apply_copy_paste(crop, rng)
        if self.has_surface_head and rng.random() < augment_cfg.FINES:
            paste_fines(rng, crop, self.id_map_scale)
        crop.image = self.photometric_augmentation(rng, crop.image)
        return self._build_model_input(crop)

    def _build_model_input(self, crop: SegmentationSample) -> dict[str, Any]:
        if self.is_semantic:
            model_input = build_semantic_input(crop, self.background_label, self.postprocess_config)
        else:
            model_input = build_instance_input(
                crop, self.id_map_scale, use_bitmasks=self.use_bitmasks, supports_ignore_mask=self.supports_ignore_mask
            )
        if self.has_surface_head:
            model_input["surface"] = build_surface_target(crop)
        return model_input

    def _apply_copy_paste(self, crop: SegmentationSample, rng: np.random.Generator) -> None:
        self.copy_paste.collect_instances(rng, crop)
        if self.copy_paste.instance_bank and rng.random() < self.input_cfg.AUGMENT.COPY_PASTE:
            width, height = crop.extent
            max_paste_count = _MIN_PASTE_LIMIT + width * height // _AREA_PER_EXTRA_PASTE
            for _ in range(rng.integers(1, max_paste_count + 1)):
                self.copy_paste.paste_instance(rng, crop)

    def _sample_rehearsal_crop(self, crop_extent: tuple[int, int], rng: np.random.Generator) -> SegmentationSample:
        source = render_rehearsal_sample(int(rng.integers(REHEARSAL_SAMPLE_COUNT)), self.preprocessing.enhance)
        transform = sample_orientation(rng, "horizontal", rotate=True) * rng.uniform(*_REHEARSAL_ZOOM_RANGE)
        center = sample_crop_center(rng, source, transform, crop_extent)
        crop = warp_sample(source, transform, center, crop_extent, self.id_map_scale)
        augmentation = replace(self.photometric_augmentation, camera_probability=_REHEARSAL_CAMERA_PROBABILITY)
        crop.image = augmentation(rng, crop.image)
        return crop

    def _sample_crop(self, sample: Sample, rng: np.random.Generator) -> SegmentationSample:
        """Apply the geometric augmentations. The crop is a square patch, or has the resized image's size."""
        augment_cfg = self.input_cfg.AUGMENT
        patch_size = self.input_cfg.PATCH_SIZE
        source = self._load_sample(sample)
        source_width = source.image.shape[1]

        base_scale = self._sample_scale(sample, rng)
        scale = base_scale
        any_angle = False
        if rng.random() > _EXACT_GRID_PROBABILITY:
            scale *= augment_cfg.ZOOM ** rng.uniform(-1, 1)
            # A box label is no longer tight after an oblique rotation.
            any_angle = rng.random() < _ANY_ANGLE_PROBABILITY and not sample.has_boxes
        orientation = sample_orientation(rng, self.input_cfg.RANDOM_FLIP, rotate=augment_cfg.TURNS, any_angle=any_angle)

        if patch_size:
            crop_extent = (patch_size, patch_size)
        else:
            width = max(1, round(sample.width * base_scale))
            height = max(1, round(sample.height * base_scale))
            is_transposed = orientation[0, 0] == 0
            crop_extent = (height, width) if is_transposed else (width, height)

        focus_point = None
        if patch_size and sample.instances and rng.random() < _INSTANCE_CROP_PROBABILITY:
            box = np.array(self._sample_instance(sample, rng).xywh)
            if self.is_semantic:
                relative_position = rng.random(2)
            else:
                # A detector must see the whole instance.
                scale = min(scale, _MAX_INSTANCE_PATCH_RATIO * patch_size / box[2:].max())
                relative_position = np.full(2, 0.5)
            focus_point = (box[:2] + relative_position * box[2:]) * source_width / sample.width

        transform = orientation * source_width / (sample.width * scale)
        center = sample_crop_center(rng, source, transform, crop_extent, focus_point)
        return warp_sample(source, transform, center, crop_extent, self.id_map_scale)

    def _sample_instance(self, sample: Sample, rng: np.random.Generator) -> Annotation:
        """Select the instance that a patch is located at."""
        instances = sample.instances
        if self.is_semantic:
            return instances[rng.integers(len(instances))]
        # In proportion to area: large lumps are few and most of the mass, but count once each in a detector's loss.
        cumulative_areas = np.cumsum([instance.area for instance in instances])
        return instances[np.searchsorted(cumulative_areas, rng.random() * cumulative_areas[-1])]

    def _sample_scale(self, sample: Sample, rng: np.random.Generator) -> float:
        """Return INPUT.SCALE if it is set, and otherwise the scale that Detectron2's ResizeShortestEdge would draw."""
        if self.input_cfg.SCALE:
            return self.input_cfg.SCALE
        short_sides = self.input_cfg.MIN_SIZE_TRAIN
        if not any(short_sides):
            return 1.0
        if self.input_cfg.MIN_SIZE_TRAIN_SAMPLING == "range":
            short_side = rng.uniform(*short_sides)
        else:
            short_side = rng.choice(short_sides)
        return min(short_side / min(sample.size), self.input_cfg.MAX_SIZE_TRAIN / max(sample.size))

    def _load_sample(self, sample: Sample) -> SegmentationSample:
        """Decode a sample, or return it from the cache."""
        # Keyed by identity and not by index, since a sample may be listed repeatedly to be drawn more often.
        cache_key = id(sample)
        if cache_key in self.cache:
            return self.cache[cache_key]
        inference_scale = self.preprocessing.get_scale(*sample.size)
        oversampled_scale = _CACHE_OVERSAMPLING * inference_scale
        # Enhancement and Pillow's antialiasing depend on the resolution, so they are applied at that of inference.
        if self.preprocessing.enhance or (self.preprocessing.use_detectron2_resize and inference_scale < 1):
            image_scale = inference_scale
        else:
            image_scale = min(1.0, oversampled_scale)
        decoded = SegmentationSample.from_sample(sample, self.preprocessing, image_scale, oversampled_scale)
        if decoded.nbytes <= self.remaining_cache_bytes:
            self.cache[cache_key] = decoded
            self.remaining_cache_bytes -= decoded.nbytes
        return decoded
