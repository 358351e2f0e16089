"""Read Pascal VOC boxes, as labelImg, CVAT and Roboflow write them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from coal_d2.data.dataset import UNSPLIT, Dataset, Problems
from coal_d2.data.layout import ImageFinder, infer_split_from_directory, parse_split
from coal_d2.data.normalization import RawImage, RawShape, normalize_dataset
from coal_d2.io.files import read_text
from coal_d2.io.listing import IMAGE_SUFFIXES
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_label_file

_HEADER_BYTES = 2000
_DECLARED_CODE_PAGE = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w.-]+)""", re.IGNORECASE)
_LAYOUT_DIRECTORIES = ("jpegimages", "imagesets")  # the parent of either is the root of one VOC data set
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(path: Path) -> bool:
    """Return True if `path` is an XML file that starts with an `annotation` element."""
    if path.suffix.lower() != ".xml":
        return False
    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES).replace(b"\0", b"")  # without null bytes, UTF-16 matches too
    return re.search(rb"<annotation[\s>]", header) is not None


def read_voc(root: Path, label_paths: Sequence[Path], all_paths: Sequence[Path]) -> Dataset:
    """Read Pascal VOC files.

    Args:
        root: the directory of one data set, or of several that may use the same file names.
        label_paths: the XML files.
        all_paths: all files below `root`, which include the images and the lists in ImageSets/Main.
    """
    problems = Problems()
    list_paths = [path for path in all_paths if path.match("ImageSets/Main/*.txt", case_sensitive=False)]
    images = []
    for voc_root, paths in _group_by_voc_root(root, label_paths, all_paths).items():
        finder = ImageFinder(voc_root)
        listed_splits = _read_image_sets([path for path in list_paths if path.parents[2] == voc_root], paths, problems)
        for path in paths:
            try:
                images.append(
                    _parse_file(path, listed_splits.get(path, infer_split_from_directory(path, root)), finder)
                )
            except CoalError as error:
                problems.add_exception(error)
            except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
                problems.add_error(path, f"not a valid Pascal VOC file ({error}); save it again")
    return normalize_dataset(root, images, [], problems)


def _group_by_voc_root(root: Path, label_paths: Sequence[Path], all_paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the label files by their nearest ancestor that has one of `_LAYOUT_DIRECTORIES`, or else by `root`."""
    directories = {
        parent for directory in {path.parent for path in all_paths} for parent in (directory, *directory.parents)
    }
    voc_roots = {
        directory.parent
        for directory in directories
        if directory.name.lower() in _LAYOUT_DIRECTORIES and directory.parent.is_relative_to(root)
    }
    paths_by_root = defaultdict(list)
    for path in label_paths:
        paths_by_root[next((parent for parent in path.parents if parent in voc_roots), root)].append(path)
    return paths_by_root


def _read_image_sets(list_paths: list[Path], label_paths: list[Path], problems: Problems) -> dict[Path, str]:
    """Return the split of each label file that a list in ImageSets/Main names."""
    paths_by_stem = defaultdict(list)
    for label_path in label_paths:
        paths_by_stem[label_path.stem].append(label_path)
    splits: dict[Path, str] = {}
    # trainval.txt is read first, so that train.txt and val.txt override it.
    for list_path in sorted(list_paths, key=lambda path: path.stem.lower() != "trainval"):
        split = parse_split([list_path.stem.lower().replace("trainval", "train")])
        # Names such as coal_train.txt are the lists of VOC's classification task.
        if split == UNSPLIT or "_" in list_path.stem:
            continue
        unmatched_entries = []
        for entry in filter(None, map(str.strip, read_text(list_path).splitlines())):
            matches = _match_entry(entry, paths_by_stem)
            splits |= dict.fromkeys(matches, split)
            if not matches:
                unmatched_entries.append(entry)
        if unmatched_entries:
            problems.add_warning(
                list_path,
                f"{len(unmatched_entries)} of its entries have no XML file, such as '{unmatched_entries[0]}'; skipped",
            )
    return splits


def _match_entry(entry: str, paths_by_stem: dict[str, list[Path]]) -> list[Path]:
    """Return the label files of a list entry: a stem, which may have directories and the suffix of either file."""
    entry_path = Path(entry.replace("\\", "/"))
    has_suffix = entry_path.name not in paths_by_stem and entry_path.suffix.lower() in (*IMAGE_SUFFIXES, ".xml")
    candidates = paths_by_stem.get(entry_path.stem if has_suffix else entry_path.name, [])
    return [path for path in candidates if path.parent.name == entry_path.parent.name] or candidates


def _parse_file(path: Path, split: str, finder: ImageFinder) -> RawImage:
    element = ElementTree.fromstring(_read_xml_text(path).lstrip())
    objects = element.findall("object")
    shapes = []
    for object_number, (object_element, xywh) in enumerate(zip(objects, _parse_boxes(objects)), 1):
        class_name = object_element.findtext("name") or ""
        is_difficult = (object_element.findtext("difficult") or "").strip() == "1"
        shapes.append(RawShape(class_name, None, f"{path}, object {object_number}", crowd=is_difficult, xywh=xywh))
    file_name = (element.findtext("filename") or "").strip() or f"{path.stem}.jpg"
    return RawImage(finder.find_by_stem(path, file_name), split, shapes, _parse_size(element))


def _read_xml_text(path: Path) -> str:
    """Decode the file here, because the XML parser supports no multi-byte code page, such as GB2312."""
    check_label_file(path)
    content = path.read_bytes()
    if declaration := _DECLARED_CODE_PAGE.match(content):
        with suppress(UnicodeDecodeError, LookupError):  # an editor may have saved the file in another encoding
            return content.decode(declaration[1].decode())
    return read_text(path)


def _parse_size(element: ElementTree.Element) -> tuple[int, int] | None:
    height = int(float(element.findtext("size/height") or 0))
    width = int(float(element.findtext("size/width") or 0))
    return (height, width) if min(height, width) > 0 else None


def _parse_boxes(objects: list[ElementTree.Element]) -> list[list[float]]:
    """Return the XYWH box of each object of one file.

    VOC's corners are inclusive pixel indices from 1, so xmin=1 and xmax=width span the image. Tools that write
    fractions, such as CVAT, use continuous coordinates from 0 instead.
    """
    values = [float(element.findtext(f"bndbox/{tag}") or "") for element in objects for tag in _CORNER_TAGS]
    corners = np.reshape(values, (-1, 2, 2))
    top_left = corners.min(axis=1)
    if all(value.is_integer() for value in values):
        top_left = np.maximum(top_left - 1, 0)
    return np.hstack([top_left, corners.max(axis=1) - top_left]).tolist()
