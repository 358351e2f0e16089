"""Read and build LabelMe files."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from coal_d2.data.dataset import Annotation, Dataset, Problems, Sample
from coal_d2.data.formats.coco import parse_class_name
from coal_d2.data.layout import infer_split_from_directory
from coal_d2.data.normalization import IGNORE_CLASS, RawImage, RawShape, normalize_dataset
from coal_d2.data.polygons import mask_to_polygons, mask_to_simplified_polygons
from coal_d2.data.segmentation import ellipse_to_polygon, parse_segmentation
from coal_d2.io.files import read_json
from coal_d2.io.images import read_header
from coal_d2.io.listing import IMAGE_SUFFIXES, is_image
from coal_d2.structures import rle
from coal_d2.structures.classes import normalize_class_name
from coal_d2.structures.masks import crop_mask
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_instances, check_pixels

_ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")
_BACKGROUND_CLASS = "_background_"
_NUMBERED_LABEL = re.compile(r"(.*?[^\d\s_#.-])[\s_#-]*\d+")
# A class label occurs many times in an image. An instance label occurs once, or twice for an instance in two parts.
_MAX_SHAPES_PER_INSTANCE_LABEL = 1.2
_LABELS_PER_MESSAGE = 3
# Marks a converted file. Its labels and group ids follow LabelMe's definitions, so no heuristic is applied to it.
_CONVERTED_KEY = "written_by_coal_d2"


@dataclass
class _Shape:
    """One LabelMe shape. `segmentation` is a flat list of polygon coordinates, or RLE."""

    name: str
    group_id: str | None
    segmentation: Any
    location: str
    is_box: bool = False


@dataclass
class _LabelFile:
    image: RawImage
    shapes: list[_Shape]
    is_converted: bool


class _NumberedShape(NamedTuple):
    """A shape with a label such as "coal3", whose `prefix` is "coal"."""

    file_index: int
    shape: _Shape
    prefix: str


def is_labelme(content: Any) -> bool:
    """Return True if parsed JSON has the structure of a LabelMe file."""
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def read_labelme(root: Path, label_paths: Sequence[Path]) -> Dataset:
    """Read LabelMe files. The directories between `root` and each file determine its split."""
    problems = Problems()
    label_files = []
    for path in label_paths:
        try:
            content = read_json(path)
            if is_labelme(content):
                label_files.append(_parse_file(path, content, infer_split_from_directory(path, root), problems))
            else:
                problems.add_warning(path, "not a LabelMe file; skipped")
        except CoalError as error:
            problems.add_exception(error)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            problems.add_error(path, f"not a valid LabelMe file ({error!r}); save it again")

    # An annotator's conventions can be inferred only from all files together.
    manual_files = [label_file for label_file in label_files if not label_file.is_converted]
    _strip_instance_numbers(root, manual_files, problems)
    _drop_per_class_group_ids(root, manual_files, problems)
    images = (replace(label_file.image, shapes=_merge_shapes(label_file, problems)) for label_file in label_files)
    return normalize_dataset(root, images, [], problems)


def _parse_file(path: Path, content: dict[str, Any], split: str, problems: Problems) -> _LabelFile:
    check_instances(path, len(content["shapes"]))
    image_path, embedded_image = _locate_image(path, content)
    if content.get("imageHeight") and content.get("imageWidth"):
        height = int(float(content["imageHeight"]))
        width = int(float(content["imageWidth"]))
        check_pixels(path, width, height)
        image_size = (height, width)
    else:
        header = read_header(image_path, embedded_image)
        image_size = (header.height, header.width)

    shapes = []
    for shape_number, entry in enumerate(content["shapes"], 1):
        name = parse_class_name(entry["label"])
        shape_type = entry.get("shape_type") or "polygon"
        location = f"{path}, shape {shape_number} ({name})"
        if shape_type in _ZERO_AREA_SHAPE_TYPES:
            problems.add_warning(location, f"a {shape_type} has no area; skipped")
            continue
        segmentation = _parse_shape(entry, shape_type, image_size)
        try:
            _rasterize([segmentation], image_size)
        except ValueError as error:
            problems.add_error(location, f"the mask cannot be read ({error}); draw it again")
            continue
        group_id = None if entry.get("group_id") in (None, "") else str(entry["group_id"])
        shapes.append(_Shape(name, group_id, segmentation, location, is_box=shape_type == "rectangle"))
    image = RawImage(image_path, split, size=image_size, content=embedded_image)
    return _LabelFile(image, shapes, is_converted=_CONVERTED_KEY in content)


def _locate_image(label_path: Path, content: dict[str, Any]) -> tuple[Path, bytes | None]:
    """Return the image's path, and the embedded image if there is one and no image file exists."""
    declared_path = label_path.parent / str(content.get("imagePath") or "").replace("\\", "/")
    same_stem_paths = [
        label_path.with_suffix(variant) for suffix in IMAGE_SUFFIXES for variant in (suffix.lower(), suffix.upper())
    ]
    # An image and its label file are often renamed together, after which `imagePath` refers to another image.
    if declared_path.stem == label_path.stem:
        candidates = [declared_path, *same_stem_paths]
    else:
        candidates = [*same_stem_paths, declared_path]
    for path in [*candidates, label_path.parent / declared_path.name]:
        if is_image(path) and path.is_file():
            return path, None
    embedded_image = base64.b64decode(content["imageData"]) if content.get("imageData") else None
    image_path = declared_path if is_image(declared_path) else same_stem_paths[0]
    return image_path, embedded_image


def _parse_shape(entry: dict[str, Any], shape_type: str, image_size: tuple[int, int]) -> Any:
    """Return a flat list of polygon coordinates, or RLE for a shape of the type "mask"."""
    points = np.array(entry["points"], np.float64).reshape(-1, 2)
    if shape_type == "mask":
        return _decode_mask_shape(base64.b64decode(entry["mask"]), points[0], image_size)
    if shape_type == "rectangle" and len(points) == 2:
        x0, y0, x1, y1 = points.ravel().tolist()
        return [x0, y0, x1, y0, x1, y1, x0, y1]
    if shape_type == "circle":
        center_x, center_y = points[0]
        radius = np.hypot(*(points[1] - points[0]))
        return ellipse_to_polygon(center_x, center_y, radius, radius)
    return points.ravel().tolist()


def _decode_mask_shape(encoded_mask: bytes, top_left: np.ndarray, image_size: tuple[int, int]) -> rle.Rle:
    read_header(Path("mask"), encoded_mask)  # enforces the pixel limit before decoding
    mask = cv2.imdecode(np.frombuffer(encoded_mask, np.uint8), cv2.IMREAD_GRAYSCALE) > 0
    height, width = image_size
    x, y = map(int, top_left)
    clipped_mask = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    return rle.encode(crop_mask(clipped_mask, max(x, 0), max(y, 0)), image_size)


def _rasterize(segmentations: list[Any], image_size: tuple[int, int]) -> rle.Rle:
    """Return the union of polygons and RLE masks."""
    masks = []
    for segmentation in segmentations:
        if isinstance(segmentation, dict):
            masks.append(segmentation)
        else:
            masks.append(parse_segmentation([segmentation], image_size)[0])
    return rle.merge(masks)


def _strip_instance_numbers(root: Path, label_files: list[_LabelFile], problems: Problems) -> None:
    """Convert labels that number instances (coal1, coal2, gangue-1), a convention that predates `group_id`."""
    shapes_by_prefix: dict[str, list[_NumberedShape]] = defaultdict(list)
    for file_index, label_file in enumerate(label_files):
        for shape in label_file.shapes:
            if match := _NUMBERED_LABEL.fullmatch(shape.name.strip()):
                shapes_by_prefix[normalize_class_name(match[1])].append(_NumberedShape(file_index, shape, match[1]))

    instance_labels = []
    for members in shapes_by_prefix.values():
        labels = sorted({member.shape.name for member in members})
        if _has_instance_numbers(members):
            instance_labels += labels
        elif len(labels) > _LABELS_PER_MESSAGE:
            examples = ", ".join(labels[:_LABELS_PER_MESSAGE])
            problems.add_warning(root, f"{examples}, ... are read as classes; if they number instances, rename them")
    if not instance_labels:
        return

    for members in shapes_by_prefix.values():
        # A prefix with one shape in each image is assumed to follow the convention of the others.
        has_one_shape_per_image = len({member.file_index for member in members}) == len(members)
        if members[0].shape.name in instance_labels or has_one_shape_per_image:
            for _, shape, prefix in members:
                shape.group_id = shape.group_id or shape.name
                shape.name = prefix
    examples = ", ".join(instance_labels[:_LABELS_PER_MESSAGE])
    problems.add_warning(root, f"labels such as {examples} number instances, so the numbers are not classes")


def _has_instance_numbers(members: list[_NumberedShape]) -> bool:
    """Return True if some image has several labels with this prefix, and labels rarely repeat within an image."""
    image_count = len({member.file_index for member in members})
    instance_count = len({(member.file_index, normalize_class_name(member.shape.name)) for member in members})
    return instance_count > image_count and len(members) <= _MAX_SHAPES_PER_INSTANCE_LABEL * instance_count


def _drop_per_class_group_ids(root: Path, label_files: list[_LabelFile], problems: Problems) -> None:
    """Ignore `group_id` if it is used as a class number. In LabelMe it joins the parts of one instance."""
    shapes = [shape for label_file in label_files for shape in label_file.shapes if not shape.name.startswith("_")]
    if any(shape.group_id is None for shape in shapes):
        return
    class_count = len({normalize_class_name(shape.name) for shape in shapes})
    group_count = len({(normalize_class_name(shape.name), shape.group_id) for shape in shapes})
    if group_count != class_count:
        return
    # One or two shapes of a class may really be the parts of one instance.
    exceeds_two_parts = len(shapes) > 2 * group_count
    for label_file in label_files:
        shape_counts = Counter(normalize_class_name(shape.name) for shape in label_file.shapes)
        exceeds_two_parts |= any(count > 2 for count in shape_counts.values())
    if exceeds_two_parts:
        for shape in shapes:
            shape.group_id = None
        problems.add_warning(root, "group_id is the same on all shapes of a class, so each shape is read as one lump")


def _merge_shapes(label_file: _LabelFile, problems: Problems) -> list[RawShape]:
    """Merge the shapes of each group into one instance, and subtract the background shapes from the instances."""
    image_size = label_file.image.size
    assert image_size is not None
    groups: dict[tuple[str, int | str], list[_Shape]] = defaultdict(list)
    background_masks = []
    for index, shape in enumerate(label_file.shapes):
        class_key = normalize_class_name(shape.name)
        if class_key == _BACKGROUND_CLASS:
            background_masks.append(_rasterize([shape.segmentation], image_size))
        else:
            group_key = index if shape.group_id is None else shape.group_id
            groups[class_key, group_key].append(shape)

    instances = []
    for parts in groups.values():
        first_part = parts[0]
        if len(parts) == 1 and first_part.is_box:
            corners = np.reshape(first_part.segmentation, (-1, 2))
            xywh = [*corners.min(axis=0), *np.ptp(corners, axis=0)]
            instances.append(RawShape(first_part.name, None, first_part.location, xywh=xywh))
            continue
        if len(parts) > 1 and not label_file.is_converted and _has_distant_part(parts, image_size):
            problems.add_warning(
                first_part.location, f"group_id {first_part.group_id} joins shapes that lie far apart into one lump"
            )
        segmentation = _merge_parts(parts, background_masks, image_size)
        instances.append(RawShape(first_part.name, segmentation, first_part.location))
    return instances


def _merge_parts(parts: list[_Shape], background_masks: list[rle.Rle], image_size: tuple[int, int]) -> Any:
    """Return the parts as COCO polygons, or as RLE if one of them is a mask or a background shape makes a hole."""
    segmentation: Any = [part.segmentation for part in parts]
    if any(isinstance(part.segmentation, dict) for part in parts):
        segmentation = _rasterize(segmentation, image_size)
    for background_mask in background_masks:
        mask = segmentation if isinstance(segmentation, dict) else _rasterize(segmentation, image_size)
        area = rle.get_area(mask)
        # A background shape that is larger than the instance is the belt around it, not a hole.
        if rle.get_area(background_mask) < area:
            difference = rle.subtract(mask, background_mask)
            if rle.get_area(difference) < area:
                segmentation = difference
    return segmentation


def _has_distant_part(parts: list[_Shape], image_size: tuple[int, int]) -> bool:
    """Return True if the gap between some part and all others exceeds twice the longest side of any part's box."""
    boxes = np.array([rle.get_box(_rasterize([part.segmentation], image_size)) for part in parts])
    top_left, box_sizes = np.hsplit(boxes, 2)
    bottom_right = top_left + box_sizes
    gaps = np.maximum(top_left[:, None] - bottom_right, top_left - bottom_right[:, None]).max(axis=2)
    np.fill_diagonal(gaps, np.inf)
    return bool(gaps.min(axis=1).max() > 2 * box_sizes.max())


def to_labelme(sample: Sample, class_names: Sequence[str], image_name: str, editable: bool = False) -> dict[str, Any]:
    """Return the content of a LabelMe file.

    Args:
        sample: the image and its annotations. Crowd regions get the label `__ignore__`.
        class_names: the names of the class ids.
        image_name: the `imagePath`.
        editable: if True, masks become polygons with few vertices. If False, they are preserved exactly.
    """
    shapes = []
    written_crowd_masks: set[str] = set()
    for index, annotation in enumerate(sample.annotations):
        if annotation.crowd:
            # An ignore region is repeated for each class.
            if annotation.rle["counts"] in written_crowd_masks:
                continue
            written_crowd_masks.add(annotation.rle["counts"])
        parts = _build_shape_parts(annotation, editable)
        common_fields: dict[str, Any] = {
            "label": IGNORE_CLASS if annotation.crowd else class_names[annotation.class_id],
            "group_id": index if len(parts) > 1 else None,
            "description": "",
            "flags": {},
        }
        shapes += [common_fields | part for part in parts]
    content: dict[str, Any] = {
        "version": "5.4.1",
        "flags": {},
        "shapes": shapes,
        "imagePath": image_name,
        "imageData": None,
        "imageHeight": sample.height,
        "imageWidth": sample.width,
    }
    if not editable:
        content[_CONVERTED_KEY] = True
    return content


def _build_shape_parts(annotation: Annotation, editable: bool) -> list[dict[str, Any]]:
    if annotation.is_box:
        x, y, width, height = annotation.xywh
        return [{"shape_type": "rectangle", "points": [[x, y], [x + width, y + height]]}]
    # Masks become polygons, because X-AnyLabeling rejects a file with a shape of the type "mask".
    if annotation.polygons:
        polygons = annotation.polygons
    elif editable:
        polygons = mask_to_simplified_polygons(rle.decode(annotation.rle))
    else:
        polygons = mask_to_polygons(rle.decode(annotation.rle))
    return [{"shape_type": "polygon", "points": polygon.reshape(-1, 2).astype(float).tolist()} for polygon in polygons]
