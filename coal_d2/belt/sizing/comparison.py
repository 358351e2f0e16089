"""The results of earlier `measure` runs, to compare with the current one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.belt.sizing.summary import DEFAULT_PERCENTILES, SUMMARY_FILE, format_percentile
from coal_d2.io.files import read_json
from coal_d2.utils.errors import CoalError


@dataclass(frozen=True)
class ComparedSample:
    """The main results of one run.

    Attributes:
        sizes, passing: (N,) the passing curve by mass, in percent.
        percentile_fields: D10, D50 and D80 under their keys in summary.json.
    """

    name: str
    lump_count: int
    sizes: np.ndarray
    passing: np.ndarray
    percentile_fields: dict[str, float | None]
    gangue_percent: float | None

    @classmethod
    def from_summary(cls, name: str, summary: Mapping[str, Any]) -> "ComparedSample":
        """Extract the results from the content of a summary.json that has a passing curve."""
        percentile_fields = {}
        for percentile_name in map(format_percentile, DEFAULT_PERCENTILES):
            for key in (f"{percentile_name}_{summary['unit']}", f"{percentile_name}_under_{summary['unit']}"):
                percentile_fields[key] = None if summary[key] is None else float(summary[key])
        sizes, passing = np.array([summary["passing"]["size"], summary["passing"]["mass"]], float)
        gangue_percent = float(summary["gangue_percent"]["mass"]) if summary["gangue_percent"] else None
        return cls(name, int(summary["count"]), sizes, passing, percentile_fields, gangue_percent)


def read_compared_samples(paths: Sequence[Path], unit: str) -> list[ComparedSample]:
    """Read earlier results. Each is named after its directory, or by its path if two would have the same name.

    Args:
        paths: output directories of `measure`, or their summary.json files.
        unit: the unit of the current run, which they must have too.
    """
    files = list(dict.fromkeys(path / SUMMARY_FILE if path.is_dir() else path for path in paths))
    names = [file.resolve().parent.name if file.name == SUMMARY_FILE else file.stem for file in files]
    if len(set(names)) < len(names):
        names = [str(file.parent if file.name == SUMMARY_FILE else file) for file in files]
    return [_read_sample(file, name, unit) for file, name in zip(files, names)]


def _read_sample(path: Path, name: str, unit: str) -> ComparedSample:
    format_error = CoalError(f"--compare {path}: not a result of `coal-d2 measure`; pass that run's output directory")
    if not path.is_file():
        raise format_error
    summary = read_json(path)
    try:
        if summary["unit"] != unit:
            raise CoalError(
                f"--compare {path}: its sizes are in {summary['unit']}, and this run's in {unit}; give both a scale"
            )
        if not summary["count_whole"]:
            raise CoalError(f"--compare {path}: it has no complete lump, and so no passing curve; leave it out")
        return ComparedSample.from_summary(name, summary)
    except (KeyError, TypeError, ValueError):
        raise format_error from None
