"""The commands `data check`, `data convert` and `label`."""

import json
import os
import shutil
import socket

import pytest
from helpers import read_json_file, run_command

from coal_d2.data.reader import read_dataset
from coal_d2.io.images import write_image
from coal_d2.simulation.simulator import Simulation


def run_check(path, *options, ok=True):
    return json.loads(run_command("data", "check", path, "--json", *options, ok=ok).stdout)


def run_convert(path, output_directory, *options, ok=True):
    return run_command("data", "convert", path, "--output", output_directory, *options, ok=ok)


@pytest.fixture
def data_with_missing_image(belt_data, tmp_path):
    directory = shutil.copytree(belt_data, tmp_path / "data")
    (directory / "val/00000.jpg").unlink()
    return directory


def test_check_prints_a_table_and_writes_the_contact_sheet(belt_data, tmp_path):
    output = run_command("data", "check", belt_data, "--sheet", tmp_path / "sheet.jpg").stdout
    assert ["(images)", "8", "6"] in [line.split() for line in output.splitlines()]
    assert "0 errors, 0 warnings" in output
    assert (tmp_path / "sheet.jpg").is_file()


def test_check_lists_errors_as_json_and_fails(data_with_missing_image):
    (problem,) = run_check(data_with_missing_image, ok=False)["problems"]
    assert problem["severity"] == "error"
    assert problem["where"] == str(data_with_missing_image / "val/00000.jpg")


def test_check_redacts_the_password_in_a_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"rtsp://user:se'cret@127.0.0.1:{server.getsockname()[1]}/x?key=cret"
        process = run_command("data", "check", url, ok=False, cwd=tmp_path)
    assert "not found" in process.stderr
    assert "cret" not in process.stderr + process.stdout


def test_convert_with_new_splits_preserves_images_and_classes(belt_data, tmp_path):
    run_convert(belt_data, tmp_path, "--format", "yolo", "--split", "60:20:20")
    report = run_check(tmp_path)
    assert report["images"] == 14
    assert report["classes"] == read_dataset(belt_data).count_instances()
    assert list(report["splits"]) == ["train", "val", "test"]
    assert report["problems"] == []


def test_convert_replaces_an_earlier_conversion_only_with_overwrite(belt_data, tmp_path):
    options = ["--format", "yolo", "--split", "60:20:20"]
    run_convert(belt_data, tmp_path, *options)
    assert "--overwrite" in run_convert(belt_data, tmp_path, *options, ok=False).stderr
    run_convert(belt_data, tmp_path, *options, "--seed", 1, "--overwrite")
    report = run_check(tmp_path)
    assert report["images"] == 14  # no image of the earlier splits remains
    assert report["problems"] == []


def test_convert_never_replaces_a_file_that_it_did_not_write(belt_data, tmp_path):
    (tmp_path / "train.json").write_text("user data")
    assert "train.json" in run_convert(belt_data, tmp_path, "--overwrite", ok=False).stderr
    assert (tmp_path / "train.json").read_text() == "user data"


def test_convert_omits_invalid_images_only_with_skip_bad(data_with_missing_image, tmp_path):
    assert "00000.jpg" in run_convert(data_with_missing_image, tmp_path / "output", ok=False).stderr
    run_convert(data_with_missing_image, tmp_path / "output", "--skip-bad")
    assert len(list(read_dataset(tmp_path / "output"))) == 13


@pytest.mark.usefixtures("teacher")
def test_label_assigns_the_class_of_each_input(tmp_path):
    for class_name in ("coal", "gangue"):
        image, _ = Simulation(class_name, 256, 192, size_mm=50).render_image(0)
        write_image(tmp_path / f"{class_name}.png", image)
    run_command("label", "coal=coal.png", "gangue=gangue.png", "--output", "labels", cwd=tmp_path)
    for class_name in ("coal", "gangue"):
        labels = {shape["label"] for shape in read_json_file(tmp_path / f"labels/{class_name}.json")["shapes"]}
        assert labels - {"__ignore__"} == {class_name}
    assert (tmp_path / "labels/review.jpg").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["coal=a.jpg", "b.jpg"], "add one to every input"),
        (["coal=a.jpg", "gangue=a.jpg"], "two classes"),
        (["=a.jpg"], "coal=photos"),
        (["a.jpg"], "hf download"),
    ],
)
def test_label_errors_are_one_line_and_write_nothing(arguments, message, belt_data, tmp_path):
    pytest.importorskip("transformers")
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(belt_data / "val/00000.jpg", tmp_path / name)
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    process = run_command("label", *arguments, "--output", "labels", cwd=tmp_path, env=offline_environment, ok=False)
    (line,) = process.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "labels").exists()
