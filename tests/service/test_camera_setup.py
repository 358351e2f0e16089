import json

import pytest
from service_helpers import make_plant

from coal_d2.service.camera_setup import CalibrationOverride

OVERRIDE = {"width": 320, "height": 240, "outline": [[0, 0], [99, 0], [99, 99]], "mm_per_pixel": 2}


@pytest.fixture
def data_directory(tmp_path):
    """A data directory with OVERRIDE saved over a configured scale of 1 mm per pixel."""
    plant = make_plant(tmp_path, mm_per_pixel=1)
    plant.set_calibration_override("a", CalibrationOverride(**OVERRIDE))
    plant.stop()
    return tmp_path


@pytest.mark.parametrize(("configured_scale", "expected_scale"), [(1, 2), (3, 3)])
def test_override_persists_until_the_configured_scale_changes(data_directory, configured_scale, expected_scale):
    camera = make_plant(data_directory, mm_per_pixel=configured_scale).cameras["a"]
    assert camera.setup.calibration.homography[0, 0] == expected_scale


def test_override_is_stored_in_the_version_1_format(data_directory):
    setting = json.loads(make_plant(data_directory).store.get_setting("a", "drawing"))
    assert setting == {"drawing": OVERRIDE, "over": [[[1, 0, 0], [0, 1, 0], [0, 0, 1]], None]}
