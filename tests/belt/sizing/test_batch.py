import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.belt.sizing.batch import Batch


def make_square_row(side, count, top):
    left_edges = range(8, 8 + 2 * side * count, 2 * side)
    return [(left, top, left + side, top + side) for left in left_edges]


# 16 small and 4 large squares, so that both sizes have the same total area.
TWO_SIZES = make_square_row(80, 16, 400) + make_square_row(160, 4, 1200)


def test_border_weights_remove_the_bias_towards_small_lumps():
    rng = np.random.default_rng(0)
    batch = Batch()
    for _ in range(300):
        boxes = []
        for side in (10, 80):
            corners = rng.integers(-100, 200, (25, 2))
            boxes += np.clip(np.hstack([corners, corners + side]), 0, 200).tolist()
        visible_boxes = [box for box in boxes if box[0] < box[2] and box[1] < box[3]]
        batch.add_image(make_box_lumps(visible_boxes, size=(200, 200)))
    unweighted_small_fraction = np.mean([lump.shape.feret_min < 50 for lump in batch.complete_lumps])
    assert unweighted_small_fraction > 0.68
    assert batch.compute_curves()["count"].compute_passing(50) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("loaded_fraction", "expected"), [(1, 0.5), (0, 1 / 3)], ids=["bed", "layer"])
def test_bed_is_weighted_by_area_and_layer_by_volume(loaded_fraction, expected, make_lumps_on_fines):
    batch = Batch()
    batch.add_image(make_lumps_on_fines(TWO_SIZES, loaded_fraction))
    curve = batch.compute_curves()["mass"]
    small_fraction = curve.weights[curve.sizes < 100].sum() / curve.weights.sum()
    assert small_fraction == pytest.approx(expected, abs=0.02)


def test_undetected_area_of_a_bed_is_distributed_by_count(make_lumps_on_fines):
    batch = Batch()
    batch.add_image(make_lumps_on_fines(TWO_SIZES))
    batch.coverage = batch.coverage._replace(load_area=2 * batch.coverage.lump_area, fines_area=0)
    assert batch.compute_curves()["mass"].compute_passing(100) == pytest.approx((0.5 + 16 / 20) / 2, abs=0.02)
