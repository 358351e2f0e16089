import math

import pytest
from detectron2.engine.hooks import CallbackHook
from toy_training import make_trainer

from coal_d2 import CoalError


def test_runs_exactly_the_remaining_iterations():
    trainer = make_trainer()
    trainer.train(2, 7)
    assert trainer.model.weight.item() == 5
    assert trainer.iter == 7


def test_hook_may_lower_max_iter():
    trainer = make_trainer(CallbackHook(after_step=lambda trainer: setattr(trainer, "max_iter", 3)))
    trainer.train(0, 100)
    assert trainer.model.weight.item() == 3


def test_nan_loss_stops_before_the_weights_change():
    trainer = make_trainer(batches=[1.0, math.nan])
    with pytest.raises(CoalError, match="NaN at iteration 1"):
        trainer.train(0, 5)
    assert trainer.model.weight.item() == 1


def test_restored_state_keeps_the_current_learning_rate():
    state = make_trainer().state_dict()
    trainer = make_trainer()
    trainer.optimizer.param_groups[0]["lr"] = 0.25
    trainer.load_state_dict(state)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.25
