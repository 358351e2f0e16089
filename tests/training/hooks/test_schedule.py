import time

import pytest
from detectron2.engine.hooks import CallbackHook
from toy_training import make_trainer

from coal_d2.training.hooks import LearningRateHook, PlateauDecay, TimeLimit


@pytest.fixture
def clock_hook(monkeypatch):
    """A hook that makes each iteration take two seconds on a mocked clock, which starts at 0."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return CallbackHook(after_step=lambda trainer: now.__setitem__(0, now[0] + 2))


def test_time_limit_ends_the_run(clock_hook):
    trainer = make_trainer(clock_hook, TimeLimit(minutes=1, start_time=0))
    trainer.train(0, 1000)
    assert trainer.iter == 30


def test_iteration_limit_ends_the_run_if_it_comes_first(clock_hook):
    trainer = make_trainer(clock_hook, TimeLimit(minutes=1, start_time=0))
    trainer.train(0, 10)
    assert trainer.iter == 10


def test_resumed_time_limit_counts_elapsed_and_reserved_time(clock_hook):
    time_limit = TimeLimit(minutes=1, start_time=0)
    time_limit.load_state_dict({"elapsed_seconds": 40.0, "reserved_seconds": 10.0, "seconds_per_iteration": 2.0})
    trainer = make_trainer(clock_hook, time_limit)
    trainer.train(20, 1000)
    assert trainer.iter == 25


def test_learning_rate_follows_the_multiplier():
    trainer = make_trainer(LearningRateHook(lambda iteration, max_iter: 1 - iteration / max_iter))
    trainer.train(0, 4)
    assert trainer.model.weight.item() == 1 + 0.75 + 0.5 + 0.25


def test_plateau_decays_only_while_the_metric_is_stale():
    scores = iter([1, 2, 2, 2, 3, 3, 3, 3])
    trainer = make_trainer(
        LearningRateHook(lambda iteration, max_iter: 1.0),
        CallbackHook(after_step=lambda trainer: trainer.storage.put_scalar("score", next(scores))),
        PlateauDecay("score", max_stale_iterations=2, gamma=0.1),
    )
    trainer.train(0, 8)
    rates = [rate for rate, _ in trainer.storage.history("lr").values()]
    assert rates == pytest.approx([1, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])
