"""Read the JSON exports and project files of VGG Image Annotator (VIA) 1 and 2."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.data.dataset import Dataset, Problems
from coal_d2.data.layout import ImageFinder, infer_split_from_path
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.data.segmentation import ellipse_to_polygon
from coal_d2.io.files import read_json
from coal_d2.structures.classes import DEFAULT_CLASS_NAME
from coal_d2.utils.errors import CoalError

_CLASS_ATTRIBUTE_NAMES = ("class", "label", "name", "type", "category", "object")
_OPTION_ATTRIBUTE_TYPES = ("dropdown", "radio", "checkbox")  # the options of the type "image" are URLs
_OPTION_CODE = re.compile(r"[A-Za-z]{1,2}|.*\d.*")  # an option id that is not itself a class name

# Class names by attribute name and option id.
_OptionNames = dict[str, dict[str, str]]


def read_via(root: Path, label_paths: Sequence[Path]) -> Dataset:
    """Read VIA files, whose images are searched for below `root`."""
    problems = Problems()
    finder = ImageFinder(root)
    images = []
    contents = {path: read_json(path) for path in label_paths}
    for path, content in contents.items():
        try:
            images += _parse_file(path, content, _find_option_names(path, contents), finder, problems)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CoalError(f"{path}: not a valid VIA file ({error!r}); export it again") from None
    dataset = normalize_dataset(root, images, [], problems)
    if dataset.classes and all(map(str.isdigit, dataset.classes)):
        problems.add_warning(
            root, "its classes are option ids; save the VIA project there, with a description for each option"
        )
    return dataset


def _find_option_names(path: Path, contents: dict[Path, Any]) -> _OptionNames:
    """Return the descriptions of the option ids in `path`. An export has none, so the nearest project's apply."""
    project_paths = [
        project_path
        for directory in path.parents
        for project_path, content in contents.items()
        if project_path.parent == directory and "_via_attributes" in content
    ]
    if not project_paths:
        return {}
    project = contents[path if path in project_paths else project_paths[0]]
    option_names = {}
    for attribute_name, attribute in project["_via_attributes"].get("region", {}).items():
        if attribute.get("type") in _OPTION_ATTRIBUTE_TYPES:
            option_names[attribute_name] = {
                option_id: description
                for option_id, description in attribute.get("options", {}).items()
                if description and _OPTION_CODE.fullmatch(option_id)
            }
    return option_names


def _parse_file(
    path: Path, content: dict[str, Any], option_names: _OptionNames, finder: ImageFinder, problems: Problems
) -> list[RawImage]:
    split = infer_split_from_path(path, finder.root)
    entries = list(content.get("_via_img_metadata", content).values())
    class_attribute = _find_class_attribute(path, [region for entry in entries for region in _list_regions(entry)])
    images = []
    for entry in entries:
        file_name = str(entry["filename"])
        regions = _list_regions(entry)
        if not regions:  # VIA lists every image that was opened, labeled or not
            problems.add_warning(f"{path}, {file_name}", "has no regions, so it is read as an empty belt")
        shapes = []
        for region_number, region in enumerate(regions, 1):
            location = f"{path}, {file_name}, region {region_number}"
            class_name = _get_class_name(region, class_attribute, option_names)
            if shape := _parse_region(region, class_name, location, problems):
                shapes.append(shape)
        images.append(RawImage(finder.find(file_name, path, [path.parent], split), split, shapes))
    return images


def _list_regions(entry: dict[str, Any]) -> list[dict[str, Any]]:
    regions = entry["regions"]
    if isinstance(regions, dict):  # VIA 1
        regions = regions.values()
    return [region for region in regions if region]


def _find_class_attribute(path: Path, regions: list[dict[str, Any]]) -> str | None:
    """Return the name of the user-defined attribute that holds the class, or None if no attribute is in use."""
    used_names = set()
    for region in regions:
        attributes = region.get("region_attributes") or {}
        used_names |= {name for name, value in attributes.items() if value not in ("", None, {})}
    if len(used_names) <= 1:
        return next(iter(used_names), None)
    candidates = [name for name in used_names if name.strip().lower() in _CLASS_ATTRIBUTE_NAMES]
    if len(candidates) != 1:
        raise CoalError(
            f"{path}: the class could be any of {', '.join(sorted(used_names))}; name that attribute 'class'"
        )
    return candidates[0]


def _get_class_name(region: dict[str, Any], class_attribute: str | None, option_names: _OptionNames) -> str:
    if not class_attribute:
        return DEFAULT_CLASS_NAME
    value = (region.get("region_attributes") or {}).get(class_attribute, "")
    is_check_box = isinstance(value, dict)
    option_ids = [option_id for option_id, is_checked in value.items() if is_checked] if is_check_box else [str(value)]
    names = option_names.get(class_attribute, {})
    return "+".join(names.get(option_id, option_id) for option_id in option_ids)


def _parse_region(region: dict[str, Any], class_name: str, location: str, problems: Problems) -> RawShape | None:
    shape = region["shape_attributes"]
    match shape["name"]:
        case "rect":
            return RawShape(class_name, None, location, xywh=[shape["x"], shape["y"], shape["width"], shape["height"]])
        case "polygon" | "polyline":  # annotators often finish a polygon without closing it
            polygon = np.c_[shape["all_points_x"], shape["all_points_y"]].ravel().tolist()
        case "circle" | "ellipse":
            radius_x = shape.get("rx", shape.get("r"))
            radius_y = shape.get("ry", shape.get("r"))
            polygon = ellipse_to_polygon(shape["cx"], shape["cy"], radius_x, radius_y, shape.get("theta", 0))
        case shape_type:
            problems.add_warning(location, f"a {shape_type} has no area; skipped")
            return None
    return RawShape(class_name, [polygon], location)
