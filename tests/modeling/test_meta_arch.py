import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import BitMasks, Instances
from detectron2.utils.events import EventStorage
from helpers import CONFIGS

from coal_d2 import CoalError, Segmenter, add_coal_config
from coal_d2.checkpoint.model_file import StoredModel, TrainedModel, build_network
from coal_d2.inference.loading import locate_model
from coal_d2.modeling.config_values import build_frozen_config
from coal_d2.modeling.layers import ContrastConv
from coal_d2.modeling.meta_arch.torch_backend import TorchBackend
from coal_d2.processing.rescoring import apply_mask_quality, fuse_objectness
from coal_d2.simulation.simulator import Simulation


@pytest.fixture(scope="module")
def image():
    return Simulation("layer", 250, 180, size_mm=45).render_image(0)[0]


def load_pretrained_model(name, overrides=None):
    """Build a pretrained model with config overrides, and load the tensors that still fit."""
    stored_model = StoredModel.read(locate_model(name).model_path)
    cfg = build_frozen_config(stored_model.config_values | {"MODEL.DEVICE": "cpu"} | (overrides or {}), name)
    network = build_network(cfg, name).eval()
    state = network.state_dict()
    state.update({key: tensor for key, tensor in stored_model.weights.items() if key in state})
    network.load_state_dict(state)
    return TrainedModel(network, cfg, stored_model.classes)


def build_from_config_file(name):
    cfg = get_cfg()
    add_coal_config(cfg)
    cfg.merge_from_file(str(CONFIGS / name))
    cfg.MODEL.DEVICE = "cpu"
    return build_model(cfg)


def make_training_input(instance_count):
    masks = torch.zeros(instance_count, 64, 64, dtype=torch.bool)
    masks[:, 10:40, 20:50] = True
    instances = Instances((64, 64), gt_masks=BitMasks(masks), gt_classes=torch.zeros(instance_count, dtype=torch.long))
    instances.gt_boxes = instances.gt_masks.get_bounding_boxes()
    return {"image": torch.rand(3, 64, 64) * 255, "instances": instances}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("empty_count", [1, 2])
@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_batch_with_empty_images_has_finite_gradients(name, empty_count, autocast):
    network = load_pretrained_model(name).network.train()
    torch.manual_seed(0)
    batch = [make_training_input(0 if index < empty_count else 1) for index in range(2)]
    if name == "dirunet":
        for inputs in batch[:empty_count]:
            del inputs["instances"]
            inputs["sem_seg"] = torch.full((64, 64), 255, dtype=torch.uint8)
    with EventStorage(), torch.autocast("cpu", enabled=autocast):
        loss = sum(network(batch).values())
    loss.backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert loss.isfinite()
    assert torch.cat([gradient.flatten() for gradient in gradients]).isfinite().all()


@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_nan_image_yields_no_instances(name):
    (output,) = load_pretrained_model(name).network([{"image": torch.full((3, 65, 97), torch.nan)}])
    assert len(output["instances"]) == 0


@pytest.mark.parametrize(
    ("name", "layer_name"),
    [
        ("rt", "proposal_generator.rpn_head.objectness_logits"),
        ("rt", "roi_heads.box_predictor.cls_score"),
        ("rt", "roi_heads.box_predictor.bbox_pred"),
        ("dirunet", "sem_seg_head.predictor"),
    ],
)
def test_nan_network_output_yields_no_instances(name, layer_name, image):
    network = load_pretrained_model(name).network
    inputs = [{"image": torch.tensor(image).permute(2, 0, 1)}]
    assert len(network(inputs)[0]["instances"]) > 1
    network.get_submodule(layer_name).bias.data.fill_(torch.nan)
    assert len(network(inputs)[0]["instances"]) == 0


@pytest.mark.parametrize("name", ["rt", "dirunet"])
def test_image_that_the_loader_resized_is_not_resized_again(name, image):
    model = load_pretrained_model(name)
    frame = torch.tensor(model.spec.preprocessing(image)).permute(2, 0, 1)
    (output,) = model.network([{"image": frame, "height": 180, "width": 250}])
    expected = Segmenter.load(name, "torch")(image, 0.05).to_instances()
    assert len(expected) > 1
    assert torch.equal(output["instances"].pred_masks, expected.pred_masks)


def test_semantic_output_has_the_requested_size(image):
    inputs = {"image": torch.tensor(image).permute(2, 0, 1), "height": 360, "width": 500}
    (output,) = load_pretrained_model("dirunet").network([inputs])
    assert output["sem_seg"].shape == (2, 360, 500)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"INPUT.FORMAT": "RGB", "TEST.DETECTIONS_PER_IMAGE": 3},
        {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN", "MODEL.RPN.POST_NMS_TOPK_TEST": 30},
        {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"},
    ],
    ids=["coal heads", "rgb and top-k", "detectron2 rpn", "detectron2 roi heads"],
)
def test_stored_generalized_rcnn_matches_default_predictor(overrides, image, tmp_path):
    plain_overrides = {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN", "INPUT.SCALE": 0.0, "INPUT.MIN_SIZE_TEST": 150}
    model = load_pretrained_model("rt", plain_overrides | overrides)
    if "MODEL.ROI_HEADS.NAME" in overrides:  # these heads pool masks from another level than the weights expect
        model.network.roi_heads.mask_head.predictor.bias.data += 20
    model.save(tmp_path / "model_final.pth")
    predictor = DefaultPredictor(model.cfg)
    DetectionCheckpointer(predictor.model).load(str(tmp_path / "model_final.pth"))
    expected = predictor(image)["instances"]
    expected = expected[expected.pred_masks.flatten(1).any(dim=1)]

    segmenter = Segmenter.load(tmp_path / "model_final.pth", "torch")
    actual = segmenter(image, segmenter.spec.min_score).to_instances()
    assert type(segmenter.backend.network) is GeneralizedRCNN
    assert len(actual) == len(expected) > 2
    assert actual.scores.numpy() == pytest.approx(expected.scores.numpy(), abs=1e-4)
    assert (actual.pred_masks != expected.pred_masks).sum() < 0.002 * expected.pred_masks.sum()


def test_generalized_rcnn_is_not_exportable(tmp_path):
    load_pretrained_model("rt", {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}).save(tmp_path / "model.safetensors")
    with pytest.raises(CoalError, match=r"only a CoalRCNN.*--backend torch"):
        Segmenter.load(tmp_path, "openvino")


@torch.no_grad()
def test_coal_rcnn_score_is_the_class_probability_fused_with_objectness_and_mask_quality(image):
    model = load_pretrained_model("rt")
    network = model.network
    frame = np.ascontiguousarray(image[:160, :160])  # one pass, without padding
    images = network.preprocess_image([{"image": torch.tensor(frame).permute(2, 0, 1)}])
    features = network.backbone(images.tensor)
    proposals, _ = network.proposal_generator(images, features)
    (candidates,) = network.roi_heads.forward_with_given_boxes(
        features, network.roi_heads.predict_candidates(features, proposals)
    )
    scores = fuse_objectness(candidates.scores, proposals[0].objectness_logits.sigmoid()).numpy()
    scores = apply_mask_quality(scores, candidates.pred_masks[:, 0].numpy())

    config = replace(model.spec.postprocess_config, size_penalty=0, min_coarse_fraction=0)
    lumps = Segmenter(TorchBackend(network), replace(model.spec, postprocess_config=config))(frame, 0.5)
    assert len(lumps) > 1
    assert np.abs(lumps.scores[:, None] - scores).min(axis=1).max() < 1e-4


def test_disabled_tuning_runs_the_semantic_network_once(image):
    call_counts = {}
    for enabled in (True, False):
        network = load_pretrained_model("dirunet", {"MODEL.TUNING.ENABLED": enabled, "INPUT.SCALE": 1.0}).network
        calls = []
        network.backbone.register_forward_hook(lambda *arguments, calls=calls: calls.append(None))
        network([{"image": torch.tensor(image).permute(2, 0, 1)}])
        call_counts[enabled] = len(calls)
    assert call_counts == {True: 2, False: 1}


@pytest.mark.parametrize("config", ["mfccm_mask_rcnn.yaml", "mfccm_mask_rcnn_rt.yaml", "paper/ablation_d.yaml"])
def test_merge_from_file_builds_a_two_class_model(config):
    network = build_from_config_file(config)
    assert type(network.backbone).__name__ == "HRFPN"
    assert network.roi_heads.box_predictor.cls_score.out_features == 3


@pytest.mark.parametrize(
    ("config", "expected"), [("paper/dirunet.yaml", False), ("dirunet.yaml", True), ("mfccm_mask_rcnn_rt.yaml", True)]
)
def test_paper_config_has_no_contrast_stem(config, expected):
    assert any(isinstance(layer, ContrastConv) for layer in build_from_config_file(config).modules()) == expected


def test_importing_the_package_adds_no_warning_filter():
    script = """
import warnings
def record_filter(*arguments, **keywords):
    import sys
    assert not sys._getframe(1).f_globals["__name__"].startswith("coal_d2")
warnings.filterwarnings = warnings.simplefilter = record_filter
import coal_d2.modeling, coal_d2.export.bundle
"""
    subprocess.run([sys.executable, "-c", script], check=True)
