"""Determines which images and classes the ids in a results file refer to.

Only ids and names are inspected, never scores or overlaps. If two conventions fit a file and disagree, the user has to
choose one: choosing the better fit would bias the metrics.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset, Sample
from coal_d2.data.formats.coco import normalize_id
from coal_d2.utils.errors import CoalError

# Each value of --image-ids and --category-ids, and its description in error messages.
IMAGE_ID_CONVENTIONS = {"labels": "the labels' image ids", "stems": "file name stems"}
CATEGORY_ID_CONVENTIONS = {
    "labels": "the labels' category ids",
    "from-1": "class numbers from 1",
    "from-0": "class numbers from 0",
}


@dataclass(frozen=True)
class IdConventions:
    """How the ids in a list of results are interpreted. None infers the convention from the file.

    Attributes:
        image_ids: a key of IMAGE_ID_CONVENTIONS.
        category_ids: a key of CATEGORY_ID_CONVENTIONS.
    """

    image_ids: str | None = None
    category_ids: str | None = None

    def __post_init__(self) -> None:
        if self.image_ids not in (None, *IMAGE_ID_CONVENTIONS):
            raise CoalError(f"--image-ids must be one of {', '.join(IMAGE_ID_CONVENTIONS)}, got {self.image_ids}")
        if self.category_ids not in (None, *CATEGORY_ID_CONVENTIONS):
            raise CoalError(
                f"--category-ids must be one of {', '.join(CATEGORY_ID_CONVENTIONS)}, got {self.category_ids}"
            )


def get_image_ids(samples: Sequence[Sample]) -> list[int | str]:
    """Return each sample's id in the label file, or its 1-based index if the format has no ids."""
    return [index if sample.image_id is None else sample.image_id for index, sample in enumerate(samples, 1)]


def get_category_names(dataset: Dataset, split: str) -> dict[str, str]:
    """Return the class name of each category id in the label file. Formats without ids number classes from 1."""
    if dataset.category_ids.get(split):
        return dataset.category_ids[split]
    if dataset.category_ids:  # the split was held out from another one
        return next(iter(dataset.category_ids.values()))
    return _number_classes(dataset.classes, first_id=1)


def match_images_by_name(path: Path, images: Sequence[Mapping[str, Any]], samples: Sequence[Sample]) -> dict[str, int]:
    """Map the ids of COCO image entries to 1-based sample indices, by full path or else by file name.

    Args:
        path: the results file, for error messages.
        images: entries with an "id", a "file_name" and optionally a "path". Those that match no sample are omitted.
        samples: the labeled images.
    """
    index_by_path = {sample.path.resolve(): index for index, sample in enumerate(samples, 1)}
    index_by_name = {sample.path.name: index for index, sample in enumerate(samples, 1)}
    image_indices = {}
    for image in images:
        image_path = Path(image.get("path", image["file_name"]).replace("\\", "/"))
        index = index_by_path.get(image_path.resolve()) or index_by_name.get(image_path.name)
        if index is not None:
            image_indices[normalize_id(image["id"])] = index
    if len(set(image_indices.values())) < len(image_indices):
        raise CoalError(
            f"{path}: several of its images have the name of one labeled image; predict on that split alone"
        )
    return image_indices


def resolve_list_ids(
    path: Path,
    entries: Sequence[Mapping[str, Any]],
    samples: Sequence[Sample],
    category_names: Mapping[str, str],
    conventions: IdConventions,
) -> tuple[Mapping[str, int], Mapping[str, str]]:
    """Interpret the ids in a plain list of results.

    The COCO format uses the ids of the label file. Ultralytics uses the file name's stem as `image_id`, and numbers the
    classes from 0 or, in later releases, from 1. Its newest releases also write `file_name`.

    Args:
        path: the results file, for error messages.
        entries: the content of the file.
        samples: the labeled images.
        category_names: the class name of each category id in the label file.
        conventions: the user's explicit choices.

    Returns:
        The 1-based sample index of each image id, and the class name of each category id. If no convention fits the
        file, some of its ids are missing from these.

    Raises:
        CoalError: several conventions fit the file and disagree.
    """
    image_ids = {normalize_id(entry["image_id"]) for entry in entries}
    category_ids = {normalize_id(entry["category_id"]) for entry in entries}
    has_file_names = all("file_name" in entry for entry in entries)

    image_mappings = _build_image_mappings(path, samples, conventions.image_ids)
    if has_file_names and conventions.image_ids is None:
        file_names = {entry["image_id"]: entry["file_name"] for entry in entries}
        images = [{"id": image_id, "file_name": file_name} for image_id, file_name in file_names.items()]
        image_indices: Mapping[str, int] = match_images_by_name(path, images, samples)
    else:
        image_indices = _select_mapping(path, "image", image_ids, image_mappings, IMAGE_ID_CONVENTIONS)

    class_names = list(category_names.values())
    category_mappings = {
        "labels": category_names,
        "from-1": _number_classes(class_names, first_id=1),
        "from-0": _number_classes(class_names, first_id=0),
    }
    if conventions.category_ids is not None:
        return image_indices, category_mappings[conventions.category_ids]
    if not image_ids <= image_indices.keys():  # the caller reports the unknown image
        return image_indices, category_names
    uses_stems = all(normalize_id(samples[image_indices[key] - 1].path.stem) == key for key in image_ids)
    if not uses_stems and category_ids <= category_names.keys():  # a valid COCO file that Ultralytics did not write
        return image_indices, category_names
    if has_file_names and "0" not in category_ids:  # the releases that write file_name number classes from 1
        del category_mappings["from-0"]
    return image_indices, _select_mapping(path, "category", category_ids, category_mappings, CATEGORY_ID_CONVENTIONS)


def _number_classes(class_names: Sequence[str], first_id: int) -> dict[str, str]:
    return {str(category_id): name for category_id, name in enumerate(class_names, first_id)}


def _build_image_mappings(path: Path, samples: Sequence[Sample], convention: str | None) -> dict[str, dict[str, int]]:
    """Return the sample index of each image id under `convention`, or under every usable one if it is None."""
    mappings = {}
    if convention in (None, "labels"):
        mappings["labels"] = {normalize_id(image_id): index for index, image_id in enumerate(get_image_ids(samples), 1)}
    if convention in (None, "stems"):
        index_by_stem = {normalize_id(sample.path.stem): index for index, sample in enumerate(samples, 1)}
        if len(index_by_stem) == len(samples):
            mappings["stems"] = index_by_stem
        elif convention == "stems":
            raise CoalError(f"{path}: --image-ids stems needs unique stems, but two labeled images share one")
    return mappings


def _select_mapping[Value](
    path: Path, kind: str, ids: set[str], mappings: Mapping[str, Mapping[str, Value]], descriptions: Mapping[str, str]
) -> Mapping[str, Value]:
    """Return the one mapping that contains all `ids`, or, if there is none, the one that contains the most."""
    distinct_conventions: dict[tuple[Value, ...], str] = {}
    for convention, mapping in mappings.items():
        if ids <= mapping.keys():
            distinct_conventions.setdefault(tuple(mapping[key] for key in ids), convention)
    conventions = list(distinct_conventions.values())
    if len(conventions) > 1:
        causes = " or ".join(descriptions[convention] for convention in conventions)
        options = " or ".join(f"--{kind}-ids {convention}" for convention in conventions)
        raise CoalError(f"{path}: {kind}_id is ambiguous, as its values could be {causes}; add {options}")
    return max(mappings.values(), key=lambda mapping: len(ids & mapping.keys()))
