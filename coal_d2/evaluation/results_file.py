"""Converts between COCO results files and the contiguous ids that evaluation uses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset, Sample
from coal_d2.data.formats.coco import normalize_id
from coal_d2.data.segmentation import parse_segmentation
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.result_ids import (
    IdConventions,
    get_category_names,
    get_image_ids,
    match_images_by_name,
    resolve_list_ids,
)
from coal_d2.io.files import read_json
from coal_d2.structures import rle
from coal_d2.structures.classes import normalize_class_name
from coal_d2.utils.errors import CoalError


def read_results(
    path: Path, dataset: Dataset, split: str, samples: Sequence[Sample], conventions: IdConventions | None = None
) -> tuple[Results, list[str]]:
    """Read any tool's predictions for `samples`.

    Args:
        path: a list of COCO results, or a complete COCO file such as `predict` writes. The images and categories of a
            complete file are matched by name.
        dataset: supplies the classes and the category ids of the labels.
        split: the name of the split that `samples` form.
        samples: the labeled images.
        conventions: how the ids in a list are interpreted. By default this is inferred.

    Returns:
        The results and their class names: the dataset's classes, followed by those that only the results have.
    """
    content = read_json(path)
    image_indices: Mapping[str, int]
    category_names: Mapping[str, str]
    try:
        if isinstance(content, dict):
            entries = content["annotations"]
            image_indices = match_images_by_name(path, content["images"], samples)
            category_names = {normalize_id(category["id"]): category["name"] for category in content["categories"]}
        else:
            entries = content
            image_indices, category_names = resolve_list_ids(
                path, entries, samples, get_category_names(dataset, split), conventions or IdConventions()
            )
        _validate_ids(path, split, entries, "image", image_indices)
        _validate_ids(path, split, entries, "category", category_names)
        return _convert_entries(entries, samples, dataset.classes, image_indices, category_names)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise CoalError(f"{path}: not COCO results for these images ({error!r})") from None


def to_dataset_ids(results: Results, dataset: Dataset, split: str) -> Results:
    """Return `results` with the ids of the label file, as other COCO tools expect. Unlabeled classes are dropped."""
    image_ids = get_image_ids(dataset.splits[split])
    category_id_by_name: dict[str, int | str] = {}
    for category_id, name in get_category_names(dataset, split).items():
        category_id_by_name[normalize_class_name(name)] = int(category_id) if category_id.isdigit() else category_id
    category_ids = {
        index: category_id_by_name.get(normalize_class_name(name)) for index, name in enumerate(dataset.classes, 1)
    }
    return [
        result | {"image_id": image_ids[result["image_id"] - 1], "category_id": category_ids[result["category_id"]]}
        for result in results
        if category_ids.get(result["category_id"]) is not None
    ]


def _validate_ids(path: Path, split: str, entries: Results, kind: str, known_ids: Mapping[str, object]) -> None:
    for entry in entries:
        entry_id = normalize_id(entry[f"{kind}_id"])
        if entry_id not in known_ids:
            raise CoalError(
                f"{path}: {kind} {entry_id} is not in the {split} labels; are these results for another split?"
            )


def _convert_entries(
    entries: Results,
    samples: Sequence[Sample],
    label_classes: Sequence[str],
    image_indices: Mapping[str, int],
    category_names: Mapping[str, str],
) -> tuple[Results, list[str]]:
    classes = list(label_classes)
    category_ids = {normalize_class_name(name): index for index, name in enumerate(classes, 1)}
    results = []
    for entry in entries:
        class_name = category_names[normalize_id(entry["category_id"])]
        normalized_name = normalize_class_name(class_name)
        if normalized_name not in category_ids:
            classes.append(class_name)
            category_ids[normalized_name] = len(classes)
        image_id = image_indices[normalize_id(entry["image_id"])]
        result = {"image_id": image_id, "category_id": category_ids[normalized_name], "score": float(entry["score"])}
        results.append(result | _parse_geometry(entry, samples[image_id - 1].size))
    return results, classes


def _parse_geometry(entry: Mapping[str, Any], image_size: tuple[int, int]) -> dict[str, Any]:
    if not entry.get("segmentation"):
        return {"bbox": [float(value) for value in entry["bbox"]]}
    mask, _ = parse_segmentation(entry["segmentation"], image_size)
    return {"segmentation": mask, "bbox": entry.get("bbox") or rle.get_box(mask)}
