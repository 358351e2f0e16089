import numpy as np
import pytest

from coal_d2.structures.masks import CroppedMask
from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, LOAD, UNKNOWN, SurfaceMap


def test_uncertain_cells_are_labeled_unknown_or_load():
    surface = SurfaceMap(load=np.array([[0, 0.5, 1, 1, 1]]), fine=np.array([[1, 1, 1, 0, 0.5]]))
    assert surface.to_labels(0.9).tolist() == [[EMPTY_BELT, UNKNOWN, FINES, COARSE, LOAD]]


@pytest.mark.parametrize(
    ("boundary_load", "interior_load", "fine", "expected"),
    [(1, 1, 0, 1), (1, 0, 0, 1), (0, 1, 0, 0), (1, 1, 0.75, 0.25)],
)
def test_coarse_fraction_uses_load_on_boundary_only(boundary_load, interior_load, fine, expected):
    load = np.full((20, 20), boundary_load, np.float32)
    load[4:16, 4:16] = interior_load
    surface = SurfaceMap(load, np.full_like(load, fine))
    crop = CroppedMask(0, 0, np.ones((160, 160), bool))
    assert surface.compute_coarse_fraction(crop, (160, 160)) == pytest.approx(expected)
