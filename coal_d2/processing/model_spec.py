"""The description of a model that is stored beside its weights, and is the same on every backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coal_d2.processing.preprocessing import Preprocessing
from coal_d2.processing.tiling import MIN_TILE_PIXELS
from coal_d2.structures.classes import normalize_class_name

MODEL_FILE = "model.safetensors"
PRETRAINED_DIRECTORY = Path(__file__).parent.parent / "weights"
PRETRAINED_MODELS = ("rt", "dirunet")


@dataclass(frozen=True)
class PostprocessConfig:
    """The constants that convert a network's outputs into instances: `MODEL.TUNING` in a config.

    Sizes are in network pixels, that is, after resizing. docs/postprocessing.md has the measured gain of each.

    Attributes:
        enabled: False selects single-scale inference with no rescoring.
        min_multiscale_size: a frame whose shorter side is at least this gets another pass at a coarser scale.
        large_instance_size: coarser passes keep only instances with a side of at least this.
        downsample_factor: the ratio of the scales of consecutive passes.
        max_tile_pixels: a larger frame is processed in tiles, which bounds memory.
        duplicate_overlap_ratio: a mask is a duplicate if higher-scoring masks cover more than this fraction of it.
        duplicate_score_decay: the factor applied to a duplicate's score.
        size_penalty: a score is multiplied by `size / (size + size_penalty)`.
        min_coarse_fraction: a large instance's score is reduced if the surface head classifies less than this
            fraction of it as coarse material.
        class_vote: in a model with a classifier, the logit that is added to the box head's class. With 0, the box
            head is class-agnostic.
        marker_threshold: in a semantic model, the probability above which a pixel belongs to a watershed marker.
        min_marker_area: the minimum pixel count of a marker.
        max_boundary_width: the maximum distance between an instance's contour and its marker.
    """

    enabled: bool = True
    min_multiscale_size: int = 700
    large_instance_size: int = 150
    downsample_factor: int = 3
    max_tile_pixels: int = 1280 * 1280
    duplicate_overlap_ratio: float = 0.6
    duplicate_score_decay: float = 0.25
    size_penalty: float = 0.0
    min_coarse_fraction: float = 0.0
    class_vote: float = 0.0
    marker_threshold: float = 0.6
    min_marker_area: int = 6
    max_boundary_width: int = 6

    def __post_init__(self) -> None:
        if self.downsample_factor < 2:
            raise ValueError(f"MODEL.TUNING.SHRINK must be at least 2, got {self.downsample_factor}")
        if self.min_multiscale_size < 2:
            raise ValueError(f"MODEL.TUNING.LARGE_FRAME must be at least 2, got {self.min_multiscale_size}")
        if self.max_tile_pixels < MIN_TILE_PIXELS:
            raise ValueError(f"MODEL.TUNING.TILE_PIXELS must be at least {MIN_TILE_PIXELS}, got {self.max_tile_pixels}")


@dataclass(frozen=True)
class ModelSpec:
    """A model's classes, preprocessing, postprocessing and metadata.

    Attributes:
        classes: the class names.
        is_semantic: True for a semantic segmentation network, False for a detector.
        size_divisibility: network inputs are padded to a multiple of this.
        threshold: the score threshold that maximized instance F1 on validation data.
        min_score: the lowest score that the model returns.
        has_masks: False for a model with no mask head, whose masks fill their boxes.
        gmacs: billions of multiply-accumulates for a 640x480 network input with ten instances.
        notice: a limitation that the commands print when they load the model.
        classifier_scale: the resize factor that the classifier was fitted at, or 0 if there is no classifier.
        confusion_matrix: instance counts on validation data, by true class (row) and predicted class (column).
        foreign_classes: the trailing entries of `classes` that come from a foreign object model. Only
            `composition.compose_specs` sets this and `foreign_threshold`.
        foreign_threshold: the foreign object model's `threshold`.
    """

    classes: tuple[str, ...]
    is_semantic: bool
    preprocessing: Preprocessing
    size_divisibility: int
    threshold: float = 0.5
    min_score: float = 0.05
    has_masks: bool = True
    postprocess_config: PostprocessConfig = field(default_factory=PostprocessConfig)
    parameter_count: int = 0
    gmacs: float = 0.0
    notice: str = ""
    classifier_scale: float = 0.0
    confusion_matrix: Sequence[Sequence[int]] = ()
    foreign_classes: tuple[str, ...] = ()
    foreign_threshold: float = 0.5

    def is_foreign_only(self, class_names: Sequence[str]) -> bool:
        """Return whether a dataset with these classes labels only foreign objects."""
        foreign_names = {normalize_class_name(name) for name in self.foreign_classes}
        return bool(class_names) and all(normalize_class_name(name) in foreign_names for name in class_names)

    def get_threshold(self, class_names: Sequence[str]) -> float:
        """Return the score threshold at which to evaluate a dataset with these classes."""
        return self.foreign_threshold if self.is_foreign_only(class_names) else self.threshold
