import numpy as np
import pytest

from coal_d2.structures.masks import (
    CroppedMask,
    compute_expected_iou,
    compute_mask_iou,
    fill_largest_component,
    paint_masks,
    paste_mask,
    split_id_map,
    suppress_overlapping_masks,
)


def make_row_mask(start, stop):
    return CroppedMask(start, 0, np.ones((1, stop - start), bool))


@pytest.mark.parametrize("box", [(10.3, 5.8, 70.1, 60.4), (-8.0, 30.5, 25.2, 90.0)])
def test_paste_mask_matches_detectron2(box):
    mask_ops = pytest.importorskip("detectron2.layers.mask_ops")
    import torch

    noise = torch.rand(1, 1, 5, 5, generator=torch.manual_seed(0))
    probabilities = torch.nn.functional.interpolate(noise, 28, mode="bilinear")[0]
    expected = mask_ops.paste_masks_in_image(probabilities, torch.tensor([box]), (80, 90))[0].numpy()
    crop = paste_mask(probabilities[0].numpy(), box, (80, 90))
    actual = paint_masks(np.zeros((80, 90), bool), [crop], [True])
    assert (actual != expected).sum() <= 0.005 * expected.sum()


def test_uncertain_mask_has_lower_expected_iou():
    probabilities = np.zeros((2, 4, 4))
    probabilities[0, :2] = 1
    probabilities[1, :2] = 0.75
    probabilities[1, 2:] = 0.25
    assert compute_expected_iou(probabilities) == pytest.approx([1, 0.6], abs=1e-5)


@pytest.mark.parametrize(("start", "expected"), [(0, 1), (2, 1 / 3), (4, 0)])
def test_mask_iou(start, expected):
    assert compute_mask_iou(make_row_mask(0, 4), make_row_mask(start, start + 4)) == pytest.approx(expected)


def test_fill_largest_component_fills_holes_and_drops_fragments():
    expected = np.zeros((8, 8), bool)
    expected[:5, :5] = True
    mask = expected.copy()
    mask[2, 2] = False
    mask[7, 7] = True
    np.testing.assert_array_equal(fill_largest_component(mask), expected)


def test_split_id_map_skips_absent_ids():
    crops = split_id_map(np.array([[0, 3, 3], [1, 0, 3]]))
    assert {instance_id: crop.box for instance_id, crop in crops.items()} == {1: (0, 1, 1, 2), 3: (1, 0, 3, 2)}
    assert crops[3].mask.tolist() == [[True, True], [False, True]]


def test_paint_masks_overwrites_only_mask_pixels():
    canvas = np.zeros((1, 5), int)
    crops = [make_row_mask(0, 3), CroppedMask(1, 0, np.array([[True, False, True]]))]
    assert paint_masks(canvas, crops, [1, 2]) is canvas
    assert canvas.tolist() == [[1, 2, 1, 2, 0]]


def test_suppression_returns_visible_pixels_in_priority_order():
    crops = [make_row_mask(0, 4), make_row_mask(3, 7)]
    visible_masks = suppress_overlapping_masks(crops, [1, 0], (1, 10), max_overlap_ratio=0.5)
    assert list(visible_masks) == [1, 0]
    assert visible_masks[0].tolist() == [[True, True, True, False]]
    assert crops[0].mask.all()


@pytest.mark.parametrize(
    ("max_overlap_ratio", "min_visible_area", "expected"), [(0.5, 2, [0, 1]), (0.49, 0, [0]), (1, 3, [0])]
)
def test_suppression_thresholds_are_inclusive(max_overlap_ratio, min_visible_area, expected):
    crops = [make_row_mask(0, 4), make_row_mask(2, 6)]
    visible_masks = suppress_overlapping_masks(
        crops, [0, 1], (1, 10), max_overlap_ratio=max_overlap_ratio, min_visible_area=min_visible_area
    )
    assert list(visible_masks) == expected


def test_suppressed_mask_occupies_no_pixels():
    crops = [make_row_mask(0, 4), make_row_mask(1, 6), make_row_mask(4, 6)]
    assert list(suppress_overlapping_masks(crops, range(3), (1, 10), max_overlap_ratio=0.5)) == [0, 2]
