import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from coal_d2.labeling.sam_predictor import SamPredictor
from coal_d2.utils.errors import CoalError

pytest.importorskip("torch")
pytest.importorskip("transformers")


def write_model(directory, model_type):
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    save_file({"no_memory_embedding": np.zeros(1000, np.float32)}, directory / "model.safetensors")


def assert_is_rejected(path, message):
    with pytest.raises(CoalError, match=message) as raised:
        SamPredictor(str(path))
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"{path}: ")


@pytest.mark.parametrize("model_type", ["sam", "vit"])
def test_other_architecture_is_rejected(model_type, tmp_path):
    write_model(tmp_path, model_type)
    assert_is_rejected(tmp_path, f"not a SAM 2.1 model .model_type={model_type}")


def test_incomplete_weights_are_rejected(tmp_path):
    write_model(tmp_path, "sam2")
    assert_is_rejected(tmp_path, "tensors are missing or have another shape")


def test_truncated_weights_are_rejected(tmp_path):
    write_model(tmp_path, "sam2")
    os.truncate(tmp_path / "model.safetensors", 2000)
    assert_is_rejected(tmp_path, "truncated or damaged")


@pytest.mark.parametrize("content", ['{"model_type": "sa', "[]"])
def test_damaged_config_is_rejected(content, tmp_path):
    (tmp_path / "config.json").write_text(content)
    assert_is_rejected(tmp_path, "SAM 2.1 model")


def test_weights_file_in_place_of_its_directory_is_rejected(tmp_path):
    write_model(tmp_path, "sam2")
    assert_is_rejected(tmp_path / "model.safetensors", "SAM 2.1 model")
