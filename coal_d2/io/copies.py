"""Recognize the copies of input images that `label`, `predict` and `data convert` write beside their labels."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from coal_d2.io.files import compute_digest
from coal_d2.io.listing import is_image
from coal_d2.io.output import list_recorded_files
from coal_d2.utils.errors import CoalError

LABEL_IMAGES_KEY = "label-images"  # the manifest key of the images that `label` writes
_MANIFEST_KEYS = (LABEL_IMAGES_KEY, "predict", "data")
_MAX_IMAGE_DEPTH = 3  # below an output directory, as in YOLO's images/train/a.jpg


def find_generated_images(paths: Iterable[Path]) -> dict[Path, Path]:
    """Return the output directory of each of `paths` that is an image and is recorded in that directory's manifest."""
    get_recorded_paths = cache(_read_recorded_paths)
    return {
        path: directory
        for path in filter(is_image, paths)
        for directory in path.parents[:_MAX_IMAGE_DEPTH]
        if path in get_recorded_paths(directory, _MANIFEST_KEYS)
    }


def find_identical_copies(paths: Iterable[Path]) -> dict[Path, Path]:
    """Return the original of each image in an output directory that has the same bytes as an image outside it.

    Args:
        paths: the copies and the candidate originals. Those that do not exist are ignored.
    """
    image_paths = list(dict.fromkeys(paths))
    output_directories = find_generated_images(image_paths)
    # Every image beside the review files of `label` is a candidate, whether or not the manifest lists it.
    parents = {path.parent for path in image_paths}
    label_directories = {directory for directory in parents if _read_recorded_paths(directory, ("label",))}
    output_directories |= {path: path.parent for path in image_paths if path.parent in label_directories}
    if len(set(map(output_directories.get, image_paths))) < 2:
        return {}

    originals = {}
    for group in _group_identical_files(image_paths):
        original = min(group, key=lambda path: path in output_directories)
        for path in group:
            if output_directories.get(path) not in (None, output_directories.get(original)):
                originals[path] = original
    return originals


def _read_recorded_paths(directory: Path, manifest_keys: tuple[str, ...]) -> set[Path]:
    try:
        return {path for key in manifest_keys for path in list_recorded_files(directory, key)}
    except (CoalError, OSError):
        return set()  # An unreadable manifest prevents writing to its directory, but not reading the images there.


def _group_identical_files(paths: list[Path]) -> list[list[Path]]:
    """Group files by content. A file whose size is unique is neither read nor returned."""
    paths_by_size = defaultdict(list)
    for path in filter(Path.is_file, paths):
        paths_by_size[path.stat().st_size].append(path)
    paths_by_digest = defaultdict(list)
    for same_size_paths in paths_by_size.values():
        if len(same_size_paths) > 1:
            for path in same_size_paths:
                with suppress(OSError):  # The error is reported when the image is read.
                    paths_by_digest[compute_digest(path)].append(path)
    return list(paths_by_digest.values())
