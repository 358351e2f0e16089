import csv
import json
import shutil

import cv2
import numpy as np
import openpyxl
import pytest
from helpers import read_json_file

from coal_d2 import CoalError
from coal_d2.simulation.simulator import Simulation
from coal_d2.workflows.measure import measure_sizes


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sizes")


@pytest.fixture(scope="module")
def label_result(belt_data, output_directory):
    return measure_sizes(str(belt_data), from_labels=True, mm_per_pixel=1, output_directory=str(output_directory))


@pytest.fixture(scope="module")
def fine_load_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("fines") / "belt.png"
    image, _ = Simulation("run-of-mine", 480, 320, size_mm=12).render_image(0)
    cv2.imwrite(str(path), image)
    return path


def test_summary_equals_the_summary_file(label_result, output_directory):
    assert label_result.summary == read_json_file(output_directory / "summary.json")


def test_lump_table_equals_the_csv_file(label_result, output_directory):
    rows = list(csv.DictReader((output_directory / "lumps.csv").read_text().splitlines()))
    assert list(label_result.lumps) == list(rows[0])
    assert label_result.lumps["mass_g"] == pytest.approx([float(row["mass_g"]) for row in rows], rel=1e-5)


@pytest.mark.parametrize("name", ["passing", "histogram"])
def test_plots_implement_the_jupyter_display_protocol(name, label_result):
    png = label_result.plots[name]._repr_png_()
    assert cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR).shape == (480, 768, 3)


def test_no_file_is_written_without_an_output_directory(label_result, belt_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = measure_sizes([belt_data], from_labels=True, mm_per_pixel=1)
    assert result.summary == label_result.summary
    assert not list(tmp_path.iterdir())


def test_density_scales_the_masses(label_result, belt_data):
    result = measure_sizes(belt_data, from_labels=True, mm_per_pixel=1, density={"coal": 2.8, "gangue": 4.6})
    assert sum(result.lumps["mass_g"]) == pytest.approx(2 * sum(label_result.lumps["mass_g"]))


def test_fitted_correction_maps_sizes_to_the_sieve_analysis(belt_data, tmp_path):
    (tmp_path / "lab.csv").write_text("size,passing\n25,15\n35,50\n45,85\n")
    options = {"from_labels": True, "mm_per_pixel": 1}
    measure_sizes(belt_data, sieve=tmp_path / "lab.csv", output_directory=tmp_path, **options)
    result = measure_sizes(belt_data, correction=tmp_path / "correction.json", **options)
    assert result.summary["d50_mm"] == pytest.approx(35, rel=0.05)


def test_report_of_a_fine_load_from_a_model_without_classes(fine_load_path, tmp_path):
    summary = measure_sizes(fine_load_path, mm_per_pixel=0.5, output_directory=tmp_path).summary
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert summary["d10_mm"] is None
    assert "under 8 mm" in page
    assert summary["gangue_percent"] is None
    assert "coal-d2 label coal=" in page
    assert "Gangue<b>" not in page


@pytest.mark.parametrize("outline", ["200,0 280,0 280,320 200,320", [(200, 0), (280, 0), (280, 320), (200, 320)]])
def test_outline_applies_without_a_camera_file(outline, fine_load_path):
    full_summary = measure_sizes(fine_load_path, mm_per_pixel=0.5).summary
    roi_summary = measure_sizes(fine_load_path, mm_per_pixel=0.5, outline=outline).summary
    assert full_summary["load_area_percent"] < 90 < roi_summary["load_area_percent"]
    assert roi_summary["count"] < full_summary["count"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (13, 8)}, "--window"),
        ({"sieves": [6, -1]}, "--sieves"),
        ({"sieves": ["1/2", "1", "2 in"]}, "'1' has no unit"),
        ({"sieves": ["1 in"]}, "requires sizes in millimeters"),
        ({"percentiles": [50, 100]}, "--percentiles"),
        ({"compare": "missing"}, "--compare missing"),
        ({"oversize": 0}, "--oversize"),
        ({"period": 3}, "--period"),
        ({"sieve": "lab.csv"}, "--sieve requires sizes in millimeters"),
        ({"correction": "correction.json"}, "--correction requires sizes in millimeters"),
        ({"camera": "camera.json", "mm_per_pixel": 1}, "mutually exclusive"),
        ({"from_labels": True, "model": "rt"}, "mutually exclusive"),
        ({"outline": [(0, 0), (9, 9)]}, "at least 3 points"),
    ],
)
def test_invalid_argument_is_rejected_before_any_input_is_read(options, message, tmp_path):
    with pytest.raises(CoalError, match=message):
        measure_sizes(tmp_path / "missing.jpg", **options)


def rename_classes(data, directory, names):
    shutil.copytree(data, directory)
    for path in directory.glob("[!.]*.json"):
        coco = read_json_file(path)
        for category, name in zip(coco["categories"], names):
            category["name"] = name
        path.write_text(json.dumps(coco))
    return directory


@pytest.mark.parametrize(("names", "gangue_class"), [(("煤", "矸石"), ()), (("уголь", "shale"), "Shale")])
def test_class_names_do_not_change_the_results(names, gangue_class, label_result, belt_data, tmp_path):
    data = rename_classes(belt_data, tmp_path / "data", names)
    summary = measure_sizes(data, from_labels=True, mm_per_pixel=1, gangue_class=gangue_class).summary
    for key in ("gangue_percent", "gangue_interval_95", "d50_mm", "warnings"):
        assert summary[key] == label_result.summary[key]


def test_unknown_class_beside_coal_is_named(belt_data, tmp_path):
    summary = measure_sizes(rename_classes(belt_data, tmp_path / "data", ("coal", "shale")), from_labels=True).summary
    assert "Not counted as gangue: shale" in str(summary["warnings"])


def test_absent_gangue_class_is_rejected(belt_data):
    with pytest.raises(CoalError, match="--gangue-class shale: there is no class"):
        measure_sizes(belt_data, from_labels=True, gangue_class="shale")


@pytest.mark.parametrize(
    ("options", "is_expected"),
    [({"mm_per_pixel": 1}, True), ({"mm_per_pixel": 1, "density": {"lump": 1.4}}, False), ({}, False)],
)
def test_density_advice_appears_only_if_a_mass_is_assumed(options, is_expected, fine_load_path):
    assert ("--density" in str(measure_sizes(fine_load_path, **options).summary["warnings"])) == is_expected


def test_image_rows_have_the_ids_of_their_lumps(label_result):
    images = label_result.images
    sources_by_id = {}
    for source, first_id, last_id in zip(images["source"], images["first_id"], images["last_id"]):
        if first_id is not None:  # the image has lumps
            sources_by_id |= dict.fromkeys(range(first_id, last_id + 1), source)
    assert len(images["source"]) == 14
    assert sources_by_id == dict(zip(label_result.lumps["id"], label_result.lumps["source"]))


def test_image_row_equals_the_result_of_that_image_alone(belt_data):
    paths = sorted((belt_data / "val").glob("*.jpg"))[:2]
    images = measure_sizes(paths, mm_per_pixel=1).images
    summary = measure_sizes(paths[1], mm_per_pixel=1).summary
    for key in ("count", "d50_mm", "load_area_percent"):
        assert images[key][1] == pytest.approx(summary[key])


def test_workbook_has_the_results(label_result, output_directory):
    workbook = openpyxl.load_workbook(output_directory / "report.xlsx")
    assert workbook.sheetnames == ["Summary", "Passing", "Size classes", "Classes", "Images", "Lumps"]
    assert dict(workbook["Summary"].values)["d50_mm"] == pytest.approx(label_result.summary["d50_mm"], rel=1e-5)
    assert [row[0] for row in workbook["Lumps"].values] == ["id", *label_result.lumps["id"]]


def test_percentiles_are_added_to_the_default_ones(label_result, belt_data):
    summary = measure_sizes(belt_data, from_labels=True, mm_per_pixel=1, percentiles=[99.5, 20]).summary
    assert summary["d50_mm"] == label_result.summary["d50_mm"]
    assert summary["d10_mm"] < summary["d20_mm"] < summary["d80_mm"] < summary["d99.5_mm"]


def test_cumulative_table_at_sieves_in_inches(belt_data):
    summary = measure_sizes(belt_data, from_labels=True, mm_per_pixel=1, sieves=["2in", "1 1/2", '1"']).summary
    expected_passing = np.cumsum([row["mass_percent"] for row in summary["size_classes"]])[:-1]
    assert [row["size"] for row in summary["passing_at_sieves"]] == pytest.approx([25.4, 38.1, 50.8])
    assert [row["mass_percent"] for row in summary["passing_at_sieves"]] == pytest.approx(expected_passing)


def test_comparison_lists_the_earlier_sample(label_result, output_directory, belt_data, tmp_path):
    measure_sizes(belt_data, from_labels=True, mm_per_pixel=2, compare=output_directory, output_directory=tmp_path)
    header, *rows = openpyxl.load_workbook(tmp_path / "report.xlsx")["Comparison"].values
    d50 = label_result.summary["d50_mm"]
    expected = {"This sample": 2 * d50, output_directory.name: d50}
    assert {row[0]: row[header.index("d50_mm")] for row in rows} == pytest.approx(expected, rel=1e-5)
    assert "Comparison of samples" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_comparison_in_another_unit_is_rejected(label_result, output_directory, belt_data):
    with pytest.raises(CoalError, match="in mm, and this run's in px"):
        measure_sizes(belt_data, from_labels=True, compare=output_directory)


@pytest.fixture
def mixed_resolution_paths(belt_data, tmp_path):
    paths = sorted((belt_data / "val").glob("*.jpg"))[:2]
    cv2.imwrite(str(tmp_path / "small.png"), cv2.imread(str(paths[0]))[::2, ::2])
    return [tmp_path / "small.png", *paths]


def test_image_at_another_resolution_is_named_and_excluded(mixed_resolution_paths, tmp_path):
    result = measure_sizes(mixed_resolution_paths, mm_per_pixel=1, output_directory=tmp_path / "output")
    assert result.images["measured"] == [False, True, True]
    assert "small.png: its resolution is 128x96" in result.failures[0]
    assert result.lumps == measure_sizes(mixed_resolution_paths[1:], mm_per_pixel=1).lumps
    assert "Excluded: its resolution" in (tmp_path / "output" / "report.html").read_text(encoding="utf-8")


def test_same_scale_accepts_every_resolution(mixed_resolution_paths):
    assert measure_sizes(mixed_resolution_paths, mm_per_pixel=1, same_scale=True).summary["frames"] == 3
