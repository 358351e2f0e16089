import pytest
from toy_training import make_trainer

from coal_d2.training.hooks import TimeLimit, ValidationHook


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"period": 4}, [4, 8, 10]),
        ({"count": 2}, [5, 10]),
        ({"validate_at_start": True}, [0, 10]),
    ],
)
def test_validation_iterations(options, expected):
    iteration_counts = []
    time_limit = TimeLimit(0, 0)
    time_limit.elapsed_seconds = 1000.0
    hook = ValidationHook(lambda count: iteration_counts.append(count) or {"score": 1.0}, time_limit, **options)
    make_trainer(hook).train(0, 10)
    assert iteration_counts == expected


def test_slow_validation_runs_only_at_the_end():
    iteration_counts = []
    time_limit = TimeLimit(0, 0)
    time_limit.elapsed_seconds = 100.0
    time_limit.reserved_seconds = 20.0
    hook = ValidationHook(lambda count: iteration_counts.append(count) or {}, time_limit, count=5)
    make_trainer(hook).train(0, 10)
    assert iteration_counts == [10]
