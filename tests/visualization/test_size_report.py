import csv
import json
import os
import re
import shutil
import subprocess

import pytest
from helpers import read_json_file

from coal_d2.workflows.measure import measure_sizes

# Special in a spreadsheet, in HTML, in matplotlib's math text and in Jinja.
CLASS_NAME = "=1+1<img src=x onerror=\"document.title='owned'\">$\\煤{{7*7}}"


@pytest.fixture(scope="module")
def report_directory(belt_data, tmp_path_factory):
    data = shutil.copytree(belt_data, tmp_path_factory.mktemp("report") / "data")
    for path in data.glob("[!.]*.json"):
        coco = read_json_file(path)
        coco["categories"][0]["name"] = CLASS_NAME
        path.write_text(json.dumps(coco))
    (data / "lab.csv").write_text("size,passing\n25,15\n35,50\n45,85\n")
    output_directory = data.parent / "output"
    measure_sizes(
        data,
        output_directory=output_directory,
        from_labels=True,
        mm_per_pixel=1,
        window=(20, 40),
        oversize=50,
        sieve=data / "lab.csv",
    )
    return output_directory


def test_class_names_are_escaped_in_the_lump_table(report_directory):
    rows = list(csv.DictReader((report_directory / "lumps.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {row["class"] for row in rows} == {f"'{CLASS_NAME}", "gangue"}
    assert len(rows) == read_json_file(report_directory / "summary.json")["count"]


def test_page_embeds_all_of_its_images(report_directory):
    page = (report_directory / "report.html").read_text(encoding="utf-8")
    assert page.count('src="') == 2 + 14  # the plots, and every image
    assert page.count('src="data:image/') == 2 + 14
    assert "<img src=x" not in page


def test_page_states_the_date_source_scale_and_density(report_directory):
    page = (report_directory / "report.html").read_text(encoding="utf-8")
    fields = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC[+-]\d\d:\d\d", fields["Date"])
    assert fields["Source"] == str(report_directory.parent / "data")
    assert fields["Scale"] == "1 mm per pixel at 256x192"
    assert fields["Density"].endswith("2.3 t/m³ (assumed), gangue 2.3 t/m³")


def test_browser_shows_class_names_as_text(report_directory, tmp_path):
    browser = shutil.which("chromium")
    if browser is None:
        pytest.skip("Chromium is not installed")
    command = [
        browser,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command.append((report_directory / "report.html").as_uri())
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    d50 = read_json_file(report_directory / "summary.json")["d50_mm"]
    assert "<title>Size report</title>" in dom
    assert "=1+1&lt;img" in dom
    assert "{{7*7}}" in dom
    assert f"{d50:.1f} mm" in dom
