"""The `data check` and `data convert` workflows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset, Problems
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import split_samples
from coal_d2.data.validation import check_dataset, compute_statistics
from coal_d2.data.writer import validate_dataset_output, write_dataset
from coal_d2.utils.errors import CoalError
from coal_d2.visualization.image_grids import make_dataset_grid, validate_grid_path, write_image_grid
from coal_d2.workflows.arguments import PathLike

logger = logging.getLogger(__name__)

_SPLIT_NAMES = ("train", "val", "test")


@dataclass(frozen=True)
class DataReport:
    """The result of `check_data`.

    Attributes:
        dataset: the data set, without the images and annotations that the reader rejected.
        problems: all errors and warnings.
        statistics: see `compute_statistics`.
    """

    dataset: Dataset
    problems: Problems
    statistics: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return what `data check --json` prints."""
        return self.statistics | {"problems": [problem.to_dict() for problem in self.problems]}


def check_data(
    data: PathLike, *, classes: str | None = None, contact_sheet_path: PathLike | None = None, overwrite: bool = False
) -> DataReport:
    """Validate a data set, compute its statistics, and draw its labels on a contact sheet.

    Args:
        data, classes: see `read_dataset`.
        contact_sheet_path: the image file to write. The default is a temporary file, whose path is logged.
        overwrite: whether to replace a contact sheet from an earlier run.
    """
    image_path = None if contact_sheet_path is None else Path(contact_sheet_path)
    validate_grid_path(image_path, overwrite)
    dataset = read_dataset(data, classes)
    problems = check_dataset(dataset)
    image_grid = make_dataset_grid(dataset, {problem.location for problem in problems.errors})
    if image_grid is not None:
        logger.info("Labels drawn on images: %s", write_image_grid(image_grid, image_path))
    return DataReport(dataset, problems, compute_statistics(dataset))


def convert_data(
    data: PathLike,
    output_directory: PathLike,
    *,
    label_format: str = "coco",
    split_ratios: Sequence[float] | None = None,
    seed: int = 0,
    skip_invalid: bool = False,
    classes: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a data set in another format, with copies of its images.

    Args:
        data, classes: see `read_dataset`.
        output_directory: the destination.
        label_format: "coco", "labelme" or "yolo".
        split_ratios: the relative sizes of new train, val and optionally test splits. A single value below 1 is the
            train fraction, and the rest is val. The default preserves the existing splits.
        seed: the seed of the new splits.
        skip_invalid: whether to omit the images and annotations that have errors, instead of raising the first error.
        overwrite: whether to replace a data set from an earlier conversion.
    """
    output_directory = Path(output_directory)
    ratios_by_split = None if split_ratios is None else _map_ratios_to_splits(split_ratios)
    validate_dataset_output(output_directory, overwrite)
    dataset = read_dataset(data, classes)
    problems = check_dataset(dataset)
    if not skip_invalid:
        problems.raise_errors()
    for problem in problems:
        logger.warning("%s", problem)

    invalid_paths = {problem.location for problem in problems.errors}
    for samples in dataset.splits.values():
        samples[:] = [sample for sample in samples if str(sample.path) not in invalid_paths]
    if ratios_by_split is not None:
        dataset.splits = split_samples(list(dataset), ratios_by_split, seed)
    write_dataset(dataset, output_directory, label_format)
    split_sizes = ", ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    logger.info("Wrote %s: %s", output_directory, split_sizes)


def _map_ratios_to_splits(ratios: Sequence[float]) -> dict[str, float]:
    if len(ratios) > len(_SPLIT_NAMES):
        raise CoalError(f"--split must be train:val or train:val:test, got {len(ratios)} ratios")
    if len(ratios) == 1 and ratios[0] < 1:
        ratios = [ratios[0], 1 - ratios[0]]
    return dict(zip(_SPLIT_NAMES, ratios))
