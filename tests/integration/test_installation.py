"""The wheel's contents, and the behavior of an installation without torch."""

import os
import re
import sys
import zipfile

import pytest
from helpers import ROOT, run_command
from plain_install import WITHOUT_TORCH


def test_loading_default_model_does_not_import_torch():
    script = "import sys, coal_d2; coal_d2.Segmenter.load(); assert 'torch' not in sys.modules"
    run_command(command=[sys.executable, "-c", script])


def test_training_without_detectron2_prints_install_command(belt_data, tmp_path):
    result = run_command("train", "--data", belt_data, "--output", tmp_path, command=WITHOUT_TORCH, ok=False)
    assert "conda install -c conda-forge detectron2" in result.stderr


def test_wheel_contains_configs_and_small_weights(tmp_path):
    hatchling = [sys.executable, "-m", "hatchling"]
    run_command("build", "--target", "wheel", "--directory", tmp_path, command=hatchling, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        file_sizes = {entry.filename: entry.file_size for entry in wheel.infolist()}
    required_files = {
        "coal_d2/configs/paper/unet.yaml",
        "coal_d2/visualization/templates/report.html.jinja",
        "coal_d2/service/web/static/uplot/uPlot.iife.min.js",
        "coal_d2/weights/rt/mask.onnx",
        "coal_d2/weights/dirunet/model.safetensors",
    }
    assert required_files <= file_sizes.keys()
    assert sum(size for name, size in file_sizes.items() if "/weights/" in name) < 15e6


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_telemetry_is_disabled(backend, belt_data, tmp_path):
    """OpenVINO's telemetry writes a user id to the home directory before it sends anything."""
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    # These variables would disable the telemetry, or redirect its files.
    excluded_pattern = "^CI$|TELEMETRY|JENKINS|TF_BUILD|XDG"
    environment = {name: value for name, value in os.environ.items() if not re.search(excluded_pattern, name)}
    environment["HOME"] = str(home_directory)
    arguments = ["predict", belt_data / "val", "--backend", backend, "--output", tmp_path / "out"]
    run_command(*arguments, command=WITHOUT_TORCH, env=environment)
    assert not [path for path in home_directory.rglob("*") if path.is_file()]
