from dataclasses import replace

import pytest

from coal_d2.checkpoint.model_file import TrainedModel, build_network
from coal_d2.data.dataset import merge_classes
from coal_d2.data.reader import read_dataset
from coal_d2.training.solver import compute_lr_multiplier
from coal_d2.workflows.train.request import TrainingRequest
from coal_d2.workflows.train.yaml_run import setup_run

PRETRAINED_ANCHORS = [[17], [42], [102]]


def fill_config(data, *overrides, config_file="mfccm_mask_rcnn_rt"):
    return setup_run(TrainingRequest(config_file, ["MODEL.DEVICE", "cpu", *overrides], data))[0]


def test_class_count_follows_the_data(belt_data):
    dataset = read_dataset(belt_data)
    assert fill_config(replace(dataset, classes=("coal", "gangue", "wood"))).MODEL.ROI_HEADS.NUM_CLASSES == 3


def test_scale_and_anchors_follow_the_instance_size(belt_data):
    cfg = fill_config(belt_data, "INPUT.LUMP_SIZE", 22, "MODEL.WEIGHTS", "")
    assert pytest.approx(0.625, abs=0.13) == cfg.INPUT.SCALE
    assert len(cfg.MODEL.ANCHOR_GENERATOR.SIZES) == 3
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES[0][0] < 24


def test_initial_weights_supply_their_anchors(belt_data):
    assert fill_config(belt_data).MODEL.ANCHOR_GENERATOR.SIZES == PRETRAINED_ANCHORS
    assert fill_config(belt_data, "MODEL.WEIGHTS", "").MODEL.ANCHOR_GENERATOR.SIZES[0][0] > 25


@pytest.mark.parametrize(("config_file", "backbone"), [("dirunet", "DIRUNET"), ("mfccm_mask_rcnn_rt", "MFCCM")])
def test_initial_weights_supply_their_stem(config_file, backbone, belt_data, tmp_path):
    cfg = fill_config(belt_data, f"MODEL.{backbone}.CONTRAST_STEM", False, config_file=config_file)
    path = tmp_path / "plain.safetensors"
    TrainedModel(build_network(cfg, ""), cfg, ("coal", "gangue")).save(path)
    assert fill_config(belt_data, config_file=config_file).MODEL[backbone].CONTRAST_STEM
    assert not fill_config(belt_data, "MODEL.WEIGHTS", str(path), config_file=config_file).MODEL[backbone].CONTRAST_STEM


def test_explicit_values_are_not_replaced(belt_data):
    cfg = fill_config(belt_data, "INPUT.MIN_SIZE_TEST", "800", "TEST.DETECTIONS_PER_IMAGE", "100")
    assert (cfg.INPUT.SCALE, cfg.INPUT.MIN_SIZE_TRAIN, cfg.TEST.DETECTIONS_PER_IMAGE) == (0, (800,), 100)


def test_later_short_side_replaces_the_base_scale(belt_data):
    inputs = fill_config(belt_data, "INPUT.MIN_SIZE_TEST", 96, config_file="paper/dirunet").INPUT
    assert (inputs.SCALE, inputs.MIN_SIZE_TEST) == (0, 96)


def test_later_scale_replaces_the_base_short_side(belt_data):
    inputs = fill_config(belt_data, "INPUT.SCALE", 0.5, config_file="paper/neck_bifpn").INPUT
    assert (inputs.SCALE, inputs.MIN_SIZE_TRAIN) == (0.5, (96,))
    assert inputs.MIN_SIZE_TEST == 96  # a GeneralizedRCNN leaves resizing to Detectron2's loader


def test_enhancement_is_enabled_only_for_one_class(belt_data):
    assert not fill_config(belt_data, config_file="dirunet").INPUT.ENHANCE
    dataset = read_dataset(belt_data)
    splits = {split: merge_classes(samples) for split, samples in dataset.splits.items()}
    cfg = fill_config(replace(dataset, classes=("coal",), splits=splits), config_file="dirunet")
    assert cfg.INPUT.ENHANCE
    assert len(cfg.MODEL.PIXEL_MEAN) == 1


def test_wide_schedule_grows_with_the_instance_count(belt_data):
    dataset = read_dataset(belt_data)
    large_dataset = replace(dataset, splits=dataset.splits | {"train": dataset.splits["train"] * 40})
    small_solver = fill_config(dataset, config_file="mfccm_mask_rcnn").SOLVER
    large_solver = fill_config(large_dataset, config_file="mfccm_mask_rcnn").SOLVER
    assert small_solver.MAX_ITER < large_solver.MAX_ITER
    assert small_solver.NARROW_RUN.MAX_ITER < large_solver.NARROW_RUN.MAX_ITER


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], True),
        (["SOLVER.MINUTES", 10], True),
        (["SOLVER.MAX_ITER", 2], False),
        (["SOLVER.EPOCHS", 1], False),
        (["MODEL.WEIGHTS", ""], False),
    ],
)
def test_narrow_run_requires_pretrained_weights_and_no_step_count(overrides, expected, belt_data):
    assert expected == fill_config(belt_data, *overrides, config_file="mfccm_mask_rcnn").SOLVER.NARROW_RUN.ENABLED


def test_warmup_at_auto_ends_within_a_tenth_of_a_timed_run(belt_data):
    solver = fill_config(belt_data, "SOLVER.MINUTES", 10).SOLVER
    assert compute_lr_multiplier(solver, iteration=4, max_iter=40) > 0.95


def test_explicit_warmup_is_not_shortened(belt_data):
    solver = fill_config(belt_data, "SOLVER.MINUTES", 10, "SOLVER.WARMUP_ITERS", 50).SOLVER
    assert compute_lr_multiplier(solver, iteration=10, max_iter=100) < 0.2
