import pickle

import numpy as np
import pytest
import torch
from helpers import train_briefly

from coal_d2 import CoalError
from coal_d2.checkpoint.model_file import build_network
from coal_d2.training.config import load_config
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.workflows.train.request import TrainingRequest
from coal_d2.workflows.train.yaml_run import setup_run

ZOO_CONFIG = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
NARROW_RESNET = ["MODEL.RESNETS.RES2_OUT_CHANNELS", 8, "MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.FPN.OUT_CHANNELS", 8]
ON_CPU = ["MODEL.DEVICE", "cpu"]


def initialize_network(config_file, data, *overrides):
    cfg, dataset, initial_weights = setup_run(TrainingRequest(config_file, [*ON_CPU, *overrides], data))
    network = build_network(cfg, config_file)
    initial_weights.initialize_network(network, cfg, dataset.classes)
    return network, initial_weights


def test_class_rows_are_matched_by_name(belt_data, tmp_path):
    train_briefly(belt_data, tmp_path, "MODEL.CLASSIFIER.ENABLED", False)
    network = build_network(load_config("mfccm_mask_rcnn_rt", ["MODEL.ROI_HEADS.NUM_CLASSES", 3, *ON_CPU]), "")
    initial_weights = InitialWeights.read(tmp_path / "model.safetensors")
    initial_weights.load_matching_tensors(network, ["Gangue", "wood", "coal"])
    coal, gangue, background = initial_weights.state_dict["roi_heads.box_predictor.cls_score.weight"]
    expected = torch.stack([gangue, (coal + gangue) / 2, coal, background])
    torch.testing.assert_close(network.roi_heads.box_predictor.cls_score.weight.data, expected)


def test_matching_tensors_load_and_the_others_are_listed(belt_data, caplog):
    overrides = ["MODEL.MFCCM.DEPTHS", [1, 1, 2, 3], "MODEL.ROI_BOX_HEAD.FC_DIM", 64]
    network, initial_weights = initialize_network("mfccm_mask_rcnn_rt", belt_data, *overrides)
    key = "backbone.bottom_up.stages.3.2.units.0.weight"
    assert torch.equal(network.state_dict()[key], initial_weights.state_dict[key])
    missing_message, mismatch_message = caplog.messages
    assert "not in the file" in missing_message
    assert "stages.3.3.units.0" in missing_message
    assert "another shape" in mismatch_message
    assert "box_head.fc1" in mismatch_message


def test_file_without_a_matching_tensor_is_rejected(belt_data, tmp_path):
    torch.save({"model": {"other.weight": torch.zeros(1)}}, tmp_path / "other.pth")
    with pytest.raises(CoalError, match="no tensor matches"):
        initialize_network("mfccm_mask_rcnn_rt", belt_data, "MODEL.WEIGHTS", str(tmp_path / "other.pth"))


@pytest.mark.parametrize("suffix", [".pth", ".pkl"])
def test_weight_file_runs_no_code(suffix, tmp_path):
    class MarkerWriter:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    content = {"model": {"weight": MarkerWriter()}, "__author__": ""}
    torch.save(content, tmp_path / "weights.pth")
    (tmp_path / "weights.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(CoalError, match=f"weights{suffix}"):
        InitialWeights.read(tmp_path / f"weights{suffix}")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_model_zoo_file_loads_except_for_its_class_layers(protocol, belt_data, tmp_path):
    coco_state = build_network(load_config(ZOO_CONFIG, [*NARROW_RESNET, *ON_CPU]), "").state_dict()
    arrays = {key: tensor.numpy() for key, tensor in coco_state.items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = np.zeros((3, 4))
    path = tmp_path / "zoo.pkl"
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol))
    network, _ = initialize_network(ZOO_CONFIG, belt_data, *NARROW_RESNET, "MODEL.WEIGHTS", str(path))
    changed_keys = {key for key, tensor in network.state_dict().items() if not torch.equal(tensor, coco_state[key])}
    assert {key.split(".")[-2] for key in changed_keys} == {"cls_score", "bbox_pred", "predictor"}


def test_imagenet_backbone_is_found_by_its_detectron2_address(belt_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    cached_path = tmp_path / "detectron2/ImageNetPretrained/MSRA/R-50.pkl"
    cached_path.parent.mkdir(parents=True)
    stem_weight = np.random.default_rng(0).random((64, 3, 7, 7), np.float32)
    cached_path.write_bytes(pickle.dumps({"conv1_w": stem_weight, "res_conv1_bn_s": np.full(64, 3, np.float32)}, 2))
    network, _ = initialize_network(ZOO_CONFIG, belt_data, *NARROW_RESNET)
    stem = network.backbone.bottom_up.stem.conv1
    assert np.array_equal(stem.weight, stem_weight)
    assert (stem.norm.weight == 3).all()
