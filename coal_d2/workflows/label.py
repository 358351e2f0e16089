"""The `label` workflow: pseudo-label a diverse set of frames and write them as a LabelMe directory."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coal_d2.io.inputs import Inputs, find_inputs
from coal_d2.io.output import lock_directory
from coal_d2.labeling.frame_selection import read_frames, select_frames
from coal_d2.labeling.labelme_directory import LabeledFrame, label_frame
from coal_d2.labeling.pseudo_labels import generate_pseudo_labels
from coal_d2.labeling.review import REVIEW_IMAGE_FILE, validate_review_output, write_review
from coal_d2.labeling.sam_predictor import SamPredictor
from coal_d2.structures.classes import normalize_class_name
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.arguments import PathLike, ProgressWrapper, load_segmenter, skip_progress, to_path_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelingResult:
    """The result of `label_inputs`.

    Attributes:
        frames: the selected frames, including those that already had labels.
        failures: a message for each input that could not be read.
    """

    frames: list[LabeledFrame]
    failures: list[str]


def label_inputs(
    inputs_by_class: Mapping[str | None, PathLike | Iterable[PathLike]],
    output_directory: PathLike,
    *,
    max_frames: int = 40,
    model: PathLike | None = None,
    teacher: str | None = None,
    scale: float | None = None,
    selection_progress: ProgressWrapper = skip_progress,
    labeling_progress: ProgressWrapper = skip_progress,
) -> LabelingResult:
    """Select frames, label them with a segmenter and SAM, and write the labels and the review files.

    Args:
        inputs_by_class: images, videos, directories or globs, by the class of all their lumps. The lumps in the
            inputs under the key None get the classes that `model` predicts.
        output_directory: the LabelMe directory. A frame that already has a label file there is not labeled again.
        max_frames: the number of frames, divided equally among the classes and rounded up.
        model, scale: see `Segmenter.load`.
        teacher: the SAM 2.1 model, as a Hugging Face id or a directory.
        selection_progress, labeling_progress: report the progress of the two stages, once for each class.
    """
    output_directory = Path(output_directory)
    runs = {class_name: find_inputs(to_path_list(paths)) for class_name, paths in inputs_by_class.items()}
    _validate_disjoint_inputs(runs.values())
    validate_review_output(output_directory)
    segmenter = load_segmenter(model, scale=scale, require_masks=True, log_notice=False)
    if None in runs:
        _validate_model_classes([class_name for class_name in runs if class_name], segmenter.classes)
    generate_labels = partial(generate_pseudo_labels, segmenter=segmenter, predictor=SamPredictor(teacher))

    labeled_frames = []
    with lock_directory(output_directory):
        for class_name, inputs in runs.items():
            frames = select_frames(inputs, math.ceil(max_frames / len(runs)), selection_progress)
            logger.info("Labeling %d frames%s", len(frames), f" of {class_name}" if class_name else "")
            for frame, image in labeling_progress(read_frames(frames), len(frames)):
                labeled_frames.append(label_frame(frame, image, output_directory, generate_labels, class_name))

    warnings = [warning for inputs in runs.values() for warning in inputs.warnings]
    failures = [failure for inputs in runs.values() for failure in inputs.failures]
    for message in warnings + failures:
        logger.warning("%s", message)
    if labeled_frames:
        instance_count = write_review(output_directory, labeled_frames)
        logger.info(
            "%d lumps in %d frames, of which %d already had labels. Review %s, which shows the least certain first.",
            instance_count,
            len(labeled_frames),
            sum(not frame.is_new for frame in labeled_frames),
            output_directory / REVIEW_IMAGE_FILE,
        )
    return LabelingResult(labeled_frames, failures)


def _validate_disjoint_inputs(runs: Iterable[Inputs]) -> None:
    class_counts: Counter[Path] = Counter()
    for inputs in runs:
        paths = {*inputs.videos, *(image.path for image in inputs.images)}
        class_counts.update(path.resolve() for path in paths)
    for path, class_count in class_counts.items():
        if class_count > 1:
            raise CoalError(f"{path}: is specified for two classes; use separate files for each class")


def _validate_model_classes(requested_classes: Iterable[str], model_classes: Iterable[str]) -> None:
    """Inputs without a class can be mixed with the others only if the model predicts all the requested classes."""
    if not set(map(normalize_class_name, requested_classes)) <= set(map(normalize_class_name, model_classes)):
        raise CoalError("label: some inputs have a CLASS= prefix and some do not; add one to every input")
