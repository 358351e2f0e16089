"""Read mask images: binary masks, semantic masks of class colors or ids, and instance id maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from coal_d2.data.dataset import Dataset, Problems
from coal_d2.data.formats.mask_classes import MaskValue, map_colors_to_classes, parse_classes, read_labelmap
from coal_d2.data.formats.mask_pixels import GRAY_STEP, read_mask_pixels
from coal_d2.data.layout import infer_split_from_directory
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.io.listing import is_image
from coal_d2.structures import rle
from coal_d2.structures.classes import DEFAULT_CLASS_NAME, normalize_class_name
from coal_d2.structures.masks import CroppedMask, crop_mask, split_id_map
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_instances

_INSTANCE_MASK_DIRECTORY = "segmentationobject"  # VOC's and CVAT's masks with one color for each instance
_MASK_DIRECTORIES = ("masks", "mask", "labels", "annotations", "segmentationclass", _INSTANCE_MASK_DIRECTORY)
_IMAGE_DIRECTORIES = ("images", "image", "imgs", "jpegimages")
_BACKGROUND_CLASSES = ("background", "belt")
_MAX_UNNAMED_CLASSES = 12
# A class has many connected components in an image. An instance has one, or two if it is occluded in the middle.
_MAX_COMPONENTS_PER_INSTANCE = 1.25
_MAX_COMPONENTS_PER_HIGH_DEPTH_INSTANCE = 2


@dataclass(frozen=True)
class _MaskFile:
    """The regions of one mask image.

    Attributes:
        size: (height, width).
        regions: the connected components or instances of each value, which is a packed RGB color or an id.
        palette_indices: the palette index or id of each value that has one.
        is_high_depth: the file has 16 or 32 bits per pixel.
        has_instance_mask: a separate instance mask has already divided the regions.
    """

    path: Path
    size: tuple[int, int]
    regions: dict[int, list[rle.Rle]]
    palette_indices: dict[int, int]
    is_high_depth: bool
    has_instance_mask: bool

    @property
    def has_numeric_values(self) -> bool:
        """Whether the values are numbers. Unlike a color, a number is not reused for instances that do not touch."""
        is_gray = all(value % GRAY_STEP == 0 for value in self.regions)
        return self.is_high_depth or bool(self.palette_indices) or is_gray


def is_mask(path: Path, root: Path) -> bool:
    """Return True if `path` is an image in a directory below `root` with a name such as `masks`."""
    return is_image(path) and any(name in _MASK_DIRECTORIES for name in _list_directory_names(path, root))


def read_mask_images(root: Path, paths: Sequence[Path], classes: str | None) -> Dataset:
    """Read images and the masks that have the same names.

    Args:
        root: the data set's directory.
        paths: all files below `root`.
        classes: the `--classes` option. The default is to read the names from labelmap.txt, if it exists.
    """
    problems = Problems()
    class_names = _read_class_names(paths, classes)
    # The meaning of a value depends on the entire data set, so all masks are read before any value is named.
    masks_by_image = _read_mask_files(root, paths, problems)
    mask_files = list(masks_by_image.values())
    values = {value for mask_file in mask_files for value in mask_file.regions}

    has_instance_ids = _has_instance_ids(mask_files, len(values), len(class_names))
    if has_instance_ids:
        names_by_value = dict.fromkeys(values, next(iter(class_names.values()), DEFAULT_CLASS_NAME))
        if not any(mask_file.is_high_depth for mask_file in mask_files):
            problems.add_warning(
                root, f"each of the {len(values)} mask values is read as a lump; --classes makes them classes"
            )
    else:
        palette_indices: dict[int, int] = {}
        for mask_file in mask_files:
            palette_indices |= mask_file.palette_indices
        names_by_value = map_colors_to_classes(root, values, class_names, palette_indices, problems)

    images = (
        RawImage(
            image_path,
            infer_split_from_directory(image_path, root),
            _build_shapes(mask_file, names_by_value, has_instance_ids, problems),
            mask_file.size,
        )
        for image_path, mask_file in masks_by_image.items()
    )
    return normalize_dataset(root, images, list(class_names.values()), problems)


def _read_class_names(paths: Sequence[Path], classes: str | None) -> dict[MaskValue, str]:
    if classes:
        return parse_classes(classes)
    labelmap_path = next((path for path in paths if path.name == "labelmap.txt"), None)
    return read_labelmap(labelmap_path) if labelmap_path else {}


def _list_directory_names(path: Path, root: Path) -> list[str]:
    return [name.lower() for name in path.relative_to(root).parent.parts]


def _get_pairing_key(path: Path, root: Path) -> tuple[str, ...]:
    """Return a key that an image and its masks have in common."""
    role_names = _MASK_DIRECTORIES + _IMAGE_DIRECTORIES
    directory_names = [name for name in _list_directory_names(path, root) if name not in role_names]
    return (*directory_names, path.stem.lower().removesuffix("_mask"))


def _read_mask_files(root: Path, paths: Sequence[Path], problems: Problems) -> dict[Path, _MaskFile]:
    """Pair the images with their masks, and return the masks by image path."""
    image_paths = []
    instance_mask_paths = {}
    class_mask_paths = {}
    for path in filter(is_image, paths):
        if not is_mask(path, root):
            image_paths.append(path)
        elif _INSTANCE_MASK_DIRECTORY in _list_directory_names(path, root):
            instance_mask_paths[_get_pairing_key(path, root)] = path
        else:
            class_mask_paths[_get_pairing_key(path, root)] = path

    # An instance mask without a class mask is read like any other mask.
    unpaired_mask_paths = instance_mask_paths | class_mask_paths
    masks_by_image = {}
    for image_path in image_paths:
        key = _get_pairing_key(image_path, root)
        if key not in unpaired_mask_paths:
            problems.add_warning(image_path, "has no mask of the same name; skipped")
            continue
        instance_mask_path = instance_mask_paths.get(key) if key in class_mask_paths else None
        try:
            masks_by_image[image_path] = _read_mask_file(unpaired_mask_paths.pop(key), instance_mask_path)
        except CoalError as error:
            problems.add_exception(error)
    for mask_path in unpaired_mask_paths.values():
        problems.add_error(mask_path, "has no image of the same name; restore the image or remove the mask")
    return masks_by_image


def _read_mask_file(path: Path, instance_mask_path: Path | None) -> _MaskFile:
    pixels = read_mask_pixels(path)
    height, width = pixels.values.shape
    crops = _crop_by_value(path, pixels.values)
    palette_indices = pixels.palette_indices
    if pixels.is_high_depth:
        # An id below 256 is stored as a gray color, so that it has the same value as in an 8-bit file.
        palette_indices = {value * GRAY_STEP if value < 256 else value: value for value in crops}
        crops = dict(zip(palette_indices, crops.values()))

    instance_ids = None
    if instance_mask_path is not None:
        instance_ids = read_mask_pixels(instance_mask_path).values
        if instance_ids.shape != (height, width):
            raise CoalError(f"{instance_mask_path}: its size differs from that of {path}; export both again")
    regions = {}
    for value, crop in crops.items():
        regions[value] = [rle.encode(part, (height, width)) for part in _split_instances(path, crop, instance_ids)]
    return _MaskFile(path, (height, width), regions, palette_indices, pixels.is_high_depth, instance_ids is not None)


def _crop_by_value(path: Path, values: np.ndarray) -> dict[int, CroppedMask]:
    """Return the mask of each nonzero value of an (H, W) array."""
    is_foreground = values != 0
    unique_values = np.unique(values[is_foreground])
    check_instances(path, len(unique_values))
    contiguous_ids = np.where(is_foreground, np.searchsorted(unique_values, values) + 1, 0)
    return {int(unique_values[region_id - 1]): crop for region_id, crop in split_id_map(contiguous_ids).items()}


def _split_instances(path: Path, crop: CroppedMask, instance_ids: np.ndarray | None) -> list[CroppedMask]:
    """Divide a mask by the (H, W) `instance_ids`, and into connected components where there is no id."""
    _, region_ids = cv2.connectedComponents(crop.mask.view(np.uint8))
    if instance_ids is not None:
        window_ids = instance_ids[crop.window]
        # Component ids are negated so that they cannot collide with instance ids.
        region_ids = np.where(window_ids != 0, window_ids, -region_ids) * crop.mask
    parts = _crop_by_value(path, region_ids).values()
    return [crop_mask(part.mask, part.x + crop.x, part.y + crop.y) for part in parts]


def _has_instance_ids(mask_files: list[_MaskFile], value_count: int, class_name_count: int) -> bool:
    """Return True if the mask values identify instances, and False if they identify classes."""
    if value_count < 2 or any(mask_file.has_instance_mask for mask_file in mask_files):
        return False
    is_high_depth = any(mask_file.is_high_depth for mask_file in mask_files)
    if value_count > _MAX_UNNAMED_CLASSES:
        return class_name_count <= 1 or is_high_depth
    if class_name_count > 1:
        return False
    component_counts = [len(parts) for mask_file in mask_files for parts in mask_file.regions.values()]
    mean_component_count = float(np.mean(component_counts))
    if is_high_depth:
        return mean_component_count < _MAX_COMPONENTS_PER_HIGH_DEPTH_INSTANCE
    max_values_per_image = max(len(mask_file.regions) for mask_file in mask_files)
    return mean_component_count <= _MAX_COMPONENTS_PER_INSTANCE and max_values_per_image > 2


def _build_shapes(
    mask_file: _MaskFile, names_by_value: dict[int, str], has_instance_ids: bool, problems: Problems
) -> list[RawShape]:
    should_merge_regions = has_instance_ids and mask_file.has_numeric_values
    shapes = []
    for value, regions in mask_file.regions.items():
        name = names_by_value[value]
        if normalize_class_name(name) in _BACKGROUND_CLASSES:
            continue
        masks = [rle.merge(regions)] if should_merge_regions else regions
        shapes += [RawShape(name, mask, str(mask_file.path)) for mask in masks]
    if any(_is_probable_background(shape.segmentation) for shape in shapes):
        problems.add_warning(mask_file.path, "one lump surrounds the others; the belt must be black, or named `belt`")
    return shapes


def _is_probable_background(mask: rle.Rle) -> bool:
    """Return True if the mask touches all four borders and covers most, but not all, of the image."""
    height, width = mask["size"]
    return rle.get_box(mask) == [0, 0, width, height] and height * width / 2 < rle.get_area(mask) < height * width
