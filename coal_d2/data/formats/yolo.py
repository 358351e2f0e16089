"""Read and build YOLO labels, with polygons, boxes, oriented boxes or poses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from coal_d2.data.dataset import Annotation, Dataset, Problems, Sample
from coal_d2.data.formats.coco import get_id_sort_key
from coal_d2.data.formats.mask_classes import parse_classes
from coal_d2.data.formats.yolo_pose import BOX_VALUE_COUNT, is_pose_dataset
from coal_d2.data.layout import infer_split_from_directory, parse_split
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.data.polygons import join_polygons, mask_to_polygons
from coal_d2.io.files import read_text, read_yaml
from coal_d2.io.listing import is_image, list_visible_files
from coal_d2.structures import rle
from coal_d2.utils.errors import CoalError

CLASS_LIST_FILES = ("classes.txt", "obj.names", "darknet.labels")  # one name per line, in place of data.yaml
_NON_LABEL_FILES = (*CLASS_LIST_FILES, "train.txt", "val.txt", "valid.txt", "test.txt")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_MAX_UNNAMED_CLASSES = 100
_MAX_NORMALIZED_COORDINATE = 1.5  # a vertex may lie outside the image; larger values are taken for pixels


class _Row(NamedTuple):
    """One line of a label file. `values` are the numbers after the class id."""

    class_name: str
    values: list[float]
    location: str


def read_yolo(config_path: Path) -> Dataset:
    """Read the data set that a data.yaml describes."""
    # BaseLoader leaves all scalars as strings, so classes named `no` or `007` do not become False or 7.
    config = read_yaml(config_path, yaml.BaseLoader)
    names = config.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        raise CoalError(f"{config_path}: has no list of class `names`; specify a YOLO data.yaml")
    class_names = {str(class_id): str(name) for class_id, name in names.items()}

    problems = Problems()
    images = []
    for key, value in config.items():
        if key.lower() not in _SPLIT_KEYS or _is_null(value):
            continue
        split = parse_split([key])
        entries = value if isinstance(value, list) else [value]
        for entry in entries:
            image_paths = _list_split_images(config_path, config, str(entry), split, problems)
            images += [(image_path, split) for image_path in image_paths]
    return _build_dataset(config_path, images, class_names, problems, is_pose=not _is_null(config.get("kpt_shape")))


def has_yolo_labels(paths: Sequence[Path]) -> bool:
    """Return True if `paths` includes an image and its YOLO label file."""
    path_set = set(paths)
    return any(not path_set.isdisjoint(_list_label_candidates(path)) for path in paths if is_image(path))


def read_yolo_directory(root: Path, paths: Sequence[Path], classes: str | None) -> Dataset:
    """Read images and YOLO labels that have no data.yaml.

    Args:
        root: the data set's directory.
        paths: all files below `root`.
        classes: the `--classes` option. The default is to read the names from one of `CLASS_LIST_FILES`.
    """
    problems = Problems()
    class_list_path = next((path for path in paths if path.name in CLASS_LIST_FILES), None)
    if classes:
        class_names = {str(class_id): name for class_id, name in parse_classes(classes, first_value=0).items()}
    elif class_list_path:
        lines = read_text(class_list_path).rstrip().splitlines()
        class_names = {str(class_id): line.strip() for class_id, line in enumerate(lines)}
    else:
        class_names = {str(class_id): f"class{class_id}" for class_id in range(_MAX_UNNAMED_CLASSES)}
        problems.add_warning(root, "has no class names, so they are class0, class1, ...; add --classes coal,gangue")
    images = [(path, infer_split_from_directory(path, root)) for path in paths if is_image(path)]
    return _build_dataset(root, images, class_names, problems)


def _is_null(value: Any) -> bool:
    return not value or value in ("null", "~")


def _list_split_images(
    config_path: Path, config: dict[str, Any], entry: str, split: str, problems: Problems
) -> list[Path]:
    """Return the images of one entry of data.yaml, which names a directory or a text file of image paths."""
    entry = entry.replace("\\", "/")
    base_directory = config_path.parent / str(config.get("path") or "").replace("\\", "/")
    # Roboflow writes ../train/images for a directory that is next to data.yaml.
    candidates = [config_path.parent / entry.removeprefix("../"), base_directory / entry, config_path.parent / entry]
    if base_directory.is_dir() and not _is_null(config.get("path")):
        candidates.insert(0, base_directory / entry)
    source = next((path for path in candidates if path.exists()), None)
    if source is None:
        add_problem = problems.add_error if split == "train" else problems.add_warning
        add_problem(config_path, f"the {split} images at {entry} do not exist; fix the path")
        return []
    if source.is_dir():
        return [path for path in list_visible_files(source) if is_image(path)]
    return _read_image_list(source)


def _read_image_list(path: Path) -> list[Path]:
    image_paths = []
    for line in read_text(path).splitlines():
        relative_path = line.strip().replace("\\", "/")
        if not relative_path:
            continue
        if not (path.parent / relative_path).exists():
            # CVAT starts each line with data/, a directory that its archive does not contain.
            relative_path = relative_path.removeprefix("data/")
        image_paths.append(path.parent / relative_path)
    return image_paths


def _build_dataset(
    source: Path, images: list[tuple[Path, str]], class_names: dict[str, str], problems: Problems, is_pose: bool = False
) -> Dataset:
    """Read the labels of (path, split) `images`. `class_names` is keyed by the class id as text."""
    label_paths = {image_path: _find_label_file(image_path) for image_path, _ in images}
    _report_unpaired_files(source, label_paths, problems)
    rows_by_image = {path: _read_rows(label_path, class_names, problems) for path, label_path in label_paths.items()}
    if is_pose or is_pose_dataset([row.values for rows in rows_by_image.values() for row in rows]):
        problems.add_warning(source, "has pose labels; their boxes are read, and their keypoints are not")
        for rows in rows_by_image.values():
            rows[:] = [row._replace(values=row.values[:BOX_VALUE_COUNT]) for row in rows]
    raw_images = (
        RawImage(path, split, _build_shapes(rows_by_image[path], problems), has_normalized_coordinates=True)
        for path, split in images
    )
    ordered_names = [class_names[class_id] for class_id in sorted(class_names, key=get_id_sort_key)]
    dataset = normalize_dataset(source, raw_images, ordered_names, problems)
    names_by_category_id = {str(category_id): name for category_id, name in enumerate(ordered_names, 1)}
    dataset.category_ids = dict.fromkeys(dataset.splits, names_by_category_id)
    return dataset


def _find_label_file(image_path: Path) -> Path:
    """Return the image's label file, or its conventional path if none exists."""
    candidates = _list_label_candidates(image_path)
    return next((path for path in candidates if path.exists()), candidates[0])


def _list_label_candidates(image_path: Path) -> list[Path]:
    """Return the paths under labels/ and next to the image, with .txt replacing or following the image's suffix."""
    parts = list(image_path.parent.parts)
    for index in reversed(range(len(parts))):
        if parts[index] == "images":
            parts[index] = "labels"
            break
    directories = (Path(*parts), image_path.parent)
    return [directory / f"{name}.txt" for directory in directories for name in (image_path.stem, image_path.name)]


def _report_unpaired_files(source: Path, label_paths: dict[Path, Path], problems: Problems) -> None:
    """Add a problem for each image without a label file, and for each label file without an image."""
    unlabeled_images = [image_path for image_path, label_path in label_paths.items() if not label_path.exists()]
    if unlabeled_images and len(unlabeled_images) == len(label_paths):
        problems.add_error(source, f"none of its images has a label file such as {label_paths[unlabeled_images[0]]}")
        return
    for image_path in unlabeled_images:
        problems.add_warning(
            image_path, "has no label file, so it is read as an empty belt; add an empty file if that is intended"
        )

    paired_paths = set(label_paths.values())
    incomplete_directories = {label_paths[image_path].parent for image_path in unlabeled_images}
    for directory in sorted({path.parent for path in paired_paths if path.parent.is_dir()}):
        # If an image also lacks its labels, the file is probably misnamed, and lumps would be trained as background.
        add_problem = problems.add_error if directory in incomplete_directories else problems.add_warning
        for path in sorted(directory.glob("[!.]*.txt")):
            if path not in paired_paths and path.name not in _NON_LABEL_FILES:
                add_problem(path, "has no listed image of the same name; rename it or remove it")


def _read_rows(label_path: Path, class_names: dict[str, str], problems: Problems) -> list[_Row]:
    if not label_path.exists():
        return []
    rows = []
    for line_number, line in enumerate(read_text(label_path).splitlines(), 1):
        if not line.strip():
            continue
        location = f"{label_path}, line {line_number}"
        class_id, *fields = line.split()
        try:
            values = [float(field) for field in fields]
        except ValueError:
            problems.add_error(location, "expected a class id and x y pairs, with a period as the decimal separator")
            continue
        class_name = class_names.get(class_id.removesuffix(".0"))
        if class_name is None:
            problems.add_error(location, f"class {class_id} is not among the `names`; add it there")
        else:
            rows.append(_Row(class_name, values, location))
    return rows


def _build_shapes(rows: list[_Row], problems: Problems) -> list[RawShape]:
    shapes = []
    for class_name, values, location in rows:
        coordinates = values[:-1] if len(values) % 2 else values  # a score or a track id may follow them
        if max(coordinates, default=0) > _MAX_NORMALIZED_COORDINATE:
            problems.add_error(location, "coordinates exceed 1; YOLO labels are fractions of the image, not pixels")
        elif len(coordinates) == BOX_VALUE_COUNT:
            center_x, center_y, width, height = coordinates
            xywh = [center_x - width / 2, center_y - height / 2, width, height]
            shapes.append(RawShape(class_name, None, location, xywh=xywh))
        else:
            # A shape with too few values has neither a polygon nor a box, which validation reports.
            shapes.append(RawShape(class_name, [coordinates] if len(coordinates) >= 6 else None, location))
    return shapes


def to_yolo(sample: Sample) -> str:
    """Return the text of a label file. The format has one polygon for each instance, and no ignore regions."""
    lines = []
    for annotation in sample.instances:
        if annotation.is_box:
            x, y, width, height = annotation.xywh
            points = np.array([[x + width / 2, y + height / 2], [width, height]])
        else:
            points = _to_single_polygon(annotation, sample)
        values = (points / (sample.width, sample.height)).ravel()
        coordinates = " ".join(f"{value:.8g}" for value in values)
        lines.append(f"{annotation.class_id} {coordinates}\n")
    return "".join(lines)


def _to_single_polygon(annotation: Annotation, sample: Sample) -> np.ndarray:
    """Return the source polygon if it is the only one and lies inside the image, or else one traced from the mask."""
    if annotation.polygons and len(annotation.polygons) == 1:
        polygon = annotation.polygons[0].reshape(-1, 2)
        if polygon.min() >= 0 and (polygon <= (sample.width, sample.height)).all():
            return polygon
    return join_polygons(mask_to_polygons(rle.decode(annotation.rle)))
