import cv2
import numpy as np
import pytest
from disc_belt import LARGE_DISC_DIAMETER
from service_helpers import SPECIAL_NAME


def test_working_camera_measures_size_and_speed(api):
    values = api.get_camera(0)
    assert (values["name"], values["state"]) == (SPECIAL_NAME, "ok")
    assert values["quality"]["d50_mm"] == "good"
    assert 30 < values["d50_mm"] < 46
    assert values["speed_m_s"] == pytest.approx(0.24, rel=0.05)


def test_unreachable_camera_is_lost_and_has_bad_values(api):
    values = api.get_camera(1)
    assert values["state"] == "lost"
    assert values["d50_mm"] is None
    assert values["quality"]["d50_mm"] == "bad"
    assert values["lumps"] == 0


def test_alarm_snapshot_highlights_the_oversize_lump(api):
    jpeg = api.request(f"/api/alarms/{api.get_oversize_alarm()['id']}/picture.jpg").content
    blue, green, red = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(red - blue > 100)
    assert np.ptp(columns) == pytest.approx(LARGE_DISC_DIAMETER, abs=8)
    assert green[int(rows.mean()), int(columns.mean())] > 200  # only the large disc is this bright


def test_unreachable_camera_has_the_cause_in_its_message(api):
    api.wait_for_camera(lambda values: "Connection refused" in values["message"], "the cause", index=1)
