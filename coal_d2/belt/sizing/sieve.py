"""A laboratory's sieve analysis as a passing curve."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coal_d2.belt.sizing.sieve_table import MIN_SIEVE_COUNT, PAN, ResultColumn, read_result_columns
from coal_d2.utils.errors import CoalError

_PERCENT_HEADER = re.compile(r"%|percent|pct")
_MASS_HEADER = re.compile(r"\b(k?g|gm|grams?|lbs?|oz)\b|mass|weight|\bwt\b|质量")
# These tolerances allow for the rounding of the values in the file.
_MAX_COLUMN_DIFFERENCE = 0.02  # between the passing fractions that two columns imply
_MAX_RETAINED_PERCENT = 102
_PERCENT_SUM_TOLERANCE = 0.5
_FRACTION_TOLERANCE = 0.005
_EPSILON = 1e-9


@dataclass(frozen=True)
class SieveAnalysis:
    """A passing curve by mass, at the apertures of a stack of sieves.

    Attributes:
        sizes: (N,) apertures in millimeters, in ascending order.
        passing: (N,) the fraction of the mass that passes each aperture.
    """

    sizes: np.ndarray
    passing: np.ndarray

    def to_json(self) -> dict[str, list[float]]:
        """Return the curve under its keys in summary.json, in percent."""
        return {"size": self.sizes.tolist(), "passing": (100 * self.passing).tolist()}


def read_sieve_analysis(path: Path) -> SieveAnalysis:
    """Read a CSV or .xlsx file with a column of apertures and one or more columns of results, which must agree.

    docs/measurement.md describes the layouts that are supported.
    """
    columns = _select_net_columns(read_result_columns(path))
    if not columns:
        raise CoalError(f"{path}: no column of passing or retained material; see docs/measurement.md")

    analyses = []
    errors = []
    passing_first = sorted(columns, key=lambda column: column.kind != "passing")
    for column in passing_first:
        try:
            analyses.append((column.header, _convert_column(path, column)))
        except CoalError as error:
            errors.append(error)
    if not analyses:
        raise errors[0]

    reference_header, reference = analyses[0]
    for header, analysis in analyses[1:]:
        if np.abs(analysis.passing - reference.passing).max() > _MAX_COLUMN_DIFFERENCE:
            raise CoalError(
                f"{path}: the columns '{reference_header}' and '{header}' disagree; keep one sample in a file"
            )
    return reference


def _select_net_columns(columns: list[ResultColumn]) -> list[ResultColumn]:
    """Return the columns other than tare and gross mass or, if there are no others, the difference of those two."""
    net_columns = [column for column in columns if column.kind not in ("tare", "gross")]
    values_by_kind = {column.kind: column.values for column in columns}
    if net_columns or not {"tare", "gross"} <= values_by_kind.keys():
        return net_columns
    tares = values_by_kind["tare"]
    net_masses = {aperture: gross - tares[aperture] for aperture, gross in values_by_kind["gross"].items()}
    return [ResultColumn("net weight", "retained", net_masses)]


def _convert_column(path: Path, column: ResultColumn) -> SieveAnalysis:
    sizes = np.array(sorted(column.values))
    values = np.array([column.values[size] for size in sizes])
    is_sieve = sizes != PAN
    if is_sieve.sum() < MIN_SIEVE_COUNT or not values.any():
        raise CoalError(f"{path}: results for at least {MIN_SIEVE_COUNT} sieves are required")

    if column.kind == "retained":
        passing = _convert_retained(path, column, values)
    else:
        # A cumulative column that increases with size is summed from the finest sieve up, so it is the passing mass.
        is_passing = column.kind == "passing" or values[-1] > values[is_sieve][0]
        fractions = values / _find_cumulative_total(path, column, values, is_passing)
        passing = fractions if is_passing else 1 - fractions

    passing = passing[is_sieve]
    is_decreasing = (np.diff(passing) < -_EPSILON).any()
    if is_decreasing or passing.min() < -_FRACTION_TOLERANCE or passing.max() > 1 + _FRACTION_TOLERANCE:
        raise CoalError(
            f"{path}: the passing percentage must increase with size and stay within 100%; check whether the column "
            "is cumulative, and whether the sizes are mesh numbers"
        )
    return SieveAnalysis(sizes[is_sieve], passing.clip(0, 1))


def _convert_retained(path: Path, column: ResultColumn, values: np.ndarray) -> np.ndarray:
    """Return the passing fractions for the amounts that are retained on each sieve, in ascending order of size."""
    is_percent = bool(_PERCENT_HEADER.search(column.header))
    if PAN in column.values:
        total = values.sum()
    elif column.total:
        total = column.total
    elif is_percent:
        total = 100
    elif abs(values.sum() - 100) <= _PERCENT_SUM_TOLERANCE:
        total = values.sum()
    else:
        raise _make_missing_pan_error(path)
    if is_percent and values.sum() > _MAX_RETAINED_PERCENT:
        raise CoalError(f"{path}: '{column.header}' sums to over 100%; if it is cumulative, say so in its header")
    if not total:
        raise _make_missing_pan_error(path)
    cumulative_retained = values[::-1].cumsum()[::-1]
    return 1 - cumulative_retained / total


def _find_cumulative_total(path: Path, column: ResultColumn, values: np.ndarray, is_passing: bool) -> float:
    """Return the value that represents the entire sample in a passing or cumulative retained column."""
    is_mass = _MASS_HEADER.search(column.header) and not _PERCENT_HEADER.search(column.header)
    if not is_mass:
        return 1 if values.max() <= 1 else 100
    if is_passing:
        if not column.total:
            raise CoalError(f"{path}: '{column.header}' has no total; write it in %, or add a row of totals")
        return column.total
    total = column.values.get(PAN, column.total)
    if not total:
        raise _make_missing_pan_error(path)
    return total


def _make_missing_pan_error(path: Path) -> CoalError:
    return CoalError(f"{path}: no row for the material that passed the finest sieve; add one with the size 'pan'")
