from dataclasses import replace

import pytest
from helpers import make_box_lumps

from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.composition import estimate_gangue_interval


@pytest.fixture
def batch():
    """1,000 lumps of equal mass, of which 20% are gangue."""
    batch = Batch()
    boxes = [(x, 10, x + 8, 18) for x in range(5, 55, 10)]
    for _ in range(200):
        batch.add_image(make_box_lumps(boxes, [1, 0, 0, 0, 0]))
    batch.mass_model = replace(batch.mass_model, densities={})
    return batch


def test_interval_reflects_sampling_error(batch):
    assert estimate_gangue_interval(batch) == pytest.approx([17.6, 22.6], abs=0.3)


def test_interval_includes_classification_error(batch):
    # 10% of the coal is classified as gangue, so a measured 20% corresponds to about 11%.
    batch.confusion_counts = {"coal": {"coal": 900, "gangue": 100}, "gangue": {"coal": 0, "gangue": 1000}}
    assert estimate_gangue_interval(batch) == pytest.approx([7.8, 20], abs=0.6)
