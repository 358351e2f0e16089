import signal

import pytest
from detectron2.engine.hooks import CallbackHook
from toy_training import make_trainer

from coal_d2.training.hooks import CheckpointHook


@pytest.mark.parametrize(("minutes", "expected"), [(60, [0, 3, 5]), (0, [0, 1, 2, 3, 4, 5])])
def test_saves_at_the_start_periodically_and_at_the_end(minutes, expected):
    iteration_counts = []
    make_trainer(CheckpointHook(iteration_counts.append, period=3, period_minutes=minutes)).train(0, 5)
    assert iteration_counts == expected


def test_sigterm_saves_and_stops_after_the_current_iteration():
    iteration_counts = []
    signal_hook = CallbackHook(before_step=lambda trainer: trainer.iter == 1 and signal.raise_signal(signal.SIGTERM))
    trainer = make_trainer(signal_hook, CheckpointHook(iteration_counts.append, period=100, period_minutes=60))
    with pytest.raises(KeyboardInterrupt):
        trainer.train(0, 5)
    assert iteration_counts == [0, 2]
