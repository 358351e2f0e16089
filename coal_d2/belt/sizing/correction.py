"""The correction from camera sizes to a laboratory's sieve sizes, and its file format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.belt.sizing.curves import PassingCurve
from coal_d2.belt.sizing.sieve import SieveAnalysis
from coal_d2.io.files import read_json, validate_format_version, write_json
from coal_d2.utils.errors import CoalError

FORMAT_VERSION = 1
# A top view is biased by tens of percent. A fit beyond these limits or their reciprocals indicates wrong input.
_MAX_SIZE_RATIO = 3
_MAX_EXPONENT = 3
_TAIL_FRACTION = 0.03  # sieves that are this close to either end of the resolved curve are not fitted
_MIN_LOG_SIZE_RANGE = 0.05  # over a narrower range of sizes, the exponent is undetermined


@dataclass(frozen=True)
class Correction:
    """The power law `sieve size = factor * camera size ** exponent`, in millimeters. The default is the identity."""

    factor: float = 1.0
    exponent: float = 1.0

    def __call__(self, size: Any) -> Any:
        return self.factor * size**self.exponent

    @classmethod
    def fit(cls, curve: PassingCurve, sieve_analysis: SieveAnalysis) -> "Correction":
        """Fit the law to the pairs of sizes at which both curves have the same passing fraction.

        Args:
            curve: the camera's uncorrected curve by mass.
            sieve_analysis: the laboratory's curve of the same material.
        """
        min_passing = _TAIL_FRACTION + curve.unresolved_fraction  # the camera measures no size within the fines
        max_passing = 1 - _TAIL_FRACTION
        is_usable = (sieve_analysis.passing > min_passing) & (sieve_analysis.passing < max_passing)
        if is_usable.sum() < 2:
            raise CoalError(
                f"--sieve: a correction needs two sieves that pass between {min_passing:.0%} and {max_passing:.0%}"
            )
        log_camera_sizes = np.log(curve.compute_quantile(sieve_analysis.passing[is_usable]))
        log_sieve_sizes = np.log(sieve_analysis.sizes[is_usable])
        exponent = 1.0
        if np.ptp(log_camera_sizes) > _MIN_LOG_SIZE_RANGE:
            exponent = float(np.polyfit(log_camera_sizes, log_sieve_sizes, 1)[0])
        size_ratio = float(np.exp(np.mean(log_sieve_sizes - log_camera_sizes)))
        if not (1 / _MAX_SIZE_RATIO < size_ratio < _MAX_SIZE_RATIO and 1 / _MAX_EXPONENT < exponent < _MAX_EXPONENT):
            raise CoalError(
                f"--sieve: the fit is implausible: the sieve sizes are {size_ratio:.2g} times the camera's, with an "
                f"exponent of {exponent:.2g}. Check the scale, the file's units, and that it describes this material"
            )
        factor = float(np.exp(np.mean(log_sieve_sizes - exponent * log_camera_sizes)))
        return cls(factor, exponent)

    @classmethod
    def read(cls, path: Path) -> "Correction":
        content = read_json(path)
        format_error = CoalError(f"{path}: not a correction.json from `coal-d2 measure --sieve`")
        try:
            validate_format_version(path, content["format_version"], FORMAT_VERSION)
            factor = float(content["factor"])
            exponent = float(content["exponent"])
        except (KeyError, TypeError, ValueError):
            raise format_error from None
        if not (0 < factor < np.inf and 0 < exponent < np.inf):
            raise format_error
        return cls(factor, exponent)

    def to_json(self) -> dict[str, float]:
        """Return the parameters under their keys in correction.json and summary.json."""
        return {"factor": self.factor, "exponent": self.exponent}

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION} | self.to_json(), indent=1)
