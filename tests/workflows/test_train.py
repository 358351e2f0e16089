import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from detectron2.engine.hooks import CallbackHook
from helpers import QUICK, ROOT, read_json_file, train_briefly

from coal_d2 import CoalError, train_model
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.checkpoint.training_checkpoints import list_checkpoints, read_last_checkpoint
from coal_d2.data.reader import read_dataset
from coal_d2.io.output import lock_directory
from coal_d2.workflows.train import evaluate_run

DIVERGING = ["SOLVER.MAX_ITER", 50, "SOLVER.BASE_LR", 1e30]
# The wide config at a size that trains quickly.
SMALL_WIDE = {
    "MODEL.MFCCM.WIDTHS": [48, 80, 112, 144],
    "MODEL.MFCCM.DEPTHS": [1, 1, 2, 3],
    "MODEL.HRFPN.OUT_CHANNELS": 48,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 160,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 48,
    "INPUT.SCALE": 0.75,
    "INPUT.PATCH_SIZE": 128,
    "MODEL.DEVICE": "cpu",
    "SEED": 0,
}


@pytest.fixture(scope="module")
def finished_run(belt_data, tmp_path_factory):
    return train_briefly(belt_data, tmp_path_factory.mktemp("run"), "SOLVER.MAX_ITER", 6, "SOLVER.CHECKPOINT_PERIOD", 3)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(("config_file", "iterations"), [("mfccm_mask_rcnn_rt", 200), ("dirunet", 400)])
def test_model_overfits_two_images_from_random_weights(config_file, iterations, belt_data, tmp_path):
    dataset = read_dataset(belt_data)
    dataset.splits = dict.fromkeys(("train", "val"), dataset.splits["train"][:2])
    overrides = ["MODEL.WEIGHTS", "", "SOLVER.MAX_ITER", iterations, "INPUT.AUGMENT.ZOOM", 1]
    if config_file == "dirunet":
        overrides += ["INPUT.PATCH_SIZE", 64]
    result = train_briefly(dataset, tmp_path, *overrides, config_file=config_file)
    assert result.report["segm_agnostic"]["AP50"] > 80


def test_run_writes_its_report_plots_and_events(finished_run):
    directory = finished_run.output_directory
    assert finished_run.report["segm"]["AP"] > 20
    assert read_json_file(directory / "inference/report.json") == finished_run.report
    assert [path.stem for path in finished_run.plot_paths] == ["confusion_matrix", "pr_curve", "training_curves"]
    assert list(directory.glob("events.out.tfevents.*"))


def test_log_names_the_departures_the_best_iteration_and_the_split(finished_run):
    log = (finished_run.output_directory / "log.txt").read_text()
    assert "SOLVER.OPTIMIZER 'Muon' (paper: 'SGD')" in log
    assert "The best model is that of iteration 6 of 6" in log
    assert "on the val split" in log


def test_final_report_is_on_the_test_split(belt_data, tmp_path):
    dataset = read_dataset(belt_data)
    samples = dataset.splits["val"]
    dataset = replace(dataset, splits=dataset.splits | {"val": samples[:4], "test": samples[4:]})
    report = train_briefly(dataset, tmp_path).report
    assert (report["split"], report["images"]) == ("test", 2)


@pytest.mark.parametrize("file_name", ["model.safetensors", "model_final.pth"])
def test_eval_only_reproduces_the_report(file_name, finished_run, belt_data, tmp_path):
    overrides = {"MODEL.WEIGHTS": finished_run.output_directory / file_name, "OUTPUT_DIR": tmp_path}
    report = evaluate_run(belt_data, overrides=overrides)
    assert report["segm"]["AP"] == pytest.approx(finished_run.report["segm"]["AP"], abs=0.01)


def test_eval_only_is_strict(finished_run, belt_data, tmp_path):
    overrides = {"MODEL.WEIGHTS": finished_run.output_directory / "model.safetensors", "OUTPUT_DIR": tmp_path}
    with pytest.raises(CoalError, match="box_head"):
        evaluate_run(belt_data, overrides=overrides | {"MODEL.ROI_BOX_HEAD.FC_DIM": 64})


def test_registered_data_sets_train_with_worker_processes(belt_data, tmp_path):
    for split in ("train", "val"):
        register_coco_instances(f"custom_{split}", {}, str(belt_data / f"{split}.json"), str(belt_data / split))
    names = ["DATASETS.TRAIN", "('custom_train',)", "DATASETS.TEST", "('custom_val',)"]
    result = train_model(None, tmp_path, overrides=[*QUICK, *names, "DATALOADER.NUM_WORKERS", 1, "SOLVER.EPOCHS", 1])
    assert result.report["images"] == 6
    assert read_last_checkpoint(tmp_path)["iteration_count"] == 4


def test_resume_restores_the_weights_the_average_and_the_optimizer(run_copy, belt_data):
    checkpoint = read_last_checkpoint(run_copy)
    restored = {}

    def record_state(trainer):
        restored.update(trainer.state_dict(), model=trainer.model.state_dict(), start_iter=trainer.start_iter)
        restored["average"] = next(hook for hook in trainer._hooks if hasattr(hook, "average_model")).average_model

    train_model(belt_data, run_copy, resume=True, hooks=[CallbackHook(before_train=record_state)])
    assert restored["start_iter"] == 6
    assert restored["hooks"] == checkpoint["trainer"]["hooks"]
    assert len(restored["optimizer"]["state"]) > 50
    torch.testing.assert_close(restored["optimizer"]["state"], checkpoint["trainer"]["optimizer"]["state"])
    torch.testing.assert_close(restored["model"], checkpoint["model"])
    torch.testing.assert_close(restored["average"].state_dict(), checkpoint["average"])


def test_nan_loss_leaves_the_best_model(run_copy, belt_data):
    expected = (run_copy / "model.safetensors").read_bytes()
    with pytest.raises(CoalError, match=r"NaN.*BASE_LR"):
        train_briefly(belt_data, run_copy, *DIVERGING, resume=True)
    assert (run_copy / "model.safetensors").read_bytes() == expected


def test_earlier_run_requires_resume_or_overwrite(run_copy, belt_data):
    with pytest.raises(CoalError, match="--overwrite"):
        train_briefly(belt_data, run_copy)


@pytest.mark.parametrize("typo", [["SOLVER.OPTIMIZER", "AdamV"], ["SOLVER.LR_SCHEDULER_NAME", "WarmupCosinLR"]])
def test_invalid_config_overwrites_nothing(typo, run_copy, belt_data):
    expected = read_visible_files(run_copy)
    with pytest.raises(CoalError, match=typo[1]):
        train_briefly(belt_data, run_copy, *typo, overwrite=True)
    assert read_visible_files(run_copy) == expected


def test_earlier_run_remains_until_its_replacement_has_finished(run_copy, belt_data):
    earlier_files = read_visible_files(run_copy)
    with pytest.raises(CoalError, match="NaN"):
        train_briefly(belt_data, run_copy, *DIVERGING, overwrite=True)
    assert earlier_files.items() <= read_visible_files(run_copy).items()

    train_briefly(belt_data, run_copy, "SOLVER.BASE_LR", 0.01, resume=True)
    assert [path.name for path in list_checkpoints(run_copy)] == ["model_0000000.pth", "model_0000002.pth"]
    assert "MAX_ITER: 2\n" in (run_copy / "config.yaml").read_text()
    assert not (run_copy / "replacement").exists()


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.json", "model_final.pth", "inference/coco_instances_results.json"]
)
def test_user_files_are_never_replaced(name, options, belt_data, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("SOLVER: {BASE_LR: 0.005}")
    with pytest.raises(CoalError, match=f"{name}: was not written by coal-d2"):
        train_briefly(belt_data, tmp_path, **options)
    assert read_visible_files(tmp_path) == {tmp_path / name: b"SOLVER: {BASE_LR: 0.005}"}


def test_two_runs_cannot_use_one_directory(run_copy, belt_data):
    with lock_directory(run_copy), pytest.raises(CoalError, match="another run"):
        train_model(belt_data, run_copy, resume=True)


def test_frozen_stages_and_biases_do_not_change(finished_run, belt_data, tmp_path):
    path = finished_run.output_directory / "model.safetensors"
    frozen = ["MODEL.BACKBONE.FREEZE_AT", 2, "SOLVER.BIAS_LR_FACTOR", 0]
    train_briefly(belt_data, tmp_path, "MODEL.WEIGHTS", str(path), *frozen)
    initial_state = TrainedModel.load(path).network.state_dict()
    final_state = read_last_checkpoint(tmp_path)["model"]
    changed_keys = {key for key in initial_state if not torch.equal(initial_state[key], final_state[key])}
    assert not [key for key in changed_keys if key.endswith(".bias") or "bottom_up.stages.0." in key]
    assert {key for key in initial_state if "bottom_up.stages.1." in key and key.endswith(".weight")} <= changed_keys


def test_run_resumes_with_new_layers_in_a_frozen_stage(belt_data, tmp_path):
    train_briefly(belt_data, tmp_path, "MODEL.MFCCM.DEPTHS", [2, 1, 2, 2], "MODEL.BACKBONE.FREEZE_AT", 2)
    train_model(belt_data, tmp_path, overrides={"SOLVER.MAX_ITER": 3}, resume=True)
    trainable_keys = read_last_checkpoint(tmp_path)["trainable_keys"]
    assert "backbone.bottom_up.stages.0.2.units.0.weight" in trainable_keys
    assert "backbone.bottom_up.stages.0.1.units.0.weight" not in trainable_keys


def test_wide_config_trains_exactly_max_iter_steps_from_widened_weights(belt_data, tmp_path):
    overrides = SMALL_WIDE | {"SOLVER.MAX_ITER": 2}
    result = train_model(belt_data, tmp_path, config_file="mfccm_mask_rcnn", overrides=overrides)
    assert result.report["segm_agnostic"]["AP50"] > 70
    assert read_last_checkpoint(tmp_path)["iteration_count"] == 2
    assert not (tmp_path / "narrow").exists()


def test_wide_config_without_a_step_count_starts_from_a_narrow_run(belt_data, tmp_path, monkeypatch):
    monkeypatch.setattr("coal_d2.training.dataset_defaults._SHORT_SCHEDULE", (0, 1, 1))
    overrides = SMALL_WIDE | {"SOLVER.NARROW_RUN.MAX_ITER": 2}
    train_model(belt_data, tmp_path, config_file="mfccm_mask_rcnn", overrides=overrides)
    narrow_report = read_json_file(tmp_path / "narrow/inference/report.json")
    assert read_last_checkpoint(tmp_path / "narrow")["iteration_count"] == 2
    assert f"Validation at iter 0: mask AP {narrow_report['segm']['AP']:.1f}" in (tmp_path / "log.txt").read_text()


def test_lazy_config_trains_resumes_and_evaluates(belt_data, tmp_path):
    options = {"config_file": ROOT / "examples" / "lazy_config.py"}
    overrides = {
        "train.output_dir": tmp_path,
        "train.seed": 0,
        "train.eval_period": 1,
        "model.backbone.bottom_up.widths": [6, 6, 6, 6],
        "model.roi_heads.batch_size_per_image": 8,
        "model.proposal_generator.post_nms_topk": [8, 2],
        "dataloader.train.total_batch_size": 2,
        "dataloader.train.mapper.augmentations.0.short_edge_length": [64],
        "dataloader.test.mapper.augmentations.0.short_edge_length": 64,
    }
    train_model(belt_data, overrides=overrides | {"train.max_iter": 2}, **options)
    with pytest.raises(CoalError, match="earlier run"):
        train_model(belt_data, overrides=overrides, **options)
    result = train_model(belt_data, overrides=overrides | {"train.max_iter": 3}, resume=True, **options)

    records = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert [record["iteration"] for record in records if "total_loss" in record] == [0, 1, 2]
    assert result.report["images"] == 6
    assert evaluate_run(belt_data, overrides=overrides, **options) == result.report
    assert torch.load(tmp_path / "model_final.pth")["model"]["roi_heads.box_predictor.cls_score.bias"].shape == (3,)


def test_log_file_lists_the_layers_that_have_no_initial_weights(belt_data, tmp_path):
    train_briefly(belt_data, tmp_path, "MODEL.MFCCM.DEPTHS", [1, 1, 2, 3])
    assert "stages.3.3.units.0" in (tmp_path / "log.txt").read_text()


def test_unusable_initial_weights_leave_no_run(belt_data, tmp_path):
    torch.save({"model": {"other.weight": torch.zeros(1)}}, tmp_path / "other.pth")
    with pytest.raises(CoalError, match="no tensor matches"):
        train_briefly(belt_data, tmp_path / "run", "MODEL.WEIGHTS", str(tmp_path / "other.pth"))
    assert not (tmp_path / "run").exists()


def test_overwrite_leaves_unrelated_runs_and_weights(finished_run, run_copy, belt_data):
    narrow_directory = shutil.copytree(finished_run, run_copy / "narrow")
    expected = read_visible_files(narrow_directory)
    (run_copy / "model_2027_best.pth").write_text("weights")
    train_briefly(belt_data, run_copy, overwrite=True)
    assert read_visible_files(narrow_directory) == expected
    assert (run_copy / "model_2027_best.pth").exists()


def test_narrow_run_does_not_adopt_an_unrelated_run(finished_run, belt_data, tmp_path):
    shutil.copytree(finished_run, tmp_path / "narrow")
    with pytest.raises(CoalError, match=r"narrow/.*was not written by coal-d2"):
        train_model(belt_data, tmp_path, config_file="mfccm_mask_rcnn", overrides=SMALL_WIDE)


def test_stale_manifest_does_not_cover_another_trainers_files(run_copy, belt_data):
    (run_copy / "config.yaml").write_text("SOLVER: {BASE_LR: 0.005}")
    with pytest.raises(CoalError, match=r"config\.yaml: was not written by coal-d2"):
        train_briefly(belt_data, run_copy, overwrite=True)


def test_resume_with_no_iteration_left_validates_the_last_weights(belt_data, tmp_path):
    interrupt = CallbackHook(after_step=lambda trainer: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train_briefly(belt_data, tmp_path, "SOLVER.MAX_ITER", 50, hooks=[interrupt])
    train_model(belt_data, tmp_path, overrides={"SOLVER.MAX_ITER": 1}, resume=True)
    assert TrainedModel.load(tmp_path / "model.safetensors").score > 0


def test_eval_only_follows_an_input_size_override(finished_run, belt_data, tmp_path):
    overrides = {"MODEL.WEIGHTS": finished_run.output_directory / "model.safetensors", "OUTPUT_DIR": tmp_path}
    report = evaluate_run(belt_data, overrides=overrides | {"INPUT.MIN_SIZE_TEST": 32})
    assert report["segm"]["AP"] < finished_run.report["segm"]["AP"] - 10
