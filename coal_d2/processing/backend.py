"""The interface between postprocessing and the code that runs a network."""

from typing import NamedTuple, Protocol

import numpy as np

from coal_d2.processing.model_spec import PostprocessConfig

SAME_BOX_TOLERANCE = 0.1  # two boxes match if no coordinate differs by more than this fraction of the box size


class Detections(NamedTuple):
    """A detector's output for one frame.

    Attributes:
        boxes: (N, 4) XYXY, in network pixels.
        classes: (N,) class indices.
        scores: (N,).
        masks: (N, M, M) probabilities within the boxes.
        surface_logits: (h, w, 2), if the model has a surface head.
    """

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    masks: np.ndarray
    surface_logits: np.ndarray | None = None


class SemanticOutput(NamedTuple):
    """A semantic model's output for one frame.

    Attributes:
        probabilities: (K + 2, H, W): K classes, background and marker.
        surface_logits: (h, w, 2), if the model has a surface head.
    """

    probabilities: np.ndarray
    surface_logits: np.ndarray | None = None


class DetectionFilter(NamedTuple):
    """The conditions that a detection must meet. A backend may skip the mask of a box that fails them.

    Attributes:
        min_score: the minimum final score.
        max_count: the maximum number of detections, or None for no limit.
        min_side: the minimum length of a box's longer side.
        size_penalty: that of the `rescoring.apply_size_penalty` call which is still to come.
        excluded_boxes: (K, 4) boxes that a finer pass has already detected.
    """

    min_score: float
    max_count: int | None
    min_side: int = 0
    size_penalty: float = 0
    excluded_boxes: np.ndarray | None = None

    def select_boxes(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return (N,) booleans: False for those of the (N, 4) boxes that cannot meet the conditions."""
        sides = boxes[:, 2:] - boxes[:, :2]
        max_mask_sizes = np.sqrt(sides.prod(axis=1)) + 1
        is_selected = scores * max_mask_sizes >= self.min_score * (max_mask_sizes + self.size_penalty)
        is_selected &= sides.max(axis=1) >= self.min_side
        if self.excluded_boxes is not None:
            distances = np.abs(boxes[:, None] - self.excluded_boxes).max(axis=2)
            is_selected &= (distances > SAME_BOX_TOLERANCE * max_mask_sizes[:, None]).all(axis=1)
        return is_selected


class Backend(Protocol):
    """Runs one network on (H, W, C) uint8 frames that are preprocessed and padded."""

    name: str

    def detect(
        self, frame: np.ndarray, size: tuple[int, int], detection_filter: DetectionFilter, config: PostprocessConfig
    ) -> Detections:
        """Run a detector. `size` is the frame's (height, width) without padding."""

    def predict_semantic(self, frame: np.ndarray, config: PostprocessConfig) -> SemanticOutput:
        """Run a semantic model."""

    def classify(self, patches: np.ndarray) -> np.ndarray:
        """Return the classifier's (N, K) logits for the result of `extract_classifier_patches`."""

    def copy_for_worker(self, worker_count: int) -> "Backend":
        """Return a backend for one of `worker_count` threads that each process entire frames, or `self`."""
