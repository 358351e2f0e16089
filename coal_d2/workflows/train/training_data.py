"""Load, validate and register the data set of a run."""

import os
from collections.abc import Sequence
from pathlib import Path

from coal_d2.data.dataset import Dataset
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import ensure_validation_split
from coal_d2.data.validation import check_dataset
from coal_d2.evaluation.catalog_reader import read_catalog
from coal_d2.labeling.box_to_mask import convert_boxes_to_masks
from coal_d2.training.catalog import register_dataset
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.train.request import TrainingRequest

# The data set of a run is in Detectron2's catalog as coal_d2_train, coal_d2_val and coal_d2_test.
CATALOG_NAME = "coal_d2"


def load_dataset(
    request: TrainingRequest, train_names: Sequence[str], test_names: Sequence[str], is_training: bool = True
) -> Dataset:
    """Return `request.data`, or else the registered data sets with these names, or else the default directory's.

    The result has passed validation, has a val split, and is registered under CATALOG_NAME.

    Args:
        is_training: whether a train split is required.
    """
    if isinstance(request.data, Dataset):
        dataset = request.data
    elif is_from_catalog(request, [*train_names, *test_names]):
        dataset = read_catalog({"train": train_names, "val": test_names})
    else:
        dataset = read_dataset(request.data or _find_default_dataset(), request.classes)
    check_dataset(dataset).report()
    if is_training or "val" not in dataset.splits:
        dataset = ensure_validation_split(dataset)
    register_dataset(CATALOG_NAME, dataset)
    return dataset


def is_from_catalog(request: TrainingRequest, names: Sequence[str]) -> bool:
    """Return whether the run reads data sets that the user has registered under these names."""
    return request.data is None and not all(name.startswith(f"{CATALOG_NAME}_") for name in names)


def convert_box_labels(dataset: Dataset, teacher: str | None) -> None:
    """Give the train split masks where it has only boxes. The other splits keep their boxes, and are scored by them."""
    if any(sample.has_boxes for sample in dataset.splits["train"]):
        dataset.splits["train"] = convert_boxes_to_masks(dataset.splits["train"], teacher)
        register_dataset(CATALOG_NAME, dataset)


def get_report_split(dataset: Dataset) -> str:
    """Return the split of the final report: test if there is one, because the model is selected on val."""
    return "test" if dataset.splits.get("test") else "val"


def _find_default_dataset() -> Path:
    path = Path(os.environ.get("DETECTRON2_DATASETS", "datasets"), "coal_gangue")
    if not path.exists():
        raise CoalError(
            f"{path}: not found; pass --data DIR, or create it with `coal-d2 data convert YOUR_LABELS --output {path}` "
            f"or `coal-d2 simulate --output {path}`"
        )
    return path
