"""Select one entry for each image that the label files list more than once."""

import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from coal_d2.data.dataset import UNSPLIT, Problems
from coal_d2.io.copies import find_identical_copies
from coal_d2.structures.classes import normalize_class_name

if TYPE_CHECKING:
    from coal_d2.data.normalization import RawImage


def drop_repeated_images(source: object, images: list["RawImage"], problems: Problems) -> list["RawImage"]:
    """Return `images` without the repeated entries of one file, and without this package's copies of listed files.

    Args:
        source: the path or name of the data set.
        images: the reader's output.
        problems: receives an error for each image with conflicting labels, and one warning for all other repeats.
    """
    originals = find_identical_copies(image.path for image in images)
    entries_by_file = defaultdict(list)
    for image in images:
        entries_by_file[os.path.realpath(originals.get(image.path, image.path)), image.content].append(image)

    repeats: list[RawImage] = []
    for entries in entries_by_file.values():
        entries.sort(key=lambda image: (not image.shapes, image.path in originals, image.split == UNSPLIT))
        repeats += _find_repeats(entries, originals, problems)
    if repeats:
        problems.add_warning(
            source, f"{len(repeats)} entries repeat an image or are a copy of one, such as {repeats[0].path}; skipped"
        )
    repeat_ids = set(map(id, repeats))
    return [image for image in images if id(image) not in repeat_ids]


def _find_repeats(entries: list["RawImage"], originals: dict[Path, Path], problems: Problems) -> list["RawImage"]:
    """Return the entries to drop among those of one image, which are in order of preference."""
    preferred = entries[0]
    entries_by_split = {UNSPLIT: preferred, preferred.split: preferred}
    repeats = []
    for image in entries[1:]:
        if image.path in originals or preferred.path in originals:
            repeats.append(image)
            continue
        # An image stays in each named split, which validation reports as leakage.
        retained = entries_by_split.setdefault(image.split, image)
        if retained is image:
            continue
        if image.image_id is not None and image.split == retained.split:
            problems.add_warning(
                image.path, f"has the ids {retained.image_id} and {image.image_id}, so it counts twice; remove one"
            )
            continue  # COCO results refer to each id.
        repeats.append(image)
        if image.shapes and _describe_shapes(image) != _describe_shapes(retained):
            problems.add_error(
                image.path,
                f"has conflicting labels ({retained.shapes[0].location}; {image.shapes[0].location}); "
                "specify one label file, or move the other away",
            )
    return repeats


def _describe_shapes(image: "RawImage") -> set[str]:
    return {
        repr((normalize_class_name(shape.name), shape.segmentation, shape.xywh, shape.crowd)) for shape in image.shapes
    }
