import warnings

import numpy as np
import pytest

from coal_d2.belt.sizing.comparison import ComparedSample
from coal_d2.visualization import plots


def test_passing_plot_marks_the_resolved_percentiles(monkeypatch):
    monkeypatch.setattr(plots, "render_figure", lambda figure: figure)
    summary = {"unit": "mm", "passing": {"size": [16, 90], "mass": [60, 100]}, "d50_mm": None, "d80_mm": 42.0}
    (axes,) = plots.plot_passing_curves(summary).axes
    assert [(text.get_text(), text.xy) for text in axes.texts] == [("D80 = 42.0 mm", (42, 80))]


@pytest.mark.parametrize("name", ["煤样 1", r"$\x$", "caf\udce9"])
def test_any_sample_name_is_rendered_without_a_missing_glyph(name):
    sample = ComparedSample(name, 2, np.array([10, 20]), np.array([0, 100]), {}, None)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert plots.plot_compared_samples([sample], "mm").startswith(b"\x89PNG")
