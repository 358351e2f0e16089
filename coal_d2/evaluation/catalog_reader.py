"""Reads datasets from Detectron2's DatasetCatalog."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from coal_d2.data.dataset import Dataset, Problems
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.utils.errors import CoalError


def read_catalog(splits: Mapping[str, Sequence[str]]) -> Dataset:
    """Combine registered datasets into one `Dataset`.

    Args:
        splits: maps each split to the registered names that it consists of, as in `{"train": cfg.DATASETS.TRAIN}`.
    """
    declared_classes: list[str] = []
    category_ids: dict[str, dict[str, str]] = {}

    def iterate_images() -> Iterator[RawImage]:
        for split, dataset_names in splits.items():
            for dataset_name in dataset_names:
                records, classes = _load_records(dataset_name)
                declared_classes.extend(classes)
                category_ids[split] = _get_category_names(dataset_name, classes)
                for record in records:
                    yield _convert_record(record, split, classes)

    source = ", ".join(chain.from_iterable(splits.values()))
    dataset = normalize_dataset(source, iterate_images(), declared_classes, Problems())
    dataset.category_ids = category_ids
    return dataset


def _load_records(dataset_name: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the dataset dicts and the class names of a registered dataset."""
    if dataset_name not in DatasetCatalog:
        raise CoalError(f"DATASETS: '{dataset_name}' is not registered; register it, or pass --data DIR")
    # Loading a COCO dataset sets its thing_classes, so the records are loaded first.
    records = DatasetCatalog.get(dataset_name)
    classes = MetadataCatalog.get(dataset_name).get("thing_classes")
    if not classes:
        raise CoalError(f"DATASETS: '{dataset_name}' has no thing_classes; set them in its metadata")
    return records, classes


def _get_category_names(dataset_name: str, classes: Sequence[str]) -> dict[str, str]:
    """Return the class name of each category id in the dataset's label file."""
    contiguous_ids = MetadataCatalog.get(dataset_name).get("thing_dataset_id_to_contiguous_id")
    if not contiguous_ids:
        return {str(class_index): name for class_index, name in enumerate(classes)}
    return {str(category_id): classes[class_index] for category_id, class_index in contiguous_ids.items()}


def _convert_record(record: dict[str, Any], split: str, classes: Sequence[str]) -> RawImage:
    shapes = []
    for index, annotation in enumerate(record.get("annotations", [])):
        location = f"{record['file_name']}, annotation {index}"
        class_index = annotation["category_id"]
        if class_index not in range(len(classes)):
            raise CoalError(f"{location}: category_id {class_index} is outside thing_classes; number classes from 0")
        is_crowd = bool(annotation.get("iscrowd"))
        shapes.append(RawShape(classes[class_index], annotation.get("segmentation"), location, is_crowd))
    size = (record["height"], record["width"]) if "height" in record else None
    return RawImage(Path(record["file_name"]), split, shapes, size, record.get("image_id"))
