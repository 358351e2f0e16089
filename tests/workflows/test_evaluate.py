import json

import pytest
from helpers import read_json_file, require_shared, run_command

from coal_d2 import CoalError, Segmenter, read_image
from coal_d2.data.reader import read_dataset
from coal_d2.processing.model_spec import PRETRAINED_DIRECTORY
from coal_d2.workflows.evaluate import evaluate_model


class MockTrainingResult:
    def __fspath__(self):
        return str(PRETRAINED_DIRECTORY / "rt")


@pytest.fixture(scope="module")
def output_directory(belt_data, tmp_path_factory):
    """The output of the command for the default model, with its standard output in stdout.txt."""
    directory = tmp_path_factory.mktemp("evaluation")
    process = run_command("evaluate", "--data", belt_data, "--output", directory, "--heat-maps")
    (directory / "stdout.txt").write_text(process.stdout)
    return directory


@pytest.fixture
def perfect_results(belt_data, tmp_path):
    path = tmp_path / "results.json"
    annotations = read_json_file(belt_data / "val.json")["annotations"]
    path.write_text(json.dumps([annotation | {"score": 1} for annotation in annotations]))
    return path


@pytest.mark.parametrize("file_name", ["pr_curve.png", "confusion_matrix.png", "mistakes.jpg", "heat_maps.jpg"])
def test_output_contains_image(file_name, output_directory):
    assert read_image(output_directory / file_name).std() > 10


def test_latency_is_reported_with_its_backend(output_directory):
    latency = read_json_file(output_directory / "report.json")["latency"]
    assert 0 < latency["median_ms"] <= latency["p95_ms"]
    assert f"on openvino: median {latency['median_ms']:.1f} ms" in (output_directory / "stdout.txt").read_text()


@pytest.mark.parametrize(
    "make_model", [lambda: "rt", MockTrainingResult, Segmenter.load], ids=["name", "path_like", "segmenter"]
)
def test_python_api_matches_the_command(make_model, belt_data, output_directory, tmp_path):
    report = evaluate_model(make_model(), read_dataset(belt_data), mistakes_file=tmp_path / "mistakes.jpg")
    assert report["segm"]["AP"] > 30
    assert report["segm"] == pytest.approx(read_json_file(output_directory / "report.json")["segm"], abs=0.1)


def test_second_call_replaces_the_report(belt_data, perfect_results, tmp_path):
    for agnostic in (False, True):
        report = evaluate_model(
            None, belt_data, results_file=perfect_results, agnostic=agnostic, output_directory=tmp_path / "output"
        )
    assert report["segm"]["AP-lump"] == pytest.approx(100)
    assert read_json_file(tmp_path / "output/report.json") == report


def test_foreign_report_file_is_not_replaced(belt_data, tmp_path):
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(CoalError, match="was not written by coal-d2"):
        evaluate_model("rt", belt_data, output_directory=tmp_path)
    assert (tmp_path / "report.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("rt", {"results_file": "results.json"}, "mutually exclusive"),
        ("rt", {"image_ids": "stems"}, "add --results"),
        ("rt", {"heat_maps": True}, "add --output"),
        ("dirunet", {"heat_maps": True, "output_directory": "output"}, "semantic model has none"),
    ],
)
def test_incompatible_arguments_are_rejected(model, arguments, message, belt_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CoalError, match=message):
        evaluate_model(model, belt_data, **arguments)


def test_loaded_segmenter_cannot_be_rescaled(belt_data):
    with pytest.raises(CoalError, match=r"pass them to Segmenter\.load"):
        evaluate_model(Segmenter.load(), belt_data, scale=2)


@pytest.mark.parametrize(("task", "expected_ap"), [("segm", 31.95), ("bbox", 50.46)])
def test_coco_reference_results(task, expected_ap):
    directory = require_shared("formats/coco-results")
    labels = directory / "instances_val2014_100.json"
    results = directory / f"instances_val2014_fake{task}100_results.json"
    process = run_command("evaluate", "--data", labels, "--results", results, "--json")
    assert json.loads(process.stdout)[task]["AP"] == pytest.approx(expected_ap, abs=0.005)


@pytest.mark.parametrize("case", ["named", "numbered"])
def test_perfect_ultralytics_results_score_100(case):
    directory = require_shared(f"cases/labels/ultralytics-results/input/{case}")
    report = evaluate_model(None, directory / "data", results_file=directory / "predictions.json")
    assert report["segm"]["AP"] == pytest.approx(100)
