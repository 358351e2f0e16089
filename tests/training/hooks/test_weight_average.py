import pytest
from toy_training import LinearLossModel, make_trainer

from coal_d2.training.hooks import WeightAverage


@pytest.mark.parametrize(("decay", "expected_lag"), [(0.0, 0), (0.5, 1), (0.8, 4)])
def test_average_lags_a_linear_trend_by_its_time_constant(decay, expected_lag):
    model = LinearLossModel()
    hook = WeightAverage(model, decay)
    make_trainer(hook, model=model).train(0, 200)
    assert hook.average_model.weight.item() == pytest.approx(200 - expected_lag, abs=0.01)
