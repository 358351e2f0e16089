"""Detect the annotation format of a path and read it."""

import os
import re
from collections import Counter
from pathlib import Path

from coal_d2.data.dataset import Dataset
from coal_d2.data.formats.coco import is_coco, read_coco
from coal_d2.data.formats.labelme import is_labelme, read_labelme
from coal_d2.data.formats.mask_images import is_mask, read_mask_images
from coal_d2.data.formats.via import read_via
from coal_d2.data.formats.voc import is_voc, read_voc
from coal_d2.data.formats.yolo import CLASS_LIST_FILES, has_yolo_labels, read_yolo, read_yolo_directory
from coal_d2.io.files import read_json, read_text
from coal_d2.io.images import is_visualization
from coal_d2.io.listing import is_image, list_visible_files
from coal_d2.utils.errors import CoalError

# JSON files that are never instance labels: Detectron2's caches, COCO's other tasks, and this package's results.
_EXCLUDED_JSON_PATTERNS = (
    "*_coco_format.json",
    "captions_*",
    "person_keypoints_*",
    "stuff_*",
    "metrics.json",
    "predictions.json",
)
_YAML_SUFFIXES = (".yaml", ".yml")


def read_dataset(path: Path | str, classes: str | None = None, need_images: bool = True) -> Dataset:
    """Read COCO, LabelMe, YOLO, VIA, Pascal VOC or mask-image labels.

    Args:
        path: a directory, or one label file.
        classes: names for the values in mask images or for YOLO's class ids, such as "coal=1 gangue=2".
        need_images: if False, COCO labels are read even if their images are missing.

    Returns:
        The data set. Defects in single images and annotations are listed in its `problems`, not raised.
    """
    path = Path(path)
    if not path.exists():
        raise CoalError(f"{path}: not found; specify a directory of labeled images (see docs/data.md)")
    dataset = _read_file(path, need_images) if path.is_file() else _read_directory(path, classes, need_images)
    if not any(dataset.splits.values()) and not dataset.problems.errors:
        raise CoalError(f"{path}: the labels list no images")
    return dataset


def _read_file(path: Path, need_images: bool) -> Dataset:
    if path.suffix.lower() in _YAML_SUFFIXES:
        return read_yolo(path)
    if is_voc(path):
        return read_voc(path.parent, [path], list_visible_files(path.parent))
    content = read_json(path)
    if _detect_json_format(path) == "via":
        return read_via(path.parent, [path])
    if is_labelme(content):
        return read_labelme(path.parent, [path])
    if not is_coco(content):
        raise CoalError(f"{path}: not a COCO, LabelMe or VIA file; see docs/data.md")
    if not path.parent.name:
        path = path.absolute()  # the name of its directory is needed
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    return read_coco(root, [path], need_images)


def _read_directory(root: Path, classes: str | None, need_images: bool) -> Dataset:
    paths = list_visible_files(root)
    json_paths = [path for path in paths if path.suffix.lower() == ".json"]
    json_paths = [path for path in json_paths if not any(map(path.match, _EXCLUDED_JSON_PATTERNS))]
    coco_paths, labelme_paths, via_paths = _group_json_files(json_paths, paths)
    yaml_paths = [path for path in paths if path.parent == root and _is_yolo_config(path)]

    if coco_paths:
        dataset = read_coco(root, coco_paths, need_images)
        if labelme_paths:
            dataset.problems.add_warning(
                root, f"has both COCO and LabelMe labels; {coco_paths[0]} is read, {labelme_paths[0]} is not"
            )
    elif len(yaml_paths) > 1:
        raise CoalError(f"{root}: has both {yaml_paths[0].name} and {yaml_paths[1].name}; specify one of them")
    elif yaml_paths:
        dataset = read_yolo(yaml_paths[0])
    elif labelme_paths:
        dataset = read_labelme(root, labelme_paths)
    elif any(is_mask(path, root) for path in paths):
        return read_mask_images(root, paths, classes)  # reports unlabeled images itself
    elif via_paths:
        dataset = read_via(root, via_paths)
    elif voc_paths := list(filter(is_voc, paths)):
        dataset = read_voc(root, voc_paths, paths)
    elif any(path.name in CLASS_LIST_FILES for path in paths) or has_yolo_labels(paths):
        return read_yolo_directory(root, paths, classes)  # reports unlabeled images itself
    else:
        for path in json_paths:
            read_json(path)  # a damaged label file is the most likely cause, and this raises an error that names it
        raise CoalError(f"{root}: no COCO, LabelMe, YOLO, VIA, Pascal VOC or mask-image labels there; see docs/data.md")
    _warn_about_unlabeled_images(dataset, paths)
    return dataset


def _is_yolo_config(path: Path) -> bool:
    return path.suffix.lower() in _YAML_SUFFIXES and "names" in read_text(path)


def _group_json_files(json_paths: list[Path], all_paths: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the COCO files, the LabelMe files and the VIA files among `json_paths`."""
    # A file that is named after an image labels that image. Only the others can label an entire split.
    image_stems = {path.stem for path in all_paths if is_image(path)}
    paths_by_format = {"coco": [], "labelme": [path for path in json_paths if path.stem in image_stems], "via": []}
    for path in json_paths:
        if path.stem not in image_stems and (label_format := _detect_json_format(path)):
            paths_by_format[label_format].append(path)
    return paths_by_format["coco"], paths_by_format["labelme"], paths_by_format["via"]


def _detect_json_format(path: Path) -> str | None:
    """Search the text for each format's keys, because parsing a large file twice is slow."""
    text = read_text(path)
    if _has_key(text, "shape_attributes"):
        return "via"
    # A truncated file lacks some keys, and must still reach the reader that reports it.
    if sum(_has_key(text, key) for key in ("images", "annotations", "categories", "file_name")) >= 2:
        return "coco"
    return "labelme" if _has_key(text, "shapes") else None


def _has_key(json_text: str, key: str) -> bool:
    """Return whether `key` occurs as the key of an object, and not only as a value such as a class name."""
    return re.search(rf'"{key}"\s*:', json_text) is not None


def _warn_about_unlabeled_images(dataset: Dataset, paths: list[Path]) -> None:
    """Add a warning for each unlabeled image among labeled ones, and one for each directory of unlabeled images."""
    known_paths = {os.path.realpath(sample.path) for sample in dataset}
    known_paths |= {os.path.realpath(problem.location) for problem in dataset.problems}
    labeled_directories = {os.path.dirname(path) for path in known_paths}
    unlabeled_counts: Counter[Path] = Counter()
    for path in filter(is_image, paths):
        real_path = os.path.realpath(path)
        if real_path in known_paths or is_visualization(path):
            continue
        if os.path.dirname(real_path) in labeled_directories:
            dataset.problems.add_warning(path, "has no labels; skipped (save it with no shapes if it is an empty belt)")
        else:
            unlabeled_counts[path.parent] += 1
    for directory, count in unlabeled_counts.items():
        dataset.problems.add_warning(directory, f"its {count} images have no labels; skipped")
