"""Fits the linear layer of `LumpClassifier` to a dataset's instances."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode

from coal_d2.data.dataset import Sample, has_one_class_per_image
from coal_d2.modeling.classifier import LumpClassifier
from coal_d2.modeling.postprocess_config import build_preprocessing
from coal_d2.processing.classifier_patches import crop_with_mask, extract_patches, prepare_classifier_image
from coal_d2.training.transforms.photometry import PhotometricAugmentation

_TARGET_EXAMPLE_COUNT = 5000  # Augmented examples in total, divided equally among the classes.
_MAX_COPIES_PER_INSTANCE = 12
_MAX_DECODED_PIXELS = 300_000_000
_MIN_IMAGE_COUNT = 20  # Takes precedence over _MAX_DECODED_PIXELS.
_BATCH_SIZE = 64

_BRIGHTNESS_RANGE = (35, 160)  # An instance's mean gray level under any illumination.
_COLOR_CAST_PROBABILITY = 0.5
_COLOR_CAST_LOG_STD = 0.1
_MAX_ZOOM_JITTER = 1.2

_STD_SMOOTHING = 0.05  # The fraction of the mean standard deviation that is added to each feature's.
# The maximum median logit margin is interpolated between these values, by the error rate on the training examples.
_ERROR_RATE_RANGE = (0.02, 0.06)
_MARGIN_RANGE = (4.0, 0.5)
_EPSILON = 1e-6
_MIN_CLASS_PRIOR = 1e-9


@torch.no_grad()
def fit_classifier(cfg: CfgNode, samples: Sequence[Sample], count: int) -> LumpClassifier:
    """Fit a classifier by linear discriminant analysis, with covariance shrinkage so that few instances suffice.

    Args:
        cfg: provides the preprocessing, the augmentation, MODEL.CLASSIFIER.SHRINKAGE and MODEL.DEVICE.
        samples: the training split.
        count: the number of classes.
    """
    device = cfg.MODEL.DEVICE
    classifier = LumpClassifier(count).to(device, memory_format=torch.channels_last)
    patches, labels = zip(*_iter_training_examples(cfg, samples))
    feature_batches = []
    for batch in torch.from_numpy(np.array(patches)).split(_BATCH_SIZE):
        feature_batches.append(classifier.extract_features(batch.to(device)).cpu())
    features = torch.cat(feature_batches).double().numpy()

    weights, biases = _fit_linear_discriminant(features, np.array(labels), count, cfg.MODEL.CLASSIFIER.SHRINKAGE)
    classifier.linear.weight.copy_(torch.from_numpy(weights))
    classifier.linear.bias.copy_(torch.from_numpy(biases))
    return classifier


def _fit_linear_discriminant(
    features: np.ndarray, labels: np.ndarray, class_count: int, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (class_count, D) weights and (class_count,) biases for (N, D) `features` with (N,) `labels`."""
    example_count, feature_count = features.shape
    feature_mean = features.mean(0)
    feature_std = features.std(0)
    feature_std = feature_std + _STD_SMOOTHING * feature_std.mean() + _EPSILON
    standardized = (features - feature_mean) / feature_std

    class_means = np.zeros((class_count, feature_count))
    for class_id in np.unique(labels):
        class_means[class_id] = standardized[labels == class_id].mean(0)
    residuals = standardized - class_means[labels]
    covariance = residuals.T @ residuals / example_count + shrinkage * np.eye(feature_count)
    weights = np.linalg.solve(covariance, class_means.T).T
    biases = -0.5 * (weights * class_means).sum(1)

    logit_scale = _compute_logit_scale(standardized @ weights.T + biases, labels)
    class_fractions = np.bincount(labels, minlength=class_count) / example_count
    log_priors = np.log(np.sqrt(class_fractions) + _MIN_CLASS_PRIOR)
    # Fold the standardization into the layer.
    weights = logit_scale * weights / feature_std
    biases = logit_scale * biases + log_priors - weights @ feature_mean
    return weights, biases


def _compute_logit_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor, at most 1, that calibrates the (N, K) `logits` of the training examples.

    The discriminant treats every feature as independent evidence, so it is overconfident. The higher its error rate,
    the smaller the margin that it is left with, and the more weight the box head's class prediction has.
    """
    error_rate = np.mean(logits.argmax(1) != labels)
    max_margin = float(np.interp(error_rate, _ERROR_RATE_RANGE, _MARGIN_RANGE))
    sorted_logits = np.sort(logits)
    median_margin = float(np.median(sorted_logits[:, -1] - sorted_logits[:, -2]))
    return min(1.0, max_margin / max(median_margin, _EPSILON))


def _count_instances_per_class(samples: Sequence[Sample]) -> np.ndarray:
    return np.bincount([instance.class_id for sample in samples for instance in sample.instances])


def _select_samples(samples: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    """Select samples with instances at random, favoring the rarest classes, up to _MAX_DECODED_PIXELS."""
    samples = [sample for sample in samples if sample.instances]
    class_counts = _count_instances_per_class(samples)
    rarest_class_counts = []
    for sample in samples:
        rarest_class_counts.append(min(class_counts[instance.class_id] for instance in sample.instances))
    order = np.argsort(np.array(rarest_class_counts) * rng.random(len(samples)))
    cumulative_pixels = np.cumsum([samples[index].width * samples[index].height for index in order])
    sample_count = max(_MIN_IMAGE_COUNT, np.searchsorted(cumulative_pixels, _MAX_DECODED_PIXELS))
    return [samples[index] for index in order[:sample_count]]


def _iter_training_examples(cfg: CfgNode, samples: Sequence[Sample]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the classifier's input patches and the class of augmented copies of the instances."""
    rng = np.random.default_rng(0)
    samples = _select_samples(samples, rng)
    # If no image has two classes, the illumination would separate the classes as well as their material does.
    augmentation = _InstanceAugmentation(cfg, rng, randomize_illumination=has_one_class_per_image(samples))
    class_counts = _count_instances_per_class(samples)
    examples_per_class = _TARGET_EXAMPLE_COUNT / np.count_nonzero(class_counts)
    mean_copy_counts = np.minimum(examples_per_class / np.maximum(class_counts, 1), _MAX_COPIES_PER_INSTANCE)
    preprocessing = build_preprocessing(cfg)
    for sample in samples:
        image, zoom = prepare_classifier_image(sample.read_image(), sample.size, preprocessing, cfg.INPUT.SCALE or 1)
        lumps = sample.to_lumps()
        for crop, class_id in zip(lumps.crops, lumps.classes.tolist()):
            copy_count = int(mean_copy_counts[class_id] + rng.random())  # Stochastic rounding.
            for copy_index in range(copy_count):
                yield augmentation(crop_with_mask(image, crop), zoom, copy_index), class_id


class _InstanceAugmentation:
    """Augments one instance. The copy's index determines which augmentations apply, so that each is represented."""

    def __init__(self, cfg: CfgNode, rng: np.random.Generator, *, randomize_illumination: bool) -> None:
        augment_cfg = cfg.INPUT.AUGMENT
        self.rng = rng
        self.has_masks = cfg.MODEL.MASK_ON
        self.rotate = augment_cfg.TURNS
        self.randomize_illumination = randomize_illumination
        self.photometric_augmentation = PhotometricAugmentation(
            light_strength=augment_cfg.LIGHT,
            color_strength=augment_cfg.COLOUR,
            dust_probability=0,
            blur_probability=augment_cfg.BLUR,
            noise_probability=augment_cfg.NOISE,
        )

    def __call__(self, pixels: np.ndarray, zoom: float, copy_index: int) -> np.ndarray:
        """Return the (2 * PATCH_SIZE, PATCH_SIZE, 4) patches of (H, W, 4) BGR and mask `pixels`, which may change."""
        rng = self.rng
        if not self.has_masks:
            pixels[..., 3] = 255  # The masks of such a model are its boxes.
        if self.rotate:
            pixels = np.rot90(pixels, rng.integers(4))
            column_step = rng.choice((-1, 1))
            pixels = np.ascontiguousarray(pixels[:, ::column_step])
        if copy_index % 2 == 1:
            # A predicted mask's boundary differs from the labeled one.
            operation = (cv2.MORPH_ERODE, cv2.MORPH_DILATE)[rng.integers(2)]
            pixels[..., 3] = cv2.morphologyEx(pixels[..., 3], operation, np.ones((3, 3)))
        if self.randomize_illumination:
            pixels = self._replace_mean_color(pixels)
        if copy_index > 0 or self.randomize_illumination:
            pixels[..., :3] = self.photometric_augmentation(rng, np.ascontiguousarray(pixels[..., :3]))
        if copy_index % 3 == 2:
            zoom *= _MAX_ZOOM_JITTER ** rng.uniform(-1, 1)
        return np.concatenate(extract_patches(pixels, zoom))

    def _replace_mean_color(self, pixels: np.ndarray) -> np.ndarray:
        """Scale the color channels so that their mean within the mask is random."""
        log_brightness = self.rng.uniform(*np.log(_BRIGHTNESS_RANGE))
        log_color_cast = self.rng.normal(0, _COLOR_CAST_LOG_STD, 3)
        if self.rng.random() >= _COLOR_CAST_PROBABILITY:
            log_color_cast[:] = 0
        mean_color = np.array(cv2.mean(pixels, pixels[..., 3])[:3])
        gains = np.exp(log_brightness + log_color_cast) / (mean_color + 1)
        return cv2.multiply(pixels, (*gains.tolist(), 1.0))
