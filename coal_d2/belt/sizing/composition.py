"""The percentage of each class in the material, and of gangue in particular."""

from collections.abc import Mapping, Sequence

import numpy as np

from coal_d2.belt.sizing.batch import Batch, MeasuredLump
from coal_d2.belt.sizing.curves import INTERVAL_PERCENTILES
from coal_d2.structures.classes import COAL, GANGUE, get_material, is_class_selected

_POSTERIOR_SAMPLE_COUNT = 4000
_JEFFREYS_PRIOR = 0.5  # the pseudo-count that is added to both parameters of a beta distribution
_EPSILON = 1e-6


def is_coal(class_name: str) -> bool:
    return get_material(class_name) == COAL


def is_gangue(class_name: str, gangue_classes: Sequence[str] = ()) -> bool:
    """Return whether a class has a usual name of gangue, or is one of `gangue_classes`."""
    return any(is_class_selected(class_name, name) for name in (GANGUE, *gangue_classes))


def sum_by_class(lumps: Sequence[MeasuredLump], weights: np.ndarray) -> dict[str, float]:
    """Return the total of the (N,) `weights` of the N `lumps` for each class name."""
    totals: dict[str, float] = {}
    for lump, weight in zip(lumps, weights.tolist()):
        totals[lump.class_name] = totals.get(lump.class_name, 0) + weight
    return totals


def compute_class_percentages(class_totals: Mapping[str, float]) -> dict[str, float]:
    """Normalize the total of each class to a percentage, sorted by name. The result is empty if their sum is 0."""
    total = sum(class_totals.values())
    if not total:
        return {}
    return {name: 100 * class_totals[name] / total for name in sorted(class_totals)}


def get_gangue_percentage(class_percentages: Mapping[str, float], gangue_classes: Sequence[str] = ()) -> float | None:
    """Return the total percentage of the gangue classes, or None if the classes do not imply one.

    Args:
        class_percentages: by class name.
        gangue_classes: the classes that are gangue, in addition to those with a usual name of it.
    """
    gangue_percentages = [value for name, value in class_percentages.items() if is_gangue(name, gangue_classes)]
    if gangue_percentages:
        return sum(gangue_percentages)
    if class_percentages and (gangue_classes or all(map(is_coal, class_percentages))):
        return 0.0
    return None


def estimate_gangue_interval(batch: Batch) -> list[float]:
    """Return the 95% interval of the gangue percentage by mass, which covers sampling and classification error.

    With a false positive rate `a` and a false negative rate `b`, a true gangue fraction `g` is observed as
    `g * (1 - b) + (1 - g) * a`. The observed fraction and both rates are drawn from their beta posteriors, and the
    equation is solved for `g` in each draw. The interval always contains the observed percentage.
    """
    rng = np.random.default_rng(0)
    weights = batch.compute_weights()["mass"]
    gangue_flags = np.array([is_gangue(lump.class_name, batch.gangue_classes) for lump in batch.complete_lumps])
    observed_fraction = weights[gangue_flags].sum() / weights.sum()
    # Kish's effective sample size, which is small when a few large lumps hold most of the mass.
    effective_count = weights.sum() ** 2 / np.square(weights).sum()
    fractions = rng.beta(
        effective_count * observed_fraction + _JEFFREYS_PRIOR,
        effective_count * (1 - observed_fraction) + _JEFFREYS_PRIOR,
        _POSTERIOR_SAMPLE_COUNT,
    )
    if batch.confusion_counts:
        confusion = _reduce_confusion_counts(batch) + _JEFFREYS_PRIOR
        (true_negatives, false_positives), (false_negatives, true_positives) = confusion
        false_positive_rates = rng.beta(false_positives, true_negatives, _POSTERIOR_SAMPLE_COUNT)
        false_negative_rates = rng.beta(false_negatives, true_positives, _POSTERIOR_SAMPLE_COUNT)
        slopes = np.maximum(1 - false_positive_rates - false_negative_rates, _EPSILON)
        fractions = np.clip((fractions - false_positive_rates) / slopes, 0, 1)
    lower, upper = np.percentile(fractions, INTERVAL_PERCENTILES)
    return [100 * float(min(lower, observed_fraction)), 100 * float(max(upper, observed_fraction))]


def _reduce_confusion_counts(batch: Batch) -> np.ndarray:
    """Return the (2, 2) confusion matrix, indexed by whether the true and the predicted class are gangue."""
    matrix = np.zeros((2, 2))
    for true_name, row in batch.confusion_counts.items():
        true_index = int(is_gangue(true_name, batch.gangue_classes))
        for predicted_name, count in row.items():
            matrix[true_index, int(is_gangue(predicted_name, batch.gangue_classes))] += count
    return matrix
