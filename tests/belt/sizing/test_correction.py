import numpy as np
import pytest
from helpers import read_json_file

from coal_d2 import CoalError
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.curves import PassingCurve
from coal_d2.belt.sizing.sieve import SieveAnalysis


def fit_power_law(factor, exponent):
    """Fit a correction to sieves whose sizes follow this power law of the camera's sizes."""
    curve = PassingCurve(np.linspace(10, 90, 500), np.ones(500))
    fractions = np.array([0.2, 0.5, 0.8])
    return Correction.fit(curve, SieveAnalysis(factor * curve.compute_quantile(fractions) ** exponent, fractions))


def test_fitted_correction_survives_a_file_round_trip(tmp_path):
    fit_power_law(0.6, 1.1).write(tmp_path / "correction.json")
    assert Correction.read(tmp_path / "correction.json")(50) == pytest.approx(0.6 * 50**1.1)


def test_file_keys_are_stable(tmp_path):
    Correction(0.8, 1.1).write(tmp_path / "correction.json")
    assert read_json_file(tmp_path / "correction.json") == {"format_version": 1, "factor": 0.8, "exponent": 1.1}


@pytest.mark.parametrize(("factor", "exponent"), [(0.02, 1), (25.4, 1), (1e-6, 4.5)])
def test_implausible_fit_is_rejected(factor, exponent):
    with pytest.raises(CoalError, match="implausible"):
        fit_power_law(factor, exponent)
