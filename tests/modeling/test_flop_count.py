import pytest

from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.inference.loading import locate_model
from coal_d2.modeling.flop_count import count_gmacs


@pytest.mark.parametrize(("name", "fvcore_gmacs"), [("rt", 0.770), ("dirunet", 4.908)])
def test_count_matches_fvcore(name, fvcore_gmacs):
    network = TrainedModel.load(locate_model(name).model_path).network
    assert count_gmacs(network) == pytest.approx(fvcore_gmacs, rel=0.005)
