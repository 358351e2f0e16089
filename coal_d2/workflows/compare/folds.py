"""Group-aware K-fold cross-validation."""

from dataclasses import replace
from itertools import chain

from coal_d2.data.dataset import Dataset
from coal_d2.data.splits import ensure_validation_split, split_samples
from coal_d2.utils.errors import CoalError


def make_fold_datasets(dataset: Dataset, fold_count: int) -> list[Dataset]:
    """Return one dataset per fold, whose test split is that fold. The test split of `dataset` is not used.

    Related images, such as consecutive frames or crops of one image, stay in one fold. The other folds are divided into
    train and val, so the fold that is scored selects neither the checkpoint nor the threshold.
    """
    if fold_count < 2:
        raise CoalError(f"--folds must be at least 2, got {fold_count}")
    pool = chain.from_iterable(samples for split, samples in dataset.splits.items() if split != "test")
    # The ids of different label files collide, so the folds number their images and classes from 1.
    samples = [replace(sample, image_id=None) for sample in pool]
    too_few_images_error = CoalError(
        f"{dataset.source}: has too few unrelated images outside its test split for --folds {fold_count}; "
        "label more images, or change the number of folds"
    )
    if len(samples) < fold_count:
        raise too_few_images_error

    fold_datasets = []
    try:
        folds = list(split_samples(samples, {str(index): 1 for index in range(fold_count)}).values())
        for test_fold in folds:
            train_samples = list(chain.from_iterable(fold for fold in folds if fold is not test_fold))
            fold_dataset = replace(dataset, splits={"train": train_samples, "test": test_fold}, category_ids={})
            fold_datasets.append(ensure_validation_split(fold_dataset))
    except CoalError:
        raise too_few_images_error from None
    return fold_datasets
