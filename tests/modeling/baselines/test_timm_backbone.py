import os

import numpy as np
import pytest
import torch
from helpers import run_command
from model_helpers import load_config

from coal_d2 import CoalError, Segmenter
from coal_d2.checkpoint.model_file import TrainedModel, build_network
from coal_d2.export.bundle import export_bundle
from coal_d2.modeling import HRFPN
from coal_d2.modeling.baselines.timm_backbone import TimmBackbone

timm = pytest.importorskip("timm")


@pytest.mark.parametrize(
    ("name", "expected_window"),
    [
        ("convnext_atto", None),
        ("inception_v3", None),  # Unpadded convolutions.
        ("swin_tiny_patch4_window7_224", None),
        ("eva02_tiny_patch14_224", None),  # A single stride, which is not a power of 2.
        ("levit_128s", (224, 224)),
    ],
)
def test_model_family_trains_under_hrfpn(name, expected_window):
    neck = HRFPN(bottom_up=TimmBackbone(name), out_channels=8)
    levels = neck(torch.randn(2, 3, 96, 256)).values()
    sum(level.square().sum() for level in levels).backward()
    assert [level.shape[2:] for level in levels] == [(24, 64), (12, 32), (6, 16), (3, 8), (2, 4)]
    assert neck.bottom_up.window == expected_window
    assert any(parameter.grad is not None for parameter in neck.bottom_up.parameters())


@torch.no_grad()
def test_window_features_are_stitched_in_order():
    backbone = TimmBackbone("test_resnet").eval()
    images = torch.randn(2, 3, 128, 192)
    last_window_features = backbone(images[1:, :, 64:, 128:])["res3"]
    backbone.window = (64, 64)
    torch.testing.assert_close(backbone(images)["res3"][1:, :, 8:, 16:], last_window_features)


def test_pretrained_model_receives_rgb():
    try:
        reference_model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"the weights could not be downloaded: {error}")
    backbone = TimmBackbone("resnet18.a1_in1k", pretrained=True).eval()
    rgb = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone(rgb.flip(1))["res5"], reference_model.forward_features(rgb))


def test_failed_download_is_reported_in_one_line(belt_data, tmp_path):
    offline_env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    arguments = ["--config-file", "ghost_mask", "--data", belt_data, "--output", tmp_path / "run"]
    result = run_command("train", *arguments, "MODEL.BASELINE.PRETRAINED", "True", ok=False, env=offline_env)
    assert "no weights for ghostnet_100" in result.stderr.splitlines()[-1]


def save_untrained_model(encoder, directory):
    cfg = load_config(
        "mfccm_mask_rcnn_rt.yaml",
        *["MODEL.BACKBONE.NAME", "build_timm_hrfpn_backbone", "MODEL.BASELINE.ENCODER", encoder],
        *["MODEL.ROI_HEADS.NUM_CLASSES", 1, "INPUT.SCALE", 1.0],
    )
    model_path = directory / "model.safetensors"
    TrainedModel(build_network(cfg, encoder).eval(), cfg, ("lump",)).save(model_path)
    return model_path


def assert_predicts_with_backend(model_directory, backend_name):
    segmenter = Segmenter.load(model_directory)
    assert segmenter.backend.name == backend_name
    assert segmenter(np.zeros((90, 150), np.uint8)).image_size == (90, 150)


def test_size_independent_graph_is_exported(tmp_path):
    export_bundle(save_untrained_model("test_resnet", tmp_path), tmp_path / "bundle")
    assert_predicts_with_backend(tmp_path, "openvino")


def test_size_dependent_graph_falls_back_to_torch(tmp_path):
    with pytest.raises(CoalError, match="--backend torch"):
        export_bundle(save_untrained_model("mobilevit_xxs", tmp_path), tmp_path / "bundle")
    assert_predicts_with_backend(tmp_path, "torch")
