"""Passing curves, their percentiles, and the Rosin-Rammler and Swebrec distributions that are fitted to them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

INTERVAL_PERCENTILES = (2.5, 97.5)  # the bounds of a 95% interval
_BOOTSTRAP_SAMPLE_COUNT = 200
_MIN_LUMPS_FOR_FIT = 10
_MIN_SIZE_RATIO_FOR_FIT = 1.05
_FIT_FRACTIONS = np.linspace(0.02, 0.98, 49)  # of the resolved weight, at which the residuals are computed
_CHARACTERISTIC_FRACTION = 0.632  # 1 - 1/e, which passes the Rosin-Rammler size xc


class PassingCurve:
    """The cumulative distribution of a weight (mass, area or count) over size.

    Args:
        sizes: (N,) sizes of the lumps, with N >= 1.
        weights: (N,) weights of the lumps.
        fines_weight: the weight of the material that is too fine to segment.
        max_fines_size: an upper bound on the size of that material. It is stored as 0 if there are no fines.
    """

    def __init__(
        self, sizes: np.ndarray, weights: np.ndarray, fines_weight: float = 0.0, max_fines_size: float = 0.0
    ) -> None:
        order = np.argsort(sizes, kind="stable")
        self.sizes = sizes[order]
        self.weights = weights[order]
        self.fines_weight = fines_weight
        self.max_fines_size = max_fines_size if fines_weight else 0.0
        self.total_weight = fines_weight + self.weights.sum()
        cumulative_weights = np.concatenate([[0], self.weights.cumsum()])
        self._cumulative_fractions = (fines_weight + cumulative_weights) / self.total_weight

    @property
    def unresolved_fraction(self) -> float:
        """The fraction of the weight that is smaller than `max_fines_size`."""
        return float(self.compute_passing(self.max_fines_size))

    def compute_passing(self, size: Any) -> Any:
        """Return the fraction of the weight that is strictly smaller than `size`, a scalar or an array.

        For a size below `max_fines_size`, the result is only an upper bound.
        """
        return self._cumulative_fractions[np.searchsorted(self.sizes, size)]

    def compute_quantile(self, fraction: Any) -> Any:
        """Return the size that `fraction` of the weight passes, for a scalar or an array. D50 is the quantile 0.5.

        The curve is interpolated through the midpoint of each lump's step. For a fraction that lies within the fines,
        the result is `max_fines_size`, which is only an upper bound.
        """
        step_midpoints = (self._cumulative_fractions[1:] + self._cumulative_fractions[:-1]) / 2
        sizes = np.maximum(np.interp(fraction, step_midpoints, self.sizes), self.max_fines_size)
        is_unresolved = np.less(fraction, self.unresolved_fraction)
        return np.where(is_unresolved, self.max_fines_size, sizes)[()]  # [()] unwraps a 0-d array

    def map_sizes(self, transform: Callable[[Any], Any]) -> "PassingCurve":
        """Return a curve with `transform` applied to every size."""
        return PassingCurve(transform(self.sizes), self.weights, self.fines_weight, transform(self.max_fines_size))

    def compute_confidence_intervals(self, fractions: Sequence[float]) -> np.ndarray:
        """Return the 95% bootstrap interval of each quantile, with shape (len(fractions), 2)."""
        rng = np.random.default_rng(0)
        lump_count = len(self.sizes)
        estimates = []
        for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
            draw_counts = np.bincount(rng.integers(lump_count, size=lump_count), minlength=lump_count)
            is_drawn = draw_counts > 0
            weights = (self.weights * draw_counts)[is_drawn]
            resampled = PassingCurve(self.sizes[is_drawn], weights, self.fines_weight, self.max_fines_size)
            estimates.append(resampled.compute_quantile(fractions))
        return np.percentile(estimates, INTERVAL_PERCENTILES, axis=0).T


def evaluate_rosin_rammler(size: Any, xc: float, n: float) -> Any:
    """Return the passing fraction of a Rosin-Rammler distribution with characteristic size `xc` and uniformity `n`."""
    return 1 - np.exp(-((size / xc) ** n))


def evaluate_swebrec(size: Any, xmax: float, x50: float, b: float) -> Any:
    """Return the passing fraction of a Swebrec distribution with top size `xmax`, median `x50` and undulation `b`."""
    return 1 / (1 + (np.log(xmax / np.minimum(size, xmax)) / np.log(xmax / x50)) ** b)


def fit_rosin_rammler(curve: PassingCurve, min_size: float = 0) -> dict[str, float] | None:
    """Return the fitted `xc`, `n` and `rms_error`, or None if the lumps are too few or all of one size.

    Args:
        curve: the measured distribution.
        min_size: the size below which `curve` is truncated. The result describes the distribution before truncation.
    """

    def evaluate_truncated(size: np.ndarray, xc: float, n: float) -> np.ndarray:
        return 1 - np.exp((min_size / xc) ** n - (np.maximum(size, min_size) / xc) ** n)

    initial_xc = float(curve.compute_quantile(_CHARACTERISTIC_FRACTION))
    xc_bounds = (initial_xc / 100, initial_xc * 10)
    n_bounds = (0.2, 40)
    result = _fit_distribution(curve, evaluate_truncated, [initial_xc, 2], [xc_bounds, n_bounds])
    if result is None:
        return None
    (xc, n), rms_error = result
    return {"xc": xc, "n": n, "rms_error": rms_error}


def fit_swebrec(curve: PassingCurve) -> dict[str, float] | None:
    """Return the fitted `xmax`, `x50`, `b` and `rms_error`, or None if the lumps are too few or all of one size."""

    # Fitting the ratio xmax / x50 lets a bound keep xmax above x50.
    def evaluate_with_ratio(size: np.ndarray, ratio: float, x50: float, b: float) -> np.ndarray:
        return evaluate_swebrec(size, ratio * x50, x50, b)

    initial_x50 = float(curve.compute_quantile(0.5))
    ratio_bounds = (1.001, 1000)
    x50_bounds = (initial_x50 / 100, initial_x50 * 10)
    b_bounds = (0.2, 30)
    result = _fit_distribution(curve, evaluate_with_ratio, [2, initial_x50, 2], [ratio_bounds, x50_bounds, b_bounds])
    if result is None:
        return None
    (ratio, x50, b), rms_error = result
    return {"xmax": ratio * x50, "x50": x50, "b": b, "rms_error": rms_error}


def _fit_distribution(
    curve: PassingCurve,
    distribution: Callable[..., Any],
    initial_parameters: list[float],
    bounds: list[tuple[float, float]],
) -> tuple[list[float], float] | None:
    """Return the least-squares parameters and the RMS error, or None if the lumps are too few or all of one size."""
    from scipy.optimize import least_squares  # slow to import

    fractions = curve.unresolved_fraction + (1 - curve.unresolved_fraction) * _FIT_FRACTIONS
    sizes = curve.compute_quantile(fractions)
    if len(curve.sizes) < _MIN_LUMPS_FOR_FIT or sizes[-1] < _MIN_SIZE_RATIO_FOR_FIT * sizes[0]:
        return None
    lower_bounds, upper_bounds = zip(*bounds)
    result = least_squares(
        lambda parameters: distribution(sizes, *parameters) - fractions,
        initial_parameters,
        bounds=(lower_bounds, upper_bounds),
        x_scale=initial_parameters,
    )
    return result.x.tolist(), float(np.sqrt(np.mean(result.fun**2)))
