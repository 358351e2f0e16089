"""Split a data set so that related images never end up in different splits."""

import logging
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from coal_d2.data.dataset import UNSPLIT, Dataset, Sample
from coal_d2.data.similarity import compute_descriptors, find_near_duplicates
from coal_d2.io.listing import get_natural_sort_key
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_ROBOFLOW_SUFFIX = re.compile(r"_(jpe?g|png|bmp|tiff?)\.rf\.[0-9a-f]+$", re.IGNORECASE)
_CROP_SUFFIX = re.compile(r"([_-](crop|tile|patch|part|aug)[_-]?[\d_-]*|([_-][xyrc]\d+){2})$", re.IGNORECASE)
_NUMBERED_CROP = re.compile(r"(.*\d)([_-]\d{1,2}|[_-]\d+[_-]\d+)$")
_NUMBERED_FRAME = re.compile(r"(.*?)(\d+)$")
# A long frame sequence is divided into about this many segments. Otherwise a single video could not be split.
_SEGMENT_COUNT = 10
_HOLDOUT_RATIOS = {"train": 6.0, "val": 1.0}

# Sample indices by (directory, file stem).
_IndicesByStem = dict[tuple[str, str], list[int]]


def split_samples(samples: list[Sample], ratios: dict[str, float], seed: int = 0) -> dict[str, list[Sample]]:
    """Assign groups of related samples to splits at random. The result does not depend on the order of `samples`.

    Args:
        samples: the samples to split.
        ratios: the relative size of each split by name, with the training split first.
        seed: the seed of the shuffle.
    """
    samples = sorted(samples, key=lambda sample: get_natural_sort_key(sample.path))
    groups = group_related_samples(samples)
    if len(groups) < len(ratios):
        raise CoalError(
            f"{samples[0].path.parent}: {len(groups)} unrelated images cannot fill {len(ratios)} splits; "
            "label more, or sort them into train and val directories yourself"
        )
    groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    target_counts = {name: len(samples) * ratio / sum(ratios.values()) for name, ratio in ratios.items()}
    split_indices: dict[str, list[int]] = {name: [] for name in ratios}
    for group_index, group in enumerate(groups):
        empty_splits = [name for name in ratios if not split_indices[name]]
        remaining_group_count = len(groups) - group_index
        candidates = empty_splits if len(empty_splits) >= remaining_group_count else list(ratios)
        target_split = max(candidates, key=lambda name: target_counts[name] - len(split_indices[name]))
        split_indices[target_split] += group
    _fill_missing_classes(samples, groups, list(split_indices.values()))
    return {name: [samples[index] for index in sorted(indices)] for name, indices in split_indices.items()}


def ensure_validation_split(dataset: Dataset) -> Dataset:
    """Return `dataset` with train and val splits. If it has no val split, a seventh of train is held out."""
    splits = dict(dataset.splits)
    train_samples = splits.pop("train", []) + splits.pop(UNSPLIT, [])
    if not train_samples and len(splits) == 1:
        _, train_samples = splits.popitem()
    if not train_samples:
        raise CoalError(f"{dataset.source}: has no train split, only {', '.join(splits)}; rename one to train")
    if splits.get("val"):
        return replace(dataset, splits={"train": train_samples} | splits)
    new_splits = split_samples(train_samples, _HOLDOUT_RATIOS)
    logger.info(
        "%s has no val split: holding out %d of %d images", dataset.source, len(new_splits["val"]), len(train_samples)
    )
    return replace(dataset, splits=splits | new_splits)


def select_split(dataset: Dataset, name: str | None) -> tuple[str, list[Sample]]:
    """Return the name and the samples of a split.

    Args:
        dataset: the data set. If it lacks the requested train or val split, it is divided as training divides it.
        name: the split. The default is val, or the only split that exists.
    """
    if name is None and "val" not in dataset.splits and len(dataset.splits) == 1:
        (name,) = dataset.splits
        logger.info(
            "%s has no val split, so all of it is scored; if you trained on it, add --split val", dataset.source
        )
    name = name or "val"
    splits = dataset.splits
    if name not in splits and name != "test":
        splits = ensure_validation_split(dataset).splits
    if not splits.get(name):
        raise CoalError(f"{dataset.source}: has no split '{name}', only {', '.join(dataset.splits)}")
    return name, splits[name]


def group_related_samples(samples: list[Sample]) -> list[list[int]]:
    """Partition the sample indices so that crops of one image, adjacent frames and near-duplicates share a group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    sample_count = len(samples)
    source_images: _IndicesByStem = defaultdict(list)
    for index, sample in enumerate(samples):
        stem = _CROP_SUFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", sample.path.stem))
        source_images[str(sample.path.parent), stem].append(index)
    groups_by_name = [
        *source_images.values(),
        *_group_numbered_crops(source_images, max_size=sample_count // 2),
        *_group_adjacent_frames(source_images, max_size=max(2, sample_count // _SEGMENT_COUNT)),
    ]

    edges = [(group[0], index) for group in groups_by_name for index in group]
    descriptors = compute_descriptors(samples)
    edges += find_near_duplicates(descriptors, descriptors)
    rows, columns = np.array(edges).T
    graph = coo_array((np.ones(len(edges)), (rows, columns)), shape=(sample_count, sample_count))
    _, component_ids = connected_components(graph, directed=False)
    groups = defaultdict(list)
    for index, component_id in enumerate(component_ids):
        groups[component_id].append(index)
    return list(groups.values())


def _group_numbered_crops(source_images: _IndicesByStem, max_size: int) -> list[list[int]]:
    """Group image12_3 with image12_4. Names like video1_37 match too, but a video has more than `max_size` frames."""
    groups: _IndicesByStem = defaultdict(list)
    for (directory, stem), indices in source_images.items():
        if match := _NUMBERED_CROP.match(stem):
            groups[directory, match[1]] += indices
    return [group for group in groups.values() if len(group) <= max_size]


def _group_adjacent_frames(source_images: _IndicesByStem, max_size: int) -> list[list[int]]:
    """Divide each numbered sequence into segments, at gaps in the numbering and after `max_size` samples."""
    sequences: dict[tuple[str, str], list[tuple[int, list[int]]]] = defaultdict(list)
    for (directory, stem), indices in source_images.items():
        if match := _NUMBERED_FRAME.match(stem):
            sequences[directory, match[1]].append((int(match[2]), indices))
    segments: list[list[int]] = []
    for frames in sequences.values():
        frames.sort()
        frame_numbers = [frame_number for frame_number, _ in frames]
        median_step = np.median(np.diff(frame_numbers)) if len(frames) > 1 else 1
        previous_number = -np.inf
        for frame_number, indices in frames:
            follows_gap = frame_number - previous_number > 2 * median_step
            if follows_gap or len(segments[-1]) + len(indices) > max_size:
                segments.append([])
            segments[-1] += indices
            previous_number = frame_number
    return segments


def _fill_missing_classes(samples: list[Sample], groups: list[list[int]], splits: list[list[int]]) -> None:
    """Move groups from the first split to each split that lacks a class, as happens with single-class runs.

    A group is moved only if the first split remains the larger one and loses no class.
    """

    def get_class_ids(indices: list[int]) -> set[int]:
        return {annotation.class_id for index in indices for annotation in samples[index].instances}

    train_indices, *other_splits = splits
    for split_indices in other_splits:
        missing_classes = get_class_ids(train_indices) - get_class_ids(split_indices)
        for group in groups:
            group_classes = get_class_ids(group)
            if group_classes.isdisjoint(missing_classes) or group[0] not in train_indices:
                continue
            remaining_indices = sorted(set(train_indices) - set(group))
            remains_larger = len(remaining_indices) > len(split_indices) + len(group)
            if remains_larger and group_classes <= get_class_ids(remaining_indices):
                train_indices[:] = remaining_indices
                split_indices += group
                missing_classes -= group_classes
