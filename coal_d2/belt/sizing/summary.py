"""The statistics of a batch, under their keys in summary.json.

Percentages are by mass unless their key names another basis, and the key of a length ends in its unit.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from coal_d2.belt.sizing.batch import BASES, Batch, MeasuredLump
from coal_d2.belt.sizing.composition import (
    compute_class_percentages,
    estimate_gangue_interval,
    get_gangue_percentage,
    is_coal,
    is_gangue,
    sum_by_class,
)
from coal_d2.belt.sizing.curves import PassingCurve, evaluate_rosin_rammler, fit_rosin_rammler, fit_swebrec
from coal_d2.belt.sizing.mass import DEFAULT_DENSITIES
from coal_d2.structures.classes import COAL
from coal_d2.utils.errors import CoalError

DEFAULT_SIEVES_MM = (6.0, 13.0, 25.0, 50.0, 100.0)
DEFAULT_PERCENTILES = (10.0, 50.0, 80.0)
SUMMARY_FILE = "summary.json"
_MIN_RELIABLE_LUMP_COUNT = 100
_CURVE_POINT_COUNT = 60
_CURVE_END_FACTOR = 1.001  # extends the curve just beyond the largest lump, where it reaches 100%


def summarize(
    batch: Batch,
    sieves: Sequence[float] | None = None,
    window: Sequence[float] | None = None,
    oversize: float | None = None,
    percentiles: Sequence[float] = (),
) -> dict[str, Any]:
    """Return the content of summary.json.

    Args:
        batch: the measurements.
        sieves: the limits of the size classes. The default is DEFAULT_SIEVES_MM, or none for sizes in pixels.
        window: the lower and upper limit of a size range whose mass percentage is reported.
        oversize: the size above which lumps are counted as oversize.
        percentiles: the D values to report in addition to DEFAULT_PERCENTILES, in percent.
    """
    if window is not None:
        validate_window(window)
    unit = batch.calibration.unit
    if not sieves:
        sieves = DEFAULT_SIEVES_MM if unit == "mm" else ()
    sieves = sorted(set(sieves))
    percentiles = sorted({*DEFAULT_PERCENTILES, *percentiles})
    curves = batch.compute_curves()

    summary: dict[str, Any] = {
        "unit": unit,
        "frames": batch.frame_count,
        "count": len(batch.lumps),
        "count_whole": len(batch.complete_lumps),
        f"smallest_resolved_{unit}": batch.corrected_min_resolved_size,
        "uncovered_area_percent": 100 * batch.uncovered_fraction,
    }
    summary |= summarize_coverage(batch)
    summary |= summarize_percentiles(batch, percentiles)
    summary |= summarize_classes(batch)
    summary["gangue_interval_95"] = estimate_gangue_interval(batch) if summary["gangue_percent"] else None
    if curves:
        summary |= _summarize_distribution(batch, curves, sieves, percentiles)
        if window is not None:
            summary["window"] = _summarize_window(curves["mass"], *window)
    summary["foreign_objects"] = [_describe_foreign_object(lump, unit) for lump in batch.foreign_objects]
    if oversize is not None:
        # Truncated lumps are included, because their measured size is a lower bound.
        oversize_count = sum(batch.correction(lump.shape.feret_min) > oversize for lump in batch.lumps)
        summary["oversize"] = {"over": oversize, "count": oversize_count}
    has_fines = bool(curves and curves["mass"].fines_weight)
    summary["warnings"] = _collect_warnings(batch, has_fines, [*sieves, *(window or ())])
    return summary


def validate_window(window: Sequence[float]) -> None:
    """Raise CoalError unless `window` is a lower and an upper size."""
    if len(window) != 2 or not window[0] < window[1]:
        raise CoalError(f"--window must be a lower and a larger upper size, such as 8-13, got {list(window)}")


def format_percentile(percentile: float) -> str:
    """Return the name of a D value in keys, such as "d50"."""
    return f"d{percentile:g}"


def summarize_coverage(batch: Batch) -> dict[str, float | None]:
    """Return the load and the fines as percentages of area. Both are None if no frame had a surface map."""
    return {
        "load_area_percent": _to_percent(batch.coverage.load_fraction),
        "fines_area_percent": _to_percent(batch.coverage.fines_fraction),
    }


def summarize_percentiles(batch: Batch, percentiles: Sequence[float] = DEFAULT_PERCENTILES) -> dict[str, float | None]:
    """Return `build_percentile_fields` for the batch's curve by mass."""
    return build_percentile_fields(
        batch.compute_curves().get("mass"),
        batch.coverage.significant_fines_fraction,
        batch.corrected_min_resolved_size,
        batch.calibration.unit,
        percentiles,
    )


def build_percentile_fields(
    curve: PassingCurve | None,
    fines_fraction: float,
    min_resolved_size: float,
    unit: str,
    percentiles: Sequence[float] = DEFAULT_PERCENTILES,
) -> dict[str, float | None]:
    """Return the D values, under keys such as `d50_mm` and `d50_under_mm`.

    A percentile that lies within the fines is None, and its "under" key holds its upper bound.

    Args:
        curve: the curve by mass, or None if there is no complete lump.
        fines_fraction: the fraction of fines, which is used only if `curve` is None.
        min_resolved_size: the upper bound on the size of the fines.
        unit: the suffix of the keys.
        percentiles: the D values, in percent.
    """
    if curve is None:
        unresolved_fraction = fines_fraction
        sizes = [None] * len(percentiles)
    else:
        unresolved_fraction = curve.unresolved_fraction
        sizes = curve.compute_quantile(np.divide(percentiles, 100)).tolist()
    fields: dict[str, float | None] = {}
    for percentile, size in zip(percentiles, sizes):
        name = format_percentile(percentile)
        is_resolved = percentile / 100 >= unresolved_fraction
        fields[f"{name}_{unit}"] = size if is_resolved else None
        fields[f"{name}_under_{unit}"] = None if is_resolved else min_resolved_size
    return fields


def summarize_classes(batch: Batch) -> dict[str, Any]:
    """Return `class_percent`, by class name and then by basis, and `gangue_percent`, by basis or None."""
    lumps = batch.complete_lumps
    class_percent: dict[str, dict[str, float]] = {}
    gangue_percent = {}
    for basis, weights in batch.compute_weights().items():
        percentages = compute_class_percentages(sum_by_class(lumps, weights))
        for name, percentage in percentages.items():
            class_percent.setdefault(name, {})[basis] = percentage
        gangue_percent[basis] = get_gangue_percentage(percentages, batch.gangue_classes)
    has_gangue_percent = gangue_percent["mass"] is not None
    return {"class_percent": class_percent, "gangue_percent": gangue_percent if has_gangue_percent else None}


def _summarize_distribution(
    batch: Batch, curves: dict[str, PassingCurve], sieves: list[float], percentiles: list[float]
) -> dict[str, Any]:
    mass_curve = curves["mass"]
    fractions = [percentile / 100 for percentile in percentiles]
    intervals = mass_curve.compute_confidence_intervals(fractions)
    sizes_by_basis = {}
    for basis, curve in curves.items():
        sizes_by_basis[basis] = _label_resolved_quantiles(curve, percentiles, curve.compute_quantile(fractions))
    return {
        "intervals_95": _label_resolved_quantiles(mass_curve, percentiles, intervals),
        "percentiles": sizes_by_basis,
        "rosin_rammler": fit_rosin_rammler(mass_curve),
        "swebrec": fit_swebrec(mass_curve),
        "unresolved_mass_percent": _to_percent(_estimate_unresolved_fraction(batch, mass_curve)),
        "size_classes": _summarize_size_classes(curves, sieves),
        "passing_at_sieves": _summarize_sieves(curves, sieves),
        "passing": _sample_curves(curves),
    }


def _label_resolved_quantiles(curve: PassingCurve, percentiles: list[float], values: np.ndarray) -> dict[str, Any]:
    """Map the name of each quantile to its entry in `values`, or to None if it lies within the fines."""
    labeled_values = {}
    for percentile, value in zip(percentiles, values.tolist()):
        is_resolved = percentile / 100 >= curve.unresolved_fraction
        labeled_values[format_percentile(percentile)] = value if is_resolved else None
    return labeled_values


def _estimate_unresolved_fraction(batch: Batch, mass_curve: PassingCurve) -> float | None:
    """Return the measured mass fraction of fines or, without a surface map, extrapolate it from the lumps' sizes."""
    if batch.coverage.classified_area:
        return mass_curve.unresolved_fraction
    min_size = batch.corrected_min_resolved_size
    parameters = fit_rosin_rammler(mass_curve, min_size)
    if parameters is None:
        return None
    return evaluate_rosin_rammler(min_size, parameters["xc"], parameters["n"])


def _summarize_size_classes(curves: dict[str, PassingCurve], sieves: list[float]) -> list[dict[str, Any]]:
    """Return a row for each size class. The classes within the fines are merged into the first one."""
    if not sieves:
        return []
    resolved_sieves = [size for size in sieves if size >= curves["mass"].max_fines_size]
    rows = []
    for lower, upper in itertools.pairwise([0, *resolved_sieves, np.inf]):
        row = {"from": lower, "to": upper if upper < np.inf else None}
        for basis, curve in curves.items():
            lower_passing = curve.compute_passing(lower) if lower else 0  # the first class includes the fines
            row[f"{basis}_percent"] = 100 * (curve.compute_passing(upper) - lower_passing)
        rows.append(row)
    return rows


def _summarize_sieves(curves: dict[str, PassingCurve], sieves: list[float]) -> list[dict[str, float]]:
    """Return the percentage that passes each sieve above the fines. Without sieves, powers of two are used."""
    mass_curve = curves["mass"]
    if not sieves:
        first_exponent, last_exponent = np.ceil(np.log2(mass_curve.sizes[[0, -1]] * _CURVE_END_FACTOR))
        sieves = np.exp2(np.arange(first_exponent, last_exponent + 1)).tolist()
    rows = []
    for size in sieves:
        if size >= mass_curve.max_fines_size:
            row = {f"{basis}_percent": 100 * curve.compute_passing(size) for basis, curve in curves.items()}
            rows.append({"size": size} | row)
    return rows


def _sample_curves(curves: dict[str, PassingCurve]) -> dict[str, list[float]]:
    """Return log-spaced sizes, and the percentage that passes them for each basis."""
    mass_curve = curves["mass"]
    min_size = mass_curve.max_fines_size or mass_curve.sizes[0]
    max_size = max(mass_curve.sizes[-1], mass_curve.max_fines_size) * _CURVE_END_FACTOR
    sizes = np.geomspace(min_size, max_size, _CURVE_POINT_COUNT)
    samples = {"size": sizes.tolist()}
    for basis in BASES:
        samples[basis] = (100 * curves[basis].compute_passing(sizes)).tolist()
    return samples


def _summarize_window(mass_curve: PassingCurve, lower: float, upper: float) -> dict[str, float | None]:
    mass_percent = None
    if lower >= mass_curve.max_fines_size:
        mass_percent = 100 * (mass_curve.compute_passing(upper) - mass_curve.compute_passing(lower))
    return {"from": lower, "to": upper, "mass_percent": mass_percent}


def _describe_foreign_object(lump: MeasuredLump, unit: str) -> dict[str, Any]:
    return {
        "source": lump.source,
        "class": lump.class_name,
        "score": lump.score,
        f"x_{unit}": lump.shape.x,
        f"y_{unit}": lump.shape.y,
        f"length_{unit}": lump.shape.feret_max,
    }


def _collect_warnings(batch: Batch, has_fines: bool, requested_sizes: list[float]) -> list[str]:
    unit = batch.calibration.unit
    complete_count = len(batch.complete_lumps)
    min_size = batch.corrected_min_resolved_size
    warnings = []
    if unit == "px":
        warnings.append("There is no calibration, so sizes are in pixels: give --mm-per-pixel or --camera.")
    if complete_count < _MIN_RELIABLE_LUMP_COUNT:
        warnings.append(f"Only {complete_count} complete lumps were measured, so the sampling error is large.")
    unresolved_sizes = sorted({size for size in requested_sizes if size < min_size})
    if unresolved_sizes:
        size_list = ", ".join(f"{size:g}" for size in unresolved_sizes)
        consequence = "not given" if has_fines else "too low"
        warnings.append(
            f"The resolution limit is {min_size:.3g} {unit}, so the percentages passing {size_list} {unit} are "
            f"{consequence}."
        )
    return warnings + _describe_unknown_classes(batch) + _describe_assumed_densities(batch)


def _describe_assumed_densities(batch: Batch) -> list[str]:
    """Warn of the classes whose masses are computed with the density of rock, although they may be coal."""
    mass_model = batch.mass_model
    class_names = sorted({lump.class_name for lump in batch.lumps})
    names = [
        name for name in class_names if not (mass_model.has_density(name) or is_gangue(name, batch.gangue_classes))
    ]
    if not names or batch.calibration.unit != "mm":
        return []
    return [
        f"The masses of {', '.join(names)} assume the density of rock, {mass_model.default_density:g} t/m3. "
        f"For coal, pass --density {names[0]}={DEFAULT_DENSITIES[COAL]:g}."
    ]


def _describe_unknown_classes(batch: Batch) -> list[str]:
    """Warn of the classes that occur beside coal, if nothing tells whether they are gangue."""
    class_names = sorted({lump.class_name for lump in batch.lumps})
    unknown_names = [name for name in class_names if not is_coal(name) and not is_gangue(name)]
    if batch.gangue_classes or not unknown_names or not any(map(is_coal, class_names)):
        return []
    return [f"Not counted as gangue: {', '.join(unknown_names)}. Pass --gangue-class NAME for each class that is."]


def _to_percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
