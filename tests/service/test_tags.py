import re
from typing import get_args

from helpers import ROOT

from coal_d2.belt.tracking.health import CameraState
from coal_d2.service.tags import STATE_MESSAGES, STATES


def test_state_codes_match_the_documentation():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \|", (ROOT / "docs/service.md").read_text(), re.MULTILINE)
    assert rows == [(state, str(code)) for code, state in enumerate(STATES)]


def test_every_camera_state_has_a_code_and_a_message():
    assert set(get_args(CameraState)) <= set(STATES)
    assert set(STATE_MESSAGES) == set(STATES)
