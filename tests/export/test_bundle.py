import numpy as np
import pytest
import torch
from helpers import CLASSES

from coal_d2 import Segmenter
from coal_d2.checkpoint.model_file import StoredModel, TrainedModel, build_network
from coal_d2.export.bundle import export_bundle, write_bundle
from coal_d2.export.graphs import NotExportableError
from coal_d2.inference.loading import locate_model
from coal_d2.modeling.config_values import build_frozen_config
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.boxes import compute_box_area

# The options that the pretrained model does not use: several levels and anchors, and class-specific heads.
OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "MODEL.MFCCM.WIDTHS": [6, 12, 18, 24],
    "MODEL.MFCCM.DEPTHS": [2, 2, 4, 2],
    "MODEL.MFCCM.STEM_KERNEL": 8,
    "MODEL.MFCCM.BRANCHES": 3,
    "MODEL.HRFPN.OUT_CHANNELS": 8,
    "MODEL.HRFPN.SRP_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 2.0]],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[40], [90], [200]],
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": False,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_MASK_HEAD.IN_FEATURES": [],
    "MODEL.SMALL_MASK_HEAD.ENABLED": False,
    "MODEL.GROUND.ENABLED": False,
}


def build_random_model():
    cfg = build_frozen_config(StoredModel.read(locate_model("rt").model_path).config_values | OVERRIDES, "test")
    torch.manual_seed(0)
    network = build_network(cfg, "test")
    for _ in range(30):  # accumulates batch norm statistics to fold
        network.backbone(torch.randn(2, 3, 64, 64) / 5)
    # The outputs must vary with class and position, or an indexing error would go unnoticed.
    rpn_head = network.proposal_generator.rpn_head
    roi_heads = network.roi_heads
    torch.nn.init.normal_(rpn_head.conv.weight, std=0.1)
    torch.nn.init.normal_(rpn_head.objectness_logits.weight, std=0.3)
    torch.nn.init.normal_(roi_heads.mask_head.predictor.weight, std=1.0)
    torch.nn.init.normal_(roi_heads.box_predictor.cls_score.weight, std=0.5)
    torch.nn.init.zeros_(rpn_head.objectness_logits.bias)
    roi_heads.box_predictor.bbox_pred.bias.data = torch.tensor([2.0, 0, 1, 0, 0, -2, 0, -1])
    return TrainedModel(network, cfg, CLASSES)


def test_multilevel_class_specific_export_matches_eager_torch(tmp_path):
    build_random_model().save(tmp_path / "model.safetensors")
    export_bundle(tmp_path / "model.safetensors", tmp_path / "bundle")
    image, _ = Simulation("layer", 320, 256, size_mm=40, seed=5).render_image(0)
    expected = Segmenter.load(tmp_path, "torch")(image, 0)
    actual = Segmenter.load(tmp_path / "bundle", "onnxruntime")(image, 0)

    assert len(actual) == len(expected) > 10
    assert set(expected.names) == set(CLASSES)
    assert (expected.areas < 0.9 * compute_box_area(expected.boxes)).any()
    assert np.sort(actual.scores) == pytest.approx(np.sort(expected.scores), abs=2e-3)
    matched = actual[np.abs(expected.boxes[:, None] - actual.boxes).sum(axis=2).argmin(axis=1)]
    assert np.abs(matched.boxes - expected.boxes).max() <= 1
    assert matched.names == expected.names
    assert matched.areas == pytest.approx(expected.areas, rel=0.01, abs=3)


def test_export_calls_no_function_that_newer_torch_removes(monkeypatch, tmp_path):
    model_path = locate_model("rt").model_path
    model = TrainedModel.load(model_path)
    monkeypatch.delattr(torch.jit, "trace")
    monkeypatch.delattr(torch.jit, "script")
    write_bundle([model], model_path, tmp_path)
    assert (tmp_path / "bundle.json").is_file()


class SizeDependentGain(torch.nn.Module):
    """Computes a value from the input size in plain Python, as many transformers do."""

    def forward(self, images):
        return images * (int(images.shape[2]) / 100)


def test_backbone_that_specializes_on_the_frame_size_is_rejected(tmp_path):
    model_path = locate_model("dirunet").model_path
    model = TrainedModel.load(model_path)
    model.network.backbone = torch.nn.Sequential(SizeDependentGain(), model.network.backbone)
    with pytest.raises(NotExportableError, match=r"one frame size only.*--backend torch"):
        write_bundle([model], model_path, tmp_path)
    assert not (tmp_path / "bundle.json").exists()
