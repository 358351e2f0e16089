from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from model_helpers import load_config, write_color_coded_sample

from coal_d2.training.data_loader import iter_training_batches


@pytest.fixture
def sample(tmp_path):
    return write_color_coded_sample(tmp_path)


def load_instances(config_file, overrides, samples, batch_count):
    """Return the `Instances` of each input in the first `batch_count` batches."""
    cfg = load_config(config_file, "SEED", 0, "DATALOADER.NUM_WORKERS", 0, *overrides)
    with closing(iter_training_batches(cfg, samples)) as batches:
        return [model_input["instances"] for batch in islice(batches, batch_count) for model_input in batch]


@pytest.mark.parametrize(("max_fraction", "expected_fraction"), [(0.2, 0.2), (1.0, 0.75)])
def test_empty_share_limits_fraction_of_empty_images(sample, max_fraction, expected_fraction):
    samples = [sample] * 4 + [replace(sample, annotations=[])] * 12
    overrides = ["DATALOADER.EMPTY_SHARE", max_fraction, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False]
    overrides += ["SOLVER.IMS_PER_BATCH", 80, "INPUT.SCALE", 0.5]
    batch_instances = load_instances("paper/ablation_d.yaml", overrides, samples, batch_count=1)
    assert np.mean([len(instances) == 0 for instances in batch_instances]) == expected_fraction


def test_balance_repeats_images_of_rare_class(sample):
    coal_sample = replace(sample, annotations=[sample.annotations[0]])
    gangue_sample = replace(sample, annotations=[sample.annotations[1]])
    overrides = ["DATALOADER.BALANCE", 0.5, "INPUT.SCALE", 0.3, "INPUT.PATCH_SIZE", 0, "SOLVER.IMS_PER_BATCH", 1]
    all_instances = load_instances("foreign.yaml", overrides, [coal_sample] * 9 + [gangue_sample], batch_count=24)
    classes = [instances.gt_classes.tolist() for instances in all_instances]
    assert classes.count([0]) == 18
    assert classes.count([1]) == 6
