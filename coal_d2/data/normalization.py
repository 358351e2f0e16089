"""Validate the raw output of a format reader and convert it to a Dataset."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Annotation, Dataset, Problems, Sample
from coal_d2.data.duplicates import drop_repeated_images
from coal_d2.data.orientation import orient_annotation, resize_annotation, select_by_edge_strength
from coal_d2.data.rectangles import convert_rectangles_to_boxes
from coal_d2.data.segmentation import SEGMENTATION_ERRORS, box_to_polygon, parse_segmentation
from coal_d2.io.images import ImageHeader, read_header
from coal_d2.structures.classes import normalize_class_name
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_instances, check_pixels

IGNORE_CLASS = "__ignore__"

_BOX_TOLERANCE = 1.5  # pixels by which a labeled box may differ from its mask's box


@dataclass
class RawShape:
    """One annotation as its file specifies it, not yet validated.

    Attributes:
        name: the class name.
        segmentation: COCO polygons or RLE, or an empty value for a box.
        location: the file and the annotation, for messages.
        crowd: COCO's `iscrowd`.
        xywh: the labeled box, if there is one.
    """

    name: str
    segmentation: Any
    location: str
    crowd: bool = False
    xywh: Any = None


@dataclass
class RawImage:
    """One image as its label file specifies it, not yet validated.

    Attributes:
        size: (height, width) according to the label file.
        content: the encoded image, if it is embedded in the label file.
        has_normalized_coordinates: coordinates are fractions of the image size, not pixels.
        is_labeled_upright: the annotation tool applies the EXIF orientation, regardless of `size`.
        surface: RLE by surface label (see `structures.surface`).
    """

    path: Path
    split: str
    shapes: list[RawShape] = field(default_factory=list)
    size: tuple[int, int] | None = None
    image_id: int | str | None = None
    content: bytes | None = None
    has_normalized_coordinates: bool = False
    is_labeled_upright: bool = False
    surface: dict[int, Any] = field(default_factory=dict)


def normalize_dataset(
    source: object,
    images: Iterable[RawImage],
    declared_classes: list[str],
    problems: Problems,
    need_images: bool = True,
) -> Dataset:
    """Validate every image header and shape, and assign contiguous ids to the classes in use.

    Args:
        source: the path or name of the data set.
        images: the reader's output.
        declared_classes: the order and spelling of the classes; others follow alphabetically. It is read after
            `images` is exhausted, so a generator may extend it.
        problems: receives the errors and warnings, and becomes `Dataset.problems`.
        need_images: if False, a missing image is no error as long as its label file specifies its size.
    """
    images = drop_repeated_images(source, list(images), problems)
    # Until all images are read, classes are numbered by first occurrence. The keys are normalized names.
    provisional_ids: dict[str, int] = {}
    observed_classes: list[str] = []
    splits: dict[str, list[Sample]] = {}
    for image in images:
        for shape in image.shapes:
            class_key = normalize_class_name(shape.name)
            if class_key not in provisional_ids:
                provisional_ids[class_key] = len(provisional_ids)
                observed_classes.append(shape.name)
        split_samples = splits.setdefault(image.split, [])
        try:
            split_samples.append(_build_sample(image, provisional_ids, problems, need_images))
        except CoalError as error:
            problems.add_exception(error)

    samples = [sample for split_samples in splits.values() for sample in split_samples]
    candidate_classes = [*declared_classes, *sorted(observed_classes, key=normalize_class_name)]
    class_names = _assign_class_ids(samples, candidate_classes, provisional_ids)
    is_yolo = any(image.has_normalized_coordinates for image in images)
    convert_rectangles_to_boxes(source, samples, problems, is_yolo)
    _warn_about_mixed_boxes(source, samples, problems)
    return Dataset(str(source), class_names, splits, problems)


def _assign_class_ids(
    samples: list[Sample], candidate_classes: list[str], provisional_ids: dict[str, int]
) -> tuple[str, ...]:
    """Replace the provisional class ids in `samples`, and return the names of the classes in use."""
    used_ids = {annotation.class_id for sample in samples for annotation in sample.annotations}
    class_names: list[str] = []
    final_ids: dict[int, int] = {}
    for name in candidate_classes:
        class_key = normalize_class_name(name)
        provisional_id = provisional_ids.get(class_key, -1)
        if provisional_id in used_ids and provisional_id not in final_ids and class_key != IGNORE_CLASS:
            final_ids[provisional_id] = len(class_names)
            class_names.append(name.strip())

    for sample in samples:
        annotations = []
        for annotation in sample.annotations:
            if annotation.class_id not in final_ids:
                # An ignore region has no class. COCO can express that only as one crowd region for each class.
                annotations += [replace(annotation, class_id=class_id, ignore=True) for class_id in final_ids.values()]
            elif final_ids[annotation.class_id] == annotation.class_id:
                annotations.append(annotation)
            else:
                annotations.append(replace(annotation, class_id=final_ids[annotation.class_id]))
        sample.annotations[:] = annotations
    return tuple(class_names)


def _warn_about_mixed_boxes(source: object, samples: list[Sample], problems: Problems) -> None:
    instances = [annotation for sample in samples for annotation in sample.instances]
    box_count = sum(annotation.is_box for annotation in instances)
    if 0 < box_count < len(instances):
        problems.add_warning(
            source,
            f"{box_count} of its {len(instances)} lumps have only a box, and a split with any is scored by boxes",
        )


def _build_sample(image: RawImage, class_ids: dict[str, int], problems: Problems, need_images: bool) -> Sample:
    check_instances(image.path, len(image.shapes))
    header = _read_image_header(image, problems, need_images)
    upright_size = (header.height, header.width)
    is_transposed = header.orientation >= 5  # EXIF orientations 5 to 8 swap the axes
    stored_size = (header.width, header.height) if is_transposed else upright_size
    if image.size is not None and image.size not in (upright_size, stored_size):
        raise CoalError(
            f"{image.path}: the image is {header.width}x{header.height} but its labels say "
            f"{image.size[1]}x{image.size[0]}; use the image that was labeled"
        )
    if len(header.pages) > 1:
        problems.add_warning(image.path, f"has {len(header.pages)} pages; the labels are applied to the first")

    annotations = _build_annotations(image, class_ids, image.size or upright_size, problems)
    sample = Sample(image.path, header.width, header.height, annotations, image.image_id, image.content)
    if header.orientation == 1:
        sample.surface.update(_parse_surface_masks(image, upright_size, problems))
    elif image.size in (None, stored_size):
        # The labeled size does not show whether the coordinates refer to the stored image or the upright one.
        stored_annotations = _build_annotations(image, class_ids, stored_size, Problems())
        oriented = [orient_annotation(annotation, header.orientation) for annotation in stored_annotations]
        resized = [resize_annotation(annotation, upright_size) for annotation in annotations]
        if image.is_labeled_upright or image.size in (None, upright_size):
            sample.annotations[:] = select_by_edge_strength(sample, default=resized, alternative=oriented)
        else:
            sample.annotations[:] = select_by_edge_strength(sample, default=oriented, alternative=resized)
    return sample


def _read_image_header(image: RawImage, problems: Problems, need_images: bool) -> ImageHeader:
    """Return the image's header. If it is unreadable, use the labeled size, so that the labels are still checked."""
    if image.size is None:
        return read_header(image.path, image.content)
    height, width = image.size
    check_pixels(image.path, width, height)
    if need_images or image.path.exists():
        try:
            return read_header(image.path, image.content)
        except CoalError as error:
            problems.add_exception(error)
    return ImageHeader(width, height, orientation=1)


def _parse_surface_masks(image: RawImage, image_size: tuple[int, int], problems: Problems) -> dict[int, Any]:
    try:
        return {label: parse_segmentation(mask, image_size)[0] for label, mask in image.surface.items()}
    except SEGMENTATION_ERRORS as error:
        problems.add_error(image.path, f"its `bare_belt` or `fines` mask cannot be read ({error}); remove it")
        return {}


def _build_annotations(
    image: RawImage, class_ids: dict[str, int], image_size: tuple[int, int], problems: Problems
) -> list[Annotation]:
    """Return the annotations of the valid shapes, without duplicates."""
    annotations_by_mask: dict[tuple[str, int | None], Annotation] = {}
    for shape in image.shapes:
        annotation = _build_annotation(shape, class_ids, image_size, image.has_normalized_coordinates, problems)
        if annotation is None:
            continue
        # An ignore region is stored as one crowd for each class, so crowds of different classes may share a mask.
        crowd_class_id = annotation.class_id if annotation.crowd else None
        original = annotations_by_mask.setdefault((annotation.rle["counts"], crowd_class_id), annotation)
        if original is not annotation:
            qualifier = "" if original.class_id == annotation.class_id else " of another class"
            problems.add_warning(shape.location, f"duplicates an earlier mask{qualifier}; skipped")
    return list(annotations_by_mask.values())


def _build_annotation(
    shape: RawShape, class_ids: dict[str, int], image_size: tuple[int, int], is_normalized: bool, problems: Problems
) -> Annotation | None:
    """Return the shape's annotation, or record a problem and return None."""
    if not shape.name.strip():
        problems.add_error(shape.location, "its class has no name; name it")
        return None
    if not shape.segmentation and not shape.xywh:
        problems.add_error(shape.location, "has neither a mask nor a box; draw it again")
        return None
    try:
        segmentation = shape.segmentation or [box_to_polygon(shape.xywh)]
        mask, polygons = parse_segmentation(segmentation, image_size, is_normalized)
    except SEGMENTATION_ERRORS as error:
        problems.add_error(shape.location, f"the mask cannot be read ({error}); draw it again")
        return None

    class_key = normalize_class_name(shape.name)
    is_crowd = shape.crowd or class_key == IGNORE_CLASS
    annotation = Annotation.from_rle(class_ids[class_key], mask, is_crowd, polygons)
    if annotation.area == 0:
        problems.add_warning(shape.location, "the mask has fewer than 3 vertices or covers no pixel; skipped")
        return None
    if not shape.segmentation:
        return replace(annotation, is_box=not is_crowd)
    with suppress(TypeError, ValueError):
        # Tools round boxes differently. A labeled box that fits its mask is retained, so box AP matches other tools'.
        labeled_box = [float(value) for value in shape.xywh]
        pairs = zip(annotation.xywh, labeled_box, strict=True)
        if all(abs(computed - labeled) <= _BOX_TOLERANCE for computed, labeled in pairs):
            return replace(annotation, xywh=labeled_box)
    return annotation
