import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.tracking.picking import FrameGeometry, find_pick_point
from coal_d2.structures.masks import crop_mask

LUMPS = make_box_lumps([(10, 10, 30, 30), (42, 15, 60, 25), (60, 15, 70, 25)])


def test_pick_point_lies_on_concave_lump():
    rows, columns = np.indices((400, 400))
    radius = np.hypot(columns - 200, rows - 200)
    crescent = (radius > 100) & (radius < 140) & (columns < 260)
    x, y = find_pick_point(crop_mask(crescent))
    assert 117 < np.hypot(x - 200, y - 200) < 123


@pytest.mark.parametrize(("index", "expected"), [(0, 24), (1, 0)])
def test_clearance_is_gap_to_nearest_lump(index, expected):
    assert FrameGeometry(LUMPS, Calibration.from_scale(2)).compute_clearance(index) == pytest.approx(expected)


def test_single_lump_has_no_clearance():
    assert FrameGeometry(LUMPS[0], Calibration()).compute_clearance(0) is None
