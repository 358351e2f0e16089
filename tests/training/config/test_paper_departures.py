import pytest

from coal_d2.training.config import load_config
from coal_d2.training.config.paper_departures import describe_paper_departures


@pytest.mark.parametrize("config_file", ["paper/ablation_d", "paper/dirunet"])
def test_paper_config_has_no_departures(config_file):
    (line,) = describe_paper_departures(load_config(config_file))
    assert "has the paper's network and recipe" in line


def test_departure_names_both_values():
    lines = describe_paper_departures(load_config("paper/ablation_d", ["SOLVER.OPTIMIZER", "AdamW"]))
    assert lines[1:] == ["  optimizer: SOLVER.OPTIMIZER 'AdamW' (paper: 'SGD')"]
