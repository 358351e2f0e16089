import json
import shutil

import pytest

from coal_d2 import CoalError, Segmenter
from coal_d2.inference.loading import locate_model


@pytest.fixture
def bundle_directory(tmp_path):
    """A bundle beside the model file that it was exported from."""
    return shutil.copytree(locate_model("rt").bundle_directory, tmp_path / "bundle")


def replace_model_file(directory):
    shutil.copy(locate_model("dirunet").model_path, directory)


@pytest.mark.parametrize("has_detectron2", [True, False])
def test_bundle_is_used_beside_its_own_model_file(has_detectron2, bundle_directory, monkeypatch):
    monkeypatch.setattr("coal_d2.inference.loading.has_detectron2", lambda: has_detectron2)
    assert locate_model(bundle_directory).bundle_directory == bundle_directory


def test_stale_bundle_is_ignored(bundle_directory):
    replace_model_file(bundle_directory)
    assert locate_model(bundle_directory) == (bundle_directory / "model.safetensors", None)


def test_stale_bundle_is_rejected_without_detectron2(bundle_directory, monkeypatch):
    replace_model_file(bundle_directory)
    monkeypatch.setattr("coal_d2.inference.loading.has_detectron2", lambda: False)
    with pytest.raises(CoalError, match="export it again"):
        locate_model(bundle_directory)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_truncated_graph_is_rejected(backend, bundle_directory):
    graph_path = bundle_directory / "box.onnx"
    graph_path.write_bytes(graph_path.read_bytes()[:999])
    with pytest.raises(CoalError, match=r"box\.onnx"):
        Segmenter.load(bundle_directory, backend)


def test_future_bundle_version_is_rejected(bundle_directory):
    (bundle_directory / "bundle.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CoalError, match="format version 99"):
        Segmenter.load(bundle_directory)
