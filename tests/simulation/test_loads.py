import numpy as np
import pytest

from coal_d2.belt.sizing.curves import PassingCurve, fit_rosin_rammler
from coal_d2.simulation.loads import Load


def test_sizes_follow_the_requested_rosin_rammler_distribution():
    sizes = Load(size=50, uniformity=2.5, coverage=1).sample_sizes(np.random.default_rng(0), area=2e7)
    fit = fit_rosin_rammler(PassingCurve(sizes, sizes**3))
    assert fit["xc"] == pytest.approx(50, rel=0.06)
    assert fit["n"] == pytest.approx(2.5, rel=0.06)
