import json

import pytest
import safetensors.torch

from coal_d2 import CoalError
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.inference.loading import locate_model


def write_modified_model(path, modify):
    """Write the pretrained model after `modify(tensors, description)`."""
    TrainedModel.load(locate_model("rt").model_path).save(path)
    with safetensors.safe_open(path, "pt") as stream:
        header = stream.metadata()
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    metadata = json.loads(header["coal_d2"])
    modify(tensors, metadata["models"][0])
    safetensors.torch.save_file(tensors, path, header | {"coal_d2": json.dumps(metadata)})


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors, description: tensors.pop("roi_heads.mask_head.predictor.bias"), "do not fit"),
        (lambda tensors, description: description["config"].update({"MODEL.ROI_HEADS.NUM_CLASSES": 3}), "do not fit"),
        (lambda tensors, description: description["classes"].append("wood"), "2 class names"),
        (lambda tensors, description: description.pop("config"), "damaged"),
    ],
    ids=["missing tensor", "wrong shape", "extra class name", "missing config"],
)
def test_inconsistent_file_is_rejected(modify, message, tmp_path):
    write_modified_model(tmp_path / "model.safetensors", modify)
    with pytest.raises(CoalError, match=message):
        TrainedModel.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("key", ["MODEL.BACKBONE.NAME", "MODEL.ROI_MASK_HEAD.NAME", "MODEL.MFCCM.BLOCK"])
def test_unregistered_component_error_suggests_custom_imports(key, tmp_path):
    path = tmp_path / "model.safetensors"
    write_modified_model(path, lambda tensors, description: description["config"].update({key: "Unregistered"}))
    with pytest.raises(CoalError, match=r"model\.safetensors: .*'Unregistered'.*--custom-imports MODULE"):
        TrainedModel.load(path)


@pytest.mark.parametrize("file_name", ["model.safetensors", "model_final.pth"])
def test_spec_survives_a_round_trip(file_name, tmp_path):
    model = TrainedModel.load(locate_model("rt").model_path)
    model.confusion = [[7]]
    model.save(tmp_path / file_name)
    assert TrainedModel.load(tmp_path / file_name).spec == model.spec
