from dataclasses import replace

import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.structures.surface import SurfaceMap


@pytest.fixture
def make_lumps_on_fines():
    """A factory of lumps on a bed of fines that covers the left `loaded_fraction` of the image.

    The image has 4000 x 4000 pixels, so the border correction is negligible.
    """

    def make(boxes, loaded_fraction=1.0):
        load = np.zeros((500, 500), np.float32)
        load[:, : round(500 * loaded_fraction)] = 1
        surface = SurfaceMap(load, np.ones_like(load))
        return replace(make_box_lumps(boxes, size=(4000, 4000)), ground=surface)

    return make
