import importlib
import sys

import pytest

from coal_d2 import CoalError
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.export import bundle
from coal_d2.inference.bundle_cache import get_cached_bundle
from coal_d2.inference.loading import locate_model
from coal_d2.modeling.backbone.mfccm import MFCCM_BLOCK_REGISTRY

BLOCK_SOURCE = """
from coal_d2.modeling.backbone.mfccm import MFCCM_BLOCK_REGISTRY, MFCCMBlock

@MFCCM_BLOCK_REGISTRY.register()
class CustomBlock(MFCCMBlock):
    pass
"""


@pytest.fixture
def exported_paths(monkeypatch, tmp_path):
    """Replaces the exporter with a stub, and records its calls."""
    paths = []

    def write_stub_bundle(models, model_path, directory):
        paths.append(model_path)
        directory.mkdir()
        (directory / "bundle.json").touch()

    monkeypatch.setattr(bundle, "write_bundle", write_stub_bundle)
    monkeypatch.setenv("COAL_D2_CACHE", str(tmp_path / "cache"))
    return paths


def unregister_custom_block():
    sys.modules.pop("custom_block", None)
    MFCCM_BLOCK_REGISTRY._obj_map.pop("CustomBlock", None)


@pytest.fixture
def custom_model_path(monkeypatch, tmp_path):
    """A model whose block is registered by the imported module custom_block.py."""
    (tmp_path / "custom_block.py").write_text(BLOCK_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("custom_block")
    model = TrainedModel.load(locate_model("rt").model_path)
    model.cfg.defrost()
    model.cfg.MODEL.MFCCM.BLOCK = "CustomBlock"
    model.save(tmp_path / "model.safetensors")
    yield tmp_path / "model.safetensors"
    unregister_custom_block()


def test_unchanged_model_is_exported_once(custom_model_path, exported_paths):
    assert get_cached_bundle(custom_model_path, True) == get_cached_bundle(custom_model_path, True)
    assert exported_paths == [custom_model_path]


def test_changed_model_file_is_exported_again(custom_model_path, exported_paths):
    first_bundle = get_cached_bundle(custom_model_path, True)
    model = TrainedModel.load(custom_model_path)
    model.threshold += 0.1
    model.save(custom_model_path)
    assert get_cached_bundle(custom_model_path, True) != first_bundle


def test_changed_custom_module_is_exported_again(custom_model_path, exported_paths):
    first_bundle = get_cached_bundle(custom_model_path, True)
    custom_model_path.with_name("custom_block.py").write_text(BLOCK_SOURCE.replace("pass", "gain = 2"))
    assert get_cached_bundle(custom_model_path, True) != first_bundle


def test_cached_bundle_is_not_used_without_its_custom_module(custom_model_path, exported_paths):
    get_cached_bundle(custom_model_path, True)
    unregister_custom_block()
    with pytest.raises(CoalError, match=r"CustomBlock.*--custom-imports MODULE"):
        get_cached_bundle(custom_model_path, True)


def test_unwritable_cache_falls_back_to_torch(exported_paths, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert get_cached_bundle(locate_model("rt").model_path, required=False) is None
    assert "set COAL_D2_CACHE" in caplog.text
