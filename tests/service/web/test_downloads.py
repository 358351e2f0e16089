import csv
import io

import pytest
from service_helpers import SPECIAL_NAME, SPECIAL_NAME_QUERY


@pytest.mark.parametrize("file_name", ["trend.csv", "shifts.csv", "alarms.csv"])
def test_csv_escapes_a_camera_name_that_starts_a_formula(api, file_name):
    text = api.request(f"/api/{file_name}?{SPECIAL_NAME_QUERY}").content.decode()
    first_row = next(csv.DictReader(io.StringIO(text)))
    assert first_row["camera"] == f"'{SPECIAL_NAME}"


def test_report_escapes_the_camera_name_and_lists_alarms(api):
    report = api.request(f"/api/report.html?{SPECIAL_NAME_QUERY}").content.decode()
    assert "&lt;img src=x" in report
    assert "<img src=x" not in report
    assert "Oversize lump" in report
