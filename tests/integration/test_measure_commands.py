"""The `measure`, `predict` and `calibrate` commands, run as subprocesses."""

import csv
import json
import os
import re
import shutil
import socket
import sys

import numpy as np
import pytest
from helpers import read_json_file, run_command

from coal_d2.belt.calibration import Calibration
from coal_d2.data.reader import read_dataset
from coal_d2.io.images import write_image
from coal_d2.io.video import VideoFile, VideoWriter

# Emulates an installation without torch, and exits with status 9 on any network access.
WITHOUT_TORCH_SCRIPT = """
import os, sys
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name in ("torch", "detectron2") else find_spec(name, *args)
sys.addaudithook(lambda name, _: name in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
from coal_d2.cli.main import main
main()
"""
WITHOUT_TORCH = [sys.executable, "-c", WITHOUT_TORCH_SCRIPT]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """38 frames at 25 frames per second."""
    directory = tmp_path_factory.mktemp("video")
    options = ["--video", 1.5, "--belt-speed", 3, "--preset", "mixed"]
    run_command("simulate", *options, "--output", directory, command=WITHOUT_TORCH)
    return directory / "belt.mp4"


@pytest.fixture
def image_directory(belt_data, tmp_path):
    return shutil.copytree(belt_data / "val", tmp_path / "images")


@pytest.fixture
def measure_arguments(tmp_path):
    """The arguments of `measure` with a camera file for the images of `belt_data`, without the inputs."""
    square = [[0, 0], [9, 0], [9, 9], [0, 9]]
    camera = {"image_size": [256, 192], "image_points": square, "belt_points_mm": square}
    (tmp_path / "camera.json").write_text(json.dumps(camera))
    return ["measure", "--camera", tmp_path / "camera.json", "--output", tmp_path / "output"]


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_predict_continues_after_an_unreadable_image(belt_data, tmp_path):
    images = shutil.copytree(belt_data, tmp_path / "images")
    (images / "val" / "00002.jpg").write_text("not an image")
    output = images / "output"
    process = run_command("predict", images, "--output", output, command=WITHOUT_TORCH, ok=False)
    assert "00002.jpg" in process.stderr
    assert "does not tell coal from gangue" in process.stderr
    predictions = read_json_file(output / "predictions.json")
    assert len(predictions["images"]) == 13
    assert len(list((output / "overlays").iterdir())) == 13
    assert len(predictions["annotations"]) > 26


def test_pre_labels_can_be_read_back_and_are_protected(belt_data, tmp_path):
    arguments = ["predict", belt_data / "val", "--format", "labelme", "--output", tmp_path]
    run_command(*arguments)
    expected_areas = [entry["area"] for entry in read_json_file(tmp_path / "predictions.json")["annotations"]]
    dataset = read_dataset(tmp_path)
    actual_areas = [annotation.area for sample in dataset for annotation in sample.instances]
    assert not dataset.problems
    assert actual_areas == pytest.approx(expected_areas, rel=0.15)
    assert "--overwrite" in run_command(*arguments, ok=False).stderr


def test_predict_processes_every_video_frame(video_path, tmp_path):
    run_command("predict", video_path, "--output", tmp_path)
    entries = read_json_file(tmp_path / "predictions.json")["images"]
    assert [entry["time"] for entry in entries] == pytest.approx(np.arange(38) / 25)
    assert len(list(VideoFile(tmp_path / "overlays" / "belt.mp4"))) == 38


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_predict_sends_no_telemetry(backend, belt_data, tmp_path):
    """If OpenVINO's telemetry is enabled, it writes a user id to the home directory before it sends anything."""
    opt_out_pattern = re.compile("^CI$|TELEMETRY|JENKINS|TF_BUILD|XDG")
    environment = {name: value for name, value in os.environ.items() if not opt_out_pattern.search(name)}
    home = tmp_path / "home"
    home.mkdir()
    environment["HOME"] = str(home)
    arguments = ["predict", belt_data / "val", "--backend", backend, "--output", tmp_path / "output"]
    run_command(*arguments, command=WITHOUT_TORCH, env=environment)
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_measure_counts_the_same_lumps_as_stream(video_path, tmp_path):
    process = run_command("stream", video_path, "--mm-per-pixel", 1, "--every-frame", command=WITHOUT_TORCH)
    message_types = [json.loads(line)["type"] for line in process.stdout.splitlines()]
    run_command("measure", video_path, "--mm-per-pixel", 1, "--output", tmp_path, command=WITHOUT_TORCH)
    lump_count = read_json_file(tmp_path / "summary.json")["count"]
    assert lump_count == message_types.count("lump")
    assert lump_count == pytest.approx(len(read_json_file(video_path.with_name("truth.json"))["lumps"]), rel=0.05)


def test_measure_writes_a_trend_that_matches_the_lumps(tmp_path):
    options = ["--preset", "layer", "--video", 6, "--fps", 5, "--belt-speed", 0.5]
    run_command("simulate", *options, "--output", tmp_path / "input")
    output = tmp_path / "output"
    run_command("measure", tmp_path / "input/belt.mp4", "--mm-per-pixel", 1, "--period", 2, "--output", output)
    trend = read_csv_rows(output / "trend.csv")
    lumps = read_csv_rows(output / "lumps.csv")
    period_indices = [int(float(row["time_s"]) // 2) for row in lumps]
    total_grams = sum(float(row["mass_g"]) for row in lumps)
    assert [row["time_s"] for row in trend] == ["0", "2", "4"]
    assert [int(row["lumps"]) for row in trend] == np.bincount(period_indices).tolist()
    assert sum(float(row["tonnes"]) for row in trend) * 1e6 == pytest.approx(total_grams, rel=0.02)
    assert float(trend[1]["speed_m_s"]) == pytest.approx(0.5, rel=0.02)
    assert float(trend[1]["d50_mm"]) == pytest.approx(read_json_file(output / "summary.json")["d50_mm"], rel=0.15)
    assert "Over time" in (output / "report.html").read_text(encoding="utf-8")


def test_measure_warns_of_a_truncated_video(video_path, tmp_path):
    path = tmp_path / "truncated.avi"
    with VideoWriter(path, 25) as writer:
        for frame in VideoFile(video_path):
            writer.write(frame.image, frame.time)
    os.truncate(path, path.stat().st_size // 2)
    run_command("measure", path, "--output", tmp_path)
    assert "truncated.avi: is cut short" in str(read_json_file(tmp_path / "summary.json")["warnings"])


def test_measure_lists_a_failed_image_and_skips_generated_files(image_directory, measure_arguments, tmp_path):
    summary_path = tmp_path / "output" / "summary.json"
    run_command(*measure_arguments, image_directory)
    expected_count = read_json_file(summary_path)["count"]
    assert expected_count > 10

    next(image_directory.glob("*.jpg")).rename(image_directory / os.fsdecode(b"caf\xe9.jpg"))  # not valid UTF-8
    write_image(image_directory / "small.png", np.zeros((50, 50), np.uint8))
    run_command("predict", image_directory, "--format", "labelme", "--output", image_directory / "predictions")
    process = run_command(*measure_arguments, image_directory, ok=False)
    summary = read_json_file(summary_path)
    assert "small.png" in process.stderr
    assert summary["count"] == expected_count
    assert len(summary["not_measured"]) == 1
    assert "small.png" in str(summary["warnings"])


def test_failed_measure_run_preserves_earlier_results(image_directory, measure_arguments, tmp_path):
    run_command(*measure_arguments, image_directory)
    expected_files = read_visible_files(tmp_path / "output")
    write_image(tmp_path / "small.png", np.zeros((50, 50), np.uint8))
    run_command(*measure_arguments, tmp_path / "small.png", ok=False)
    process = run_command(*measure_arguments, image_directory, "--density", "caol=1.3", ok=False)
    assert "no class 'caol'" in process.stderr
    assert read_visible_files(tmp_path / "output") == expected_files


def test_measure_prints_label_warnings(belt_data, tmp_path):
    data = shutil.copytree(belt_data, tmp_path / "data")
    shutil.copy(next((data / "val").iterdir()), data / "val" / "unlabeled.jpg")
    process = run_command("measure", data, "--from-labels", "--output", tmp_path / "output")
    assert "unlabeled.jpg: has no labels" in process.stderr


def test_measure_parses_its_size_options(belt_data, tmp_path):
    (tmp_path / "lab.csv").write_text("size,passing\n25,15\n35,50\n45,85\n")
    options = ["--sieves", "20,30", "--window", "40-20", "--oversize", 50, "--sieve", tmp_path / "lab.csv"]
    options += ["--percentiles", "D20,95", "--gangue-class", "coal"]
    run_command("measure", belt_data, "--from-labels", "--mm-per-pixel", 1, *options, "--output", tmp_path)
    summary = read_json_file(tmp_path / "summary.json")
    assert [row["to"] for row in summary["size_classes"]] == [20, 30, None]
    assert (summary["window"]["from"], summary["window"]["to"]) == (20, 40)
    assert summary["oversize"]["over"] == 50
    assert list(summary["intervals_95"]) == ["d10", "d20", "d50", "d80", "d95"]
    assert summary["gangue_percent"]["mass"] == pytest.approx(100)
    assert summary["lab"]["size"] == [25, 35, 45]


def test_calibrate_writes_a_camera_file(tmp_path):
    image = np.full((300, 360), 255, np.uint8)
    image[50:225, 60:285] = np.kron(np.indices((7, 9)).sum(0) % 2 * 255, np.ones((25, 25)))
    write_image(tmp_path / "board.png", image)
    options = ["--checkerboard", "8x6", "--square-mm", 50, "--outline", "0,0 90,0 90,90", "--direction", "left"]
    run_command("calibrate", tmp_path / "board.png", *options, "--output", tmp_path / "camera.json")
    calibration = Calibration.read(tmp_path / "camera.json")
    assert calibration.compute_center_scale((300, 360)) == pytest.approx(2, rel=0.01)
    assert calibration.roi_polygon.tolist() == [[0, 0], [90, 0], [90, 90]]
    assert calibration.direction == "left"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "missing"], "missing: no images or videos"),
        (["measure", "a.jpg", "--mm-per-pixel", "0"], "above 0"),
        (["measure", "a.jpg", "--window", "8"], "expected 2 numbers"),
        (["calibrate", "a.jpg"], "--checkerboard with --square-mm"),
    ],
)
def test_error_is_one_line(arguments, message, tmp_path):
    (line,) = run_command(*arguments, "--output", "output", ok=False, cwd=tmp_path).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("arguments", [["measure"], ["predict"], ["calibrate", "--aruco-mm", "9"]])
def test_url_credentials_are_redacted(arguments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"rtsp://user:se'cret@127.0.0.1:{server.getsockname()[1]}/x?key=cret"
        process = run_command(*arguments, url, "--output", "output", ok=False, cwd=tmp_path)
    assert process.stderr
    assert "cret" not in process.stderr + process.stdout
