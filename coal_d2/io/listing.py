"""Directory listing and file naming."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".jpe", ".pgm", ".ppm")
_SYSTEM_FILE_NAMES = ("Thumbs.db", "desktop.ini")
_HIDDEN_DIRECTORY_PREFIXES = (".", "__MACOSX")


def get_natural_sort_key(path: Path | str) -> list[Any]:
    """Return a sort key that compares digits numerically, so that frame2 precedes frame10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def list_visible_files(directory: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    """List files recursively in natural order, without hidden files and the metadata files of macOS and Windows.

    Args:
        directory: the root. Symbolic links are followed unless they form a cycle.
        on_error: called with the error of a directory that cannot be listed. By default the error is raised.
    """
    paths: list[Path] = []
    for parent_name, directory_names, file_names in os.walk(
        directory, onerror=on_error or _raise_error, followlinks=True
    ):
        parent = Path(parent_name)
        directory_names[:] = [name for name in directory_names if _should_traverse(parent / name)]
        paths += [parent / name for name in file_names if not name.startswith(".") and name not in _SYSTEM_FILE_NAMES]
    return sorted(paths, key=get_natural_sort_key)


def _raise_error(error: OSError) -> None:
    raise error


def _should_traverse(directory: Path) -> bool:
    if directory.name.startswith(_HIDDEN_DIRECTORY_PREFIXES):
        return False
    is_cycle = directory.is_symlink() and any(directory.samefile(parent) for parent in directory.absolute().parents)
    return not is_cycle


def make_unique_names(paths: list[Path], reserved: Iterable[str] = ()) -> list[str]:
    """Return a file name for each path, with stems that are unique even on a case-insensitive file system.

    Args:
        paths: the files. A repeated stem gets the suffix -2, -3 and so on.
        reserved: case-folded stems that must not be used.
    """
    used_stems = set(reserved)
    names = []
    for path in paths:
        stem = path.stem
        copy_number = 1
        while stem.casefold() in used_stems:
            copy_number += 1
            stem = f"{path.stem}-{copy_number}"
        used_stems.add(stem.casefold())
        names.append(stem + path.suffix)
    return names


def is_image(path: Path) -> bool:
    """Return whether the path has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES
