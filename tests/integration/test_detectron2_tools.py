"""Detectron2's tools on this project's runs and components, and Detectron2's heads in this project's trainer."""

import sys

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg, instantiate
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from detectron2.utils.env import seed_all_rng
from helpers import CONFIGS, FEW_ROIS, ROOT, run_command, train_briefly

from coal_d2 import CoalEvaluator, Segmenter, add_coal_config
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import evaluate_segmenter
from coal_d2.training.catalog import register_dataset
from coal_d2.workflows.train import evaluate_run

ROI_POLYGON = ["INPUT.BELT_OUTLINE", [[0, 0], [256, 0], [256, 190], [0, 190]]]
PYRAMID = [
    *("MODEL.RPN.IN_FEATURES", ["p2", "p3", "p4", "p5", "p6"]),
    *("MODEL.ROI_HEADS.IN_FEATURES", ["p2", "p3", "p4", "p5"]),
]
CASCADE = "MODEL: {ROI_HEADS: {NAME: CascadeROIHeads, IOU_THRESHOLDS: [0.5]}, ROI_MASK_HEAD: {IN_FEATURES: auto}}"
POINT_REND = """MODEL:
  ROI_HEADS: {NAME: %s}
  ROI_MASK_HEAD: {NAME: PointRendMaskHead, POINT_HEAD_ON: true, FC_DIM: 16}
  POINT_HEAD: {FC_DIM: 16, SUBDIVISION_STEPS: 3}
"""


def load_plain_config(path=None):
    """Load a config as another Detectron2 project would."""
    cfg = get_cfg()
    add_coal_config(cfg)
    if path:
        cfg.merge_from_file(str(path))
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def build_default_trainer(cfg, data, output_directory):
    register_dataset("default_trainer", read_dataset(data))
    cfg.DATASETS.TRAIN = ("default_trainer_train",)
    cfg.DATALOADER.NUM_WORKERS = 0
    cfg.INPUT.MASK_FORMAT = "bitmask"
    cfg.OUTPUT_DIR = str(output_directory)
    cfg.SOLVER.update(STEPS=(), WARMUP_ITERS=0, IMS_PER_BATCH=2, WEIGHT_DECAY=0.0)
    seed_all_rng(0)
    return DefaultTrainer(cfg)


@pytest.mark.parametrize(
    ("config_file", "overrides"),
    [
        ("mfccm_mask_rcnn_rt", ["INPUT.SCALE", 0.75, *ROI_POLYGON]),
        ("mfccm_mask_rcnn_rt", ["INPUT.MIN_SIZE_TEST", 128]),
        ("mfccm_mask_rcnn_rt", ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN"]),
        ("dirunet", []),
        ("dirunet", ["INPUT.ENHANCE", True]),
    ],
)
def test_default_predictor_and_test_loader_agree_with_evaluate(config_file, overrides, belt_data, tmp_path):
    train_briefly(belt_data, tmp_path, "SOLVER.BASE_LR", 1e-4, *overrides, config_file=config_file)
    dataset = read_dataset(belt_data)
    segmenter = Segmenter.load(tmp_path / "model_final.pth")
    assert segmenter.spec == Segmenter.load(tmp_path).spec
    expected, _ = evaluate_segmenter(segmenter, dataset.splits["val"], dataset.classes, None)
    assert expected["segm"]["AP"] > 10

    cfg = load_plain_config(tmp_path / "config.yaml")
    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    name = tmp_path.name
    register_coco_instances(name, {}, str(belt_data / "val.json"), str(belt_data / "val"))
    predictor = DefaultPredictor(cfg)
    evaluator = CoalEvaluator(name)
    for sample in dataset.splits["val"]:
        evaluator.process([{"file_name": str(sample.path)}], [predictor(sample.read_image())])
    predictor_metrics = evaluator.evaluate()
    loader = build_detection_test_loader(cfg, name, num_workers=0)
    loader_metrics = inference_on_dataset(predictor.model, loader, COCOEvaluator(name, output_dir=str(tmp_path)))
    for task in ("segm", "bbox"):
        assert predictor_metrics[task]["AP"] == pytest.approx(expected[task]["AP"], abs=0.3)
    assert loader_metrics["segm"]["AP"] == pytest.approx(expected["segm"]["AP"], abs=0.3)
    # COCOEvaluator scores a GeneralizedRCNN's regressed boxes, and this project's report scores its masks' boxes.
    if cfg.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
        assert loader_metrics["bbox"]["AP"] == pytest.approx(expected["bbox"]["AP"], abs=0.3)
    assert predictor_metrics["pixels"]["mIoU"] == pytest.approx(expected["pixels"]["mIoU"], abs=1)


@pytest.mark.parametrize(
    "config_text",
    [CASCADE, POINT_REND % "CoalROIHeads", POINT_REND % "StandardROIHeads"],
    ids=["cascade", "point_rend", "point_rend_in_standard_heads"],
)
def test_detectron2_heads_train_and_evaluate(config_text, belt_data, tmp_path, caplog):
    config_file = tmp_path / "heads.yaml"
    config_file.write_text(f"_BASE_: mfccm_mask_rcnn_rt.yaml\n{config_text}")
    overrides = ["MODEL.RPN.POST_NMS_TOPK_TEST", 30, "TEST.DETECTIONS_PER_IMAGE", 10, "SOLVER.MAX_ITER", 25]
    result = train_briefly(belt_data, tmp_path / "run", *overrides, config_file=config_file)
    assert result.report["segm_agnostic"]["AP50"] > 10
    assert evaluate_run(belt_data, overrides={"OUTPUT_DIR": tmp_path / "run"})["segm"] == result.report["segm"]
    assert Segmenter.load(result).backend.name == "torch"
    assert "slower" in caplog.text


def test_model_without_masks_is_scored_by_boxes_and_cannot_measure(belt_data, tmp_path):
    report = train_briefly(belt_data, tmp_path, "MODEL.MASK_ON", False, "VIS_PERIOD", 1).report
    assert report["bbox"]["AP50"] > 30
    assert "segm" not in report
    process = run_command("measure", belt_data / "val", "--model", tmp_path, "--output", tmp_path, ok=False)
    assert "no mask head" in process.stderr


@pytest.mark.parametrize("name", ["mfccm_mask_rcnn.yaml", "mfccm_mask_rcnn_rt.yaml", "paper/ablation_d.yaml"])
def test_plain_merge_from_file_describes_a_model_of_two_classes(name):
    model = build_model(load_plain_config(CONFIGS / name))
    assert type(model.backbone).__name__ == "HRFPN"
    assert model.roi_heads.box_predictor.cls_score.out_features == 3


@pytest.mark.parametrize(
    "overrides",
    [
        ["MODEL.BACKBONE.NAME", "build_mfccm_backbone"],
        ["MODEL.BACKBONE.NAME", "build_mfccm_fpn_backbone", *PYRAMID],
        ["MODEL.BACKBONE.NAME", "build_mfccm_hrfpn_backbone", *PYRAMID],
        ["MODEL.BACKBONE.NAME", "build_resnet_hrfpn_backbone", "MODEL.RESNETS.NORM", "BN", *PYRAMID],
        ["MODEL.BACKBONE.NAME", "build_timm_hrfpn_backbone", *PYRAMID],
        ["MODEL.ROI_MASK_HEAD.NAME", "MultiscaleMaskHead", "MODEL.RESNETS.NORM", "BN"],
        ["MODEL.ROI_HEADS.NAME", "CoalROIHeads", "MODEL.RESNETS.NORM", "BN"],
    ],
    ids=lambda overrides: overrides[1],
)
def test_component_alone_trains_under_default_trainer(overrides, belt_data, tmp_path):
    cfg = load_plain_config()
    cfg.MODEL.MASK_ON = True
    cfg.MODEL.ROI_HEADS.NAME = "StandardROIHeads"
    cfg.MODEL.ROI_BOX_HEAD.update(NAME="FastRCNNConvFCHead", NUM_FC=1, FC_DIM=16)
    cfg.merge_from_list(["INPUT.MIN_SIZE_TRAIN", (75,), "SOLVER.MAX_ITER", 2, *FEW_ROIS, *overrides])
    trainer = build_default_trainer(cfg, belt_data, tmp_path)
    component = trainer.model.backbone if "BACKBONE" in overrides[0] else trainer.model.roi_heads.mask_head
    if "mfccm" in overrides[1]:
        assert all(parameter.requires_grad for parameter in component.parameters())
    initial_weights = {
        name: parameter.detach().clone()
        for name, parameter in component.named_parameters()
        if parameter.requires_grad and parameter.ndim > 1
    }
    trainer.train()
    changed_count = sum(
        not torch.equal(weight, component.get_parameter(name)) for name, weight in initial_weights.items()
    )
    assert changed_count > 0.7 * len(initial_weights)
    assert 0 < trainer.storage.history("total_loss").latest() < float("inf")

    trainer.model.roi_heads.box_predictor.test_score_thresh = 0  # two iterations give no confident detection
    with torch.no_grad():
        (output,) = trainer.model.eval()([{"image": torch.rand(3, 67, 91) * 255}])
    assert len(output["instances"]) > 0
    assert output["instances"].pred_masks.shape[1:] == (67, 91)


@pytest.mark.parametrize("enhance", [False, True])
def test_dirunet_learns_under_default_trainer(enhance, belt_data, tmp_path):
    cfg = load_plain_config(CONFIGS / "dirunet.yaml")
    cfg.INPUT.update(MIN_SIZE_TRAIN=(48,), ENHANCE=enhance)
    cfg.SOLVER.update(MAX_ITER=30, BASE_LR=0.05)
    trainer = build_default_trainer(cfg, belt_data, tmp_path)
    trainer.train()
    for name in ("loss_sem_seg", "loss_core"):
        history = trainer.storage.history(name)
        assert 0 < history.avg(5) < 0.5 * history.values()[0][0]


def test_default_trainer_example(belt_data, tmp_path):
    command = [sys.executable, str(ROOT / "examples" / "stock_trainer.py")]
    process = run_command(belt_data, tmp_path, 2, command=command)
    assert (tmp_path / "model_final.pth").exists()
    assert "MultiscaleMaskHead" in process.stdout


def test_lazy_config_snippet_in_the_manual():
    section = (ROOT / "docs" / "reuse.md").read_text().partition("## LazyConfig")[2]
    model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
    exec(section.split("```")[1].removeprefix("python"), {"model": model})
    model.proposal_generator.post_nms_topk = (3, 3)
    with torch.no_grad():
        (output,) = instantiate(model).eval()([{"image": torch.rand(3, 67, 91) * 255}])
    assert len(output["instances"]) > 0
    assert output["instances"].pred_masks.shape[1:] == (67, 91)
