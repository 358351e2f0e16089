import numpy as np
import pytest

from coal_d2.belt.sizing.curves import PassingCurve, fit_rosin_rammler, fit_swebrec

UNIFORM_SAMPLES = np.random.default_rng(0).random(4000)
ROSIN_RAMMLER_SIZES = 40 * (-np.log(UNIFORM_SAMPLES)) ** (1 / 1.5)  # xc = 40, n = 1.5
SWEBREC_SIZES = 120 / 3 ** ((1 / UNIFORM_SAMPLES - 1) ** (1 / 2.5))  # xmax = 120, x50 = 40, b = 2.5


def make_curve(sizes):
    return PassingCurve(sizes, np.ones_like(sizes))


def test_rosin_rammler_fit_recovers_the_parameters():
    fit = fit_rosin_rammler(make_curve(ROSIN_RAMMLER_SIZES))
    assert [fit["xc"], fit["n"]] == pytest.approx([40, 1.5], rel=0.04)


def test_rosin_rammler_fit_recovers_the_parameters_of_a_truncated_sample():
    fit = fit_rosin_rammler(make_curve(ROSIN_RAMMLER_SIZES[ROSIN_RAMMLER_SIZES > 15]), min_size=15)
    assert [fit["xc"], fit["n"]] == pytest.approx([40, 1.5], rel=0.08)


def test_swebrec_fit_recovers_the_parameters():
    fit = fit_swebrec(make_curve(SWEBREC_SIZES))
    assert [fit["xmax"], fit["x50"], fit["b"]] == pytest.approx([120, 40, 2.5], rel=0.06)


def test_bootstrap_interval_is_narrow_and_contains_the_true_median():
    ((lower, upper),) = make_curve(ROSIN_RAMMLER_SIZES).compute_confidence_intervals([0.5])
    true_median = 40 * np.log(2) ** (1 / 1.5)
    assert lower < true_median < upper
    assert upper < 1.1 * lower
