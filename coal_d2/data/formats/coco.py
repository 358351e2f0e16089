"""Read and build COCO annotation files and COCO results."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Annotation, Dataset, Problems, Sample
from coal_d2.data.layout import ImageFinder, infer_split_from_path
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.io.files import read_json
from coal_d2.structures import rle
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.surface import EMPTY_BELT, FINES
from coal_d2.utils.errors import CoalError

SURFACE_KEYS = {"bare_belt": EMPTY_BELT, "fines": FINES}  # optional RLE masks in an image entry
_CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]


def is_coco(content: Any) -> bool:
    """Return True if parsed JSON has the structure of a COCO annotation file."""
    return isinstance(content, dict) and isinstance(content.get("images"), list) and "categories" in content


def normalize_id(value: Any) -> str:
    """Return the same string for the ids 7, 7.0, "7" and "007"."""
    text = str(value).strip().removesuffix(".0")
    if text.isdigit():
        return text.lstrip("0") or "0"
    return text


def get_id_sort_key(identifier: str) -> str:
    """Return a key that sorts numeric ids by value, and also accepts ids that are not numbers."""
    return identifier.zfill(20)


def parse_class_name(value: Any) -> str:
    """Return a JSON value as a class name. null becomes the empty name, which validation rejects."""
    return "" if value is None else str(value)


def read_coco(root: Path, label_paths: Sequence[Path], need_images: bool = True) -> Dataset:
    """Read COCO annotation files.

    Args:
        root: the directory below which the images are searched for.
        label_paths: one file below `root` for each split.
        need_images: if False, missing images are not errors.
    """
    paths_by_split: dict[str, Path] = {}
    for path in label_paths:
        split = infer_split_from_path(path, root)
        if paths_by_split.setdefault(split, path) != path:
            raise CoalError(f"{path}: it and {paths_by_split[split]} both label the split '{split}'; move one away")
    problems = Problems()
    finder = ImageFinder(root)
    declared_classes: list[str] = []
    category_ids: dict[str, dict[str, str]] = {}

    def iter_images() -> Iterator[RawImage]:
        """Parse one file at a time. The train split is first, so that it determines the class order."""
        for split in sorted(paths_by_split, key=lambda name: name != "train"):
            path = paths_by_split[split]
            content = read_json(path)
            try:
                category_ids[split] = _parse_categories(path, content, problems)
                images = _parse_images(path, content, split, finder, problems)
                _add_shapes(path, content, images, category_ids[split], problems)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise CoalError(f"{path}: not a valid COCO file ({error!r}); export it again") from None
            declared_classes.extend(category_ids[split].values())
            yield from images.values()

    dataset = normalize_dataset(root, iter_images(), declared_classes, problems, need_images)
    dataset.category_ids = category_ids
    return dataset


def _parse_categories(path: Path, content: dict[str, Any], problems: Problems) -> dict[str, str]:
    """Return the class names by normalized category id, in the order of the ids."""
    categories = [(normalize_id(category["id"]), category["name"]) for category in content["categories"]]
    categories.sort(key=lambda category: get_id_sort_key(category[0]))
    class_names = {category_id: parse_class_name(name) for category_id, name in categories}
    if len(set(categories)) > len(class_names):
        problems.add_error(path, "two categories share an id; export it again")
    return class_names


def _parse_images(
    path: Path, content: dict[str, Any], split: str, finder: ImageFinder, problems: Problems
) -> dict[str, RawImage]:
    """Return the images by normalized id, without shapes."""
    subset = path.stem.removeprefix("instances_")
    candidate_directories = [
        path.with_suffix(""),
        finder.root / "images" / subset,
        finder.root / subset,
        path.parent,
        path.parent / "images",
        finder.root,
    ]
    image_directories = [directory for directory in candidate_directories if directory.is_dir()]
    is_label_studio = "label studio" in str(content.get("info")).lower()

    images: dict[str, RawImage] = {}
    for entry in content["images"]:
        height = int(float(entry.get("height") or 0))
        width = int(float(entry.get("width") or 0))
        try:
            image_path = finder.find(str(entry["file_name"]), path, image_directories, split)
        except CoalError as error:
            problems.add_exception(error)
            image_path = path.parent / entry["file_name"]
        image_id = normalize_id(entry["id"])
        if image_id in images:
            problems.add_error(f"{path}, image {entry['id']}", "two images share this id; export it again")
            continue
        images[image_id] = RawImage(
            image_path,
            split,
            size=(height, width) if min(height, width) > 0 else None,
            image_id=entry["id"],
            is_labeled_upright=is_label_studio,
            surface={label: entry[key] for key, label in SURFACE_KEYS.items() if isinstance(entry.get(key), dict)},
        )
    return images


def _add_shapes(
    path: Path, content: dict[str, Any], images: dict[str, RawImage], class_names: dict[str, str], problems: Problems
) -> None:
    for index, entry in enumerate(content["annotations"]):
        location = f"{path}, annotation {entry.get('id', index)}"
        image_id = normalize_id(entry.get("image_id"))
        category_id = normalize_id(entry.get("category_id"))
        if image_id not in images:
            problems.add_error(location, f"its image {image_id} is not listed; export it again")
        elif category_id not in class_names:
            problems.add_error(location, f"its category {category_id} is not listed; export it again")
        else:
            is_crowd = _parse_flag(entry.get("iscrowd")) and not _is_cvat_brush_mask(entry, content)
            shape = RawShape(class_names[category_id], entry.get("segmentation"), location, is_crowd, entry.get("bbox"))
            images[image_id].shapes.append(shape)


def _parse_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true")


def _is_cvat_brush_mask(entry: dict[str, Any], content: dict[str, Any]) -> bool:
    """CVAT sets `iscrowd` on every RLE mask, although each is one instance. Its default fields identify it."""
    is_from_cvat = "occluded" in (entry.get("attributes") or ()) or content.get("licenses") == _CVAT_LICENSES
    return is_from_cvat and isinstance(entry.get("segmentation"), dict)


def build_categories(class_names: Sequence[str]) -> list[dict[str, Any]]:
    """Return COCO category entries with ids from 1."""
    return [{"id": category_id, "name": name} for category_id, name in enumerate(class_names, 1)]


def build_coco_file(
    images: Iterable[dict[str, Any]], annotations: Iterable[dict[str, Any]], class_names: Sequence[str]
) -> dict[str, Any]:
    """Assemble the content of a COCO file.

    Args:
        images: image entries, each with its `id`.
        annotations: annotation entries of all images, each with its `image_id`. Their `id` is set here, from 1.
        class_names: the class with index `i` becomes the category with id `i + 1`.
    """
    return {
        "images": list(images),
        "categories": build_categories(class_names),
        "annotations": [entry | {"id": annotation_id} for annotation_id, entry in enumerate(annotations, 1)],
    }


def to_coco(
    samples: Sequence[Sample], class_names: Sequence[str], file_names: Sequence[str], polygons: bool = True
) -> dict[str, Any]:
    """Return the content of a COCO file in which all ids count from 1.

    Args:
        samples: the images and their annotations.
        class_names: the names of the class ids.
        file_names: the `file_name` of each sample.
        polygons: if True, source polygons are preserved and boxes have no segmentation. If False, all masks are RLE.
    """
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (sample, file_name) in enumerate(zip(samples, file_names), 1):
        surface_masks = {key: sample.surface[label] for key, label in SURFACE_KEYS.items() if label in sample.surface}
        image = {"id": image_id, "file_name": file_name, "width": sample.width, "height": sample.height}
        images.append(image | surface_masks)
        for annotation in sample.annotations:
            annotations.append(
                {
                    "id": None,  # reserves the first position for the id that `build_coco_file` sets
                    "image_id": image_id,
                    "category_id": annotation.class_id + 1,
                    "segmentation": _get_source_segmentation(annotation) if polygons else annotation.rle,
                    "bbox": annotation.xywh,
                    "area": annotation.area,
                    "iscrowd": int(annotation.crowd),
                }
            )
    return build_coco_file(images, annotations, class_names)


def _get_source_segmentation(annotation: Annotation) -> list[list[float]] | rle.Rle:
    if annotation.is_box:
        return []
    if annotation.polygons and not annotation.crowd:
        return [polygon.tolist() for polygon in annotation.polygons]
    return annotation.rle


def to_coco_results(lumps: Lumps, image_id: int) -> list[dict[str, Any]]:
    """Return one COCO result entry for each lump, with category ids from 1."""
    results = []
    rows = zip(lumps.crops, lumps.classes.tolist(), lumps.scores.tolist(), lumps.areas.tolist())
    for crop, class_id, score, area in rows:
        height, width = crop.mask.shape
        results.append(
            {
                "image_id": image_id,
                "category_id": class_id + 1,
                "segmentation": rle.encode(crop, lumps.image_size),
                "bbox": [crop.x, crop.y, width, height],
                "area": area,
                "score": score,
            }
        )
    return results
