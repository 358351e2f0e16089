"""Write a table and an image grid of the labeled frames for manual review, in order of increasing confidence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coal_d2.data.dataset import Sample
from coal_d2.data.formats.labelme import read_labelme
from coal_d2.io.images import write_image
from coal_d2.io.output import OutputDirectory
from coal_d2.labeling.labelme_directory import LabeledFrame
from coal_d2.visualization.image_grids import draw_sample_thumbnail, make_image_grid
from coal_d2.visualization.spreadsheet import write_csv

REVIEW_TABLE_FILE = "review.csv"
REVIEW_IMAGE_FILE = "review.jpg"

_MANIFEST_KEY = "label"
_MAX_GRID_IMAGES = 60
_MAX_GRID_COLUMNS = 4


def validate_review_output(directory: Path) -> None:
    """Raise CoalError if `write_review` would have to replace a file that it did not write."""
    OutputDirectory(directory, _MANIFEST_KEY).validate([REVIEW_TABLE_FILE, REVIEW_IMAGE_FILE])


def write_review(directory: Path, frames: Sequence[LabeledFrame]) -> int:
    """Write the review files from the current content of the label files, and return the total instance count."""
    rows: list[tuple[str, float | None, int]] = []
    captioned_images: list[tuple[np.ndarray, str]] = []
    class_names: list[str] = []  # of all files, so that a class has the same color in every image
    for frame in sorted(frames, key=lambda frame: math.inf if frame.confidence is None else frame.confidence):
        dataset = read_labelme(directory, [frame.label_path])
        class_names += [name for name in dataset.classes if name not in class_names]
        for sample in dataset:
            rows.append((sample.path.name, frame.confidence, len(sample.instances)))
            if len(captioned_images) < _MAX_GRID_IMAGES:
                remapped_sample = _remap_classes(sample, [class_names.index(name) for name in dataset.classes])
                caption = sample.path.name if frame.confidence is None else f"{frame.confidence:.2f} {sample.path.name}"
                captioned_images.append((draw_sample_thumbnail(remapped_sample, tuple(class_names)), caption))

    with OutputDirectory(directory, _MANIFEST_KEY).stage() as staging_directory:
        write_csv(staging_directory / REVIEW_TABLE_FILE, ["frame", "certainty", "lumps"], rows)
        if captioned_images:
            grid = make_image_grid(captioned_images, min(_MAX_GRID_COLUMNS, len(captioned_images)))
            write_image(staging_directory / REVIEW_IMAGE_FILE, grid, mark_as_visualization=True)
    return sum(instance_count for _, _, instance_count in rows)


def _remap_classes(sample: Sample, new_class_ids: list[int]) -> Sample:
    annotations = [
        replace(annotation, class_id=new_class_ids[annotation.class_id]) for annotation in sample.annotations
    ]
    return replace(sample, annotations=annotations)
