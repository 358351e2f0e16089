"""Infer splits from paths, and locate the images that label files refer to."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from coal_d2.data.dataset import UNSPLIT
from coal_d2.io.copies import find_identical_copies
from coal_d2.io.listing import is_image, list_visible_files
from coal_d2.utils.errors import CoalError

_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def parse_split(names: Sequence[str]) -> str:
    """Return the split in the last name that has one (`instances_val2017`, `valid`, `Train`), or UNSPLIT."""
    for name in reversed(names):
        for word in reversed(re.findall("[a-z]+", name.lower())):
            if word in _SPLIT_BY_WORD:
                return _SPLIT_BY_WORD[word]
    return UNSPLIT


def infer_split_from_directory(path: Path, root: Path) -> str:
    """Return the split that the directories between `root` and the file `path` name."""
    return parse_split(path.relative_to(root).parent.parts)


def infer_split_from_path(path: Path, root: Path) -> str:
    """Return the split that the stem of `path` names, or else its directories below `root`."""
    return parse_split(path.relative_to(root).with_suffix("").parts)


class ImageFinder:
    """Locates images below `root`. Label files often refer to them by a path on another machine."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, file_name: str, label_path: Path, directories: Sequence[Path], split: str) -> Path:
        """Return the path of an image, or its most likely path if it does not exist.

        Args:
            file_name: the path in the label file.
            label_path: the label file. Of several images with the same name, the nearest to it is returned.
            directories: where to look first, in order. The whole tree below `root` is searched after them.
            split: the split of the label file.
        """
        relative_path = _parse_path(file_name)
        for directory in directories:
            if (directory / relative_path).is_file():
                return directory / relative_path

        same_stem_paths = self._list_candidates(relative_path.stem, split)
        candidates = [path for path in same_stem_paths if path.name.casefold() == relative_path.name.casefold()]
        if not candidates:
            default_directory = next((directory for directory in directories if directory.is_dir()), self.root)
            return default_directory / relative_path

        def score_match(path: Path) -> tuple[int, ...]:
            return _count_matching_parents(path, relative_path), *self._score_location(path, label_path, split)

        return _select_best_match(candidates, score_match, f"{label_path}, {file_name}")

    def find_by_stem(self, label_path: Path, file_name: str) -> Path:
        """Return the nearest image that has the stem of its label file, or else the one that `file_name` names.

        An image and its label file are often renamed together, after which `file_name` refers to another image.
        """
        split = infer_split_from_directory(label_path, self.root)
        candidates = self._list_candidates(label_path.stem, split)
        if not candidates:
            return self.find(file_name, label_path, [label_path.parent], split)
        declared_path = _parse_path(file_name)

        def score_match(path: Path) -> tuple[int, ...]:
            return (
                *self._score_location(path, label_path, split),
                _count_matching_parents(path, declared_path),
                path.stem == label_path.stem,
                path.suffix.lower() == declared_path.suffix.lower(),
            )

        return _select_best_match(candidates, score_match, str(label_path))

    def _list_candidates(self, stem: str, split: str) -> list[Path]:
        paths = self._paths_by_stem.get(stem.casefold(), [])
        if split == UNSPLIT:
            return paths
        # Splits often reuse names such as 0001.jpg, so an image of another split never matches.
        return [path for path in paths if infer_split_from_directory(path, self.root) in (split, UNSPLIT)]

    def _score_location(self, path: Path, label_path: Path, split: str) -> tuple[int, ...]:
        """Rank an image by its common ancestors with the label file, its split, and parallel subdirectories."""
        return (
            len(set(path.parents) & set(label_path.parents)),
            infer_split_from_directory(path, self.root) == split,
            _count_matching_parents(path, label_path),
        )

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        paths_by_stem = defaultdict(list)
        for path in filter(is_image, list_visible_files(self.root)):
            paths_by_stem[path.stem.casefold()].append(path)
        return paths_by_stem


def _parse_path(file_name: str) -> Path:
    return Path(file_name.replace("\\", "/"))


def _select_best_match(candidates: list[Path], score_match: Callable[[Path], tuple[int, ...]], location: str) -> Path:
    """Return the candidate with the highest score. A tie raises CoalError, unless it is with a generated copy."""
    best_score = max(map(score_match, candidates))
    matches = [path for path in candidates if score_match(path) == best_score]
    if len(matches) > 1:
        copies = find_identical_copies(matches)
        matches = [path for path in matches if path not in copies]
    if len(matches) > 1:
        raise CoalError(
            f"{location}: matches both {matches[0]} and {matches[1]}; "
            "add the directory to the image's name in the label file"
        )
    return matches[0]


def _count_matching_parents(first: Path, second: Path) -> int:
    """Return the length of the common suffix of the two paths' directory names."""
    count = 0
    for first_name, second_name in zip(reversed(first.parent.parts), reversed(second.parent.parts)):
        if first_name != second_name:
            break
        count += 1
    return count
