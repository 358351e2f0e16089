"""Runs that earlier releases wrote resume with their optimizer state."""

import shutil

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import SimpleTrainer
from helpers import ROOT
from toy_training import LinearLossModel, make_trainer

from coal_d2 import add_coal_config, train_model
from coal_d2.checkpoint.training_checkpoints import Checkpointer, read_last_checkpoint


@pytest.mark.parametrize(
    ("name", "iteration_count"),
    [("formats_v1/detector", 400), ("formats_v1/semantic", 400), ("formats_v4/run", 31)],
)
def test_stored_run_resumes_with_its_optimizer(name, iteration_count, belt_data, tmp_path):
    directory = shutil.copytree(ROOT / "tests" / name, tmp_path / "run")
    stored_states = read_last_checkpoint(directory)["trainer"]["optimizer"]["state"]
    result = train_model(belt_data, directory, overrides={"SOLVER.MAX_ITER": iteration_count + 1}, resume=True)
    assert result.report["segm_agnostic"]["AP50"] > 50

    checkpoint = read_last_checkpoint(directory)
    assert checkpoint["iteration_count"] == iteration_count + 1
    states = checkpoint["trainer"]["optimizer"]["state"]
    assert states.keys() == stored_states.keys()
    for index, state in states.items():
        stored_state = stored_states[index]
        if "velocity" in state:
            assert state["velocity"].shape == stored_state["velocity"].shape
        else:
            assert 0 <= state["step"] - stored_state["step"] <= 1
            assert (state["exp_avg_sq"] >= 0.99 * stored_state["exp_avg_sq"]).all()


@pytest.mark.parametrize("name", ["formats_v1/detector", "formats_v4/run", "formats_v4/grown"])
def test_stored_config_loads_with_plain_merge_from_file(name):
    cfg = get_cfg()
    add_coal_config(cfg)
    cfg.merge_from_file(str(ROOT / "tests" / name / "config.yaml"))
    assert cfg.MODEL.BACKBONE.NAME == "build_mfccm_hrfpn_backbone"
    assert "STRANDS" not in cfg.SOLVER


def test_checkpoint_in_detectron2_format_resumes(tmp_path):
    """LazyConfig runs of release 0.3 wrote this format."""

    model = LinearLossModel()
    simple_trainer = SimpleTrainer(model, [1.0] * 3, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5))
    simple_trainer.train(0, 3)
    DetectionCheckpointer(model, str(tmp_path), trainer=simple_trainer).save("model_final", iteration=2)

    trainer = make_trainer()
    checkpoint = read_last_checkpoint(tmp_path)
    Checkpointer(tmp_path, trainer.model, LinearLossModel(), trainer, ["coal"]).restore(checkpoint)
    assert checkpoint["iteration_count"] == 3
    assert trainer.model.weight.item() == model.weight.item()
    assert trainer.optimizer.state[trainer.model.weight]["momentum_buffer"].item() == -1.75
