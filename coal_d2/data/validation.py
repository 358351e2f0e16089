"""Checks and statistics that need the entire data set."""

from itertools import combinations
from typing import Any

import numpy as np

from coal_d2.data.dataset import Dataset, Problems, compute_lump_sizes
from coal_d2.data.similarity import compute_descriptors, find_near_duplicates

_SIZE_PERCENTILES = {"p5": 5, "median": 50, "p95": 95}


def check_dataset(dataset: Dataset) -> Problems:
    """Return the reader's problems, and those detected by decoding every image and comparing the splits."""
    problems = Problems(dataset.problems)
    descriptors = {split: compute_descriptors(samples, problems) for split, samples in dataset.splits.items()}
    for first_split, second_split in combinations(dataset.splits, 2):
        for second_index, first_index in find_near_duplicates(descriptors[second_split], descriptors[first_split]):
            original_path = dataset.splits[first_split][first_index].path
            problems.add_warning(
                dataset.splits[second_split][second_index].path,
                f"in {second_split}, but the same or nearly as {original_path} in {first_split}, "
                "which inflates the scores; remove one",
            )
    if not dataset.classes:
        problems.add_error(dataset.source, "has no annotations; label some lumps")
    if "train" in dataset.splits:
        for class_name, count in dataset.count_instances("train").items():
            if count == 0:
                problems.add_warning(
                    dataset.source, f"the class '{class_name}' is absent from train, so it cannot be learned"
                )
    # A missing image is detected twice: when its header is read and when it is decoded.
    return Problems(dict.fromkeys(problems))


def compute_statistics(dataset: Dataset) -> dict[str, Any]:
    """Return image counts, instance counts and lump sizes, under the keys that `data check --json` prints."""
    samples = list(dataset)
    instance_counts = dataset.count_instances()
    lump_sizes = compute_lump_sizes(samples)
    size_percentiles = {}
    if len(lump_sizes):
        values = np.percentile(lump_sizes, list(_SIZE_PERCENTILES.values())).round(1).tolist()
        size_percentiles = dict(zip(_SIZE_PERCENTILES, values))
    return {
        "images": len(samples),
        "instances": sum(instance_counts.values()),
        "boxes": sum(annotation.is_box for sample in samples for annotation in sample.annotations),
        "classes": instance_counts,
        "splits": {split: len(split_samples) for split, split_samples in dataset.splits.items()},
        "empty_images": sum(not sample.annotations for sample in samples),
        "most_instances_in_an_image": max((len(sample.instances) for sample in samples), default=0),
        "lump_size_px": size_percentiles,
    }
