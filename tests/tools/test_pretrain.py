from itertools import chain

import pytest

from coal_d2.data.reader import read_dataset
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation


def test_heaps_of_small_lumps_are_not_upsampled(import_tool, tmp_path):
    write_simulated_dataset(Simulation("heap", 160, 128, size_mm=30), tmp_path / "source", {"train": 1})
    samples = list(read_dataset(tmp_path / "source"))
    import_tool("pretraining_data").write_heap_dataset(samples, tmp_path / "heaps", scales=(0.5, 1, 2))
    scaled_samples = read_dataset(tmp_path / "heaps").splits["train"]
    assert [sample.width for sample in scaled_samples] == [80, 160]
    assert 0 < len(scaled_samples[0].instances) < len(scaled_samples[1].instances)


@pytest.mark.parametrize("model_name", ["rt", "dirunet"])
def test_recipe_overrides_are_valid_config_values(import_tool, model_name):
    from coal_d2.training.config import load_config

    pretrain = import_tool("pretrain")
    recipe = pretrain.RECIPES[model_name]
    overrides = pretrain.COMMON_OVERRIDES | recipe.overrides
    cfg = load_config(recipe.config_file, list(chain.from_iterable(overrides.items())))
    assert overrides["SOLVER.MAX_ITER"] == cfg.SOLVER.MAX_ITER
