"""A lump model and a foreign object model, stored in one file and run behind one Segmenter."""

import shutil

import pytest
import safetensors.torch
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from helpers import ROOT, read_json_file

from coal_d2 import Segmenter, add_coal_config, read_image
from coal_d2.checkpoint.model_file import StoredModel, compose_model_files, load_models, read_model_file
from coal_d2.checkpoint.weight_files import write_pth
from coal_d2.inference.loading import locate_model
from coal_d2.workflows.export import export_model

V4_DIRECTORY = ROOT / "tests" / "formats_v4"
V4_MODEL = V4_DIRECTORY / "foreign" / "model.safetensors"
EXPECTED = read_json_file(V4_DIRECTORY / "expected.json")["models"]["foreign/model.safetensors"]["default_threshold"]
IMAGE = read_image(V4_DIRECTORY / "belt.jpg")


@pytest.fixture(scope="module")
def component_paths(tmp_path_factory):
    """The two models of the stored file, each in a file of its own."""
    directory = tmp_path_factory.mktemp("components")
    paths = directory / "lumps.safetensors", directory / "foreign.safetensors"
    for model, path in zip(load_models(V4_MODEL), paths, strict=True):
        model.save(path)
    return paths


@pytest.fixture(scope="module")
def composed_directory(component_paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("composed")
    compose_model_files(*component_paths, directory)
    return directory


def predict_with_default_predictor(directory):
    cfg = get_cfg()
    add_coal_config(cfg)
    cfg.merge_from_file(str(directory / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(directory / "model_final.pth")
    return DefaultPredictor(cfg)(IMAGE)["instances"]


def assert_matches_expected(lumps):
    assert lumps.names == EXPECTED["names"]
    assert lumps.scores == pytest.approx(EXPECTED["scores"], abs=2e-3)
    assert set(lumps[lumps.is_foreign].names) == {"wood"}


@pytest.mark.parametrize("file_name", ["model.safetensors", "model_final.pth"])
def test_composed_file_reproduces_the_stored_results(file_name, composed_directory):
    assert_matches_expected(Segmenter.load(composed_directory / file_name, "torch")(IMAGE))


def test_exported_bundle_reproduces_the_stored_results(composed_directory, tmp_path):
    export_model(composed_directory, tmp_path / "bundle")
    assert_matches_expected(Segmenter.load(tmp_path / "bundle", "onnxruntime").copy_for_worker(2)(IMAGE))


def test_composing_again_replaces_the_foreign_model(component_paths, composed_directory, tmp_path):
    compose_model_files(composed_directory / "model.safetensors", locate_model("rt").model_path, tmp_path)
    assert [model.classes for model in read_model_file(tmp_path / "model.safetensors")] == [("coal",), ("lump",)]


def test_stored_model_read_returns_the_lump_model_alone(composed_directory):
    stored_model = StoredModel.read(composed_directory / "model.safetensors")
    assert stored_model.classes == ("coal",)
    assert not any(key.startswith("foreign.") for key in stored_model.weights)


def test_default_predictor_agrees_with_the_segmenter(composed_directory):
    actual = predict_with_default_predictor(composed_directory)
    segmenter = Segmenter.load(composed_directory, "torch")
    expected = segmenter(IMAGE, segmenter.spec.min_score)
    assert set(actual.pred_classes.tolist()) == {0, 1}
    assert actual.scores[actual.pred_classes == 1].numpy() == pytest.approx(expected.scores[expected.is_foreign])


def test_default_predictor_loads_a_version_4_config(composed_directory, tmp_path):
    shutil.copy(V4_MODEL.with_name("config.yaml"), tmp_path)
    write_pth(tmp_path / "model_final.pth", {"model": safetensors.torch.load_file(V4_MODEL)})
    expected = predict_with_default_predictor(composed_directory)
    assert torch.equal(predict_with_default_predictor(tmp_path).scores, expected.scores)
