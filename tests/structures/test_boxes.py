import numpy as np
import pytest

from coal_d2.structures.boxes import compute_box_area, compute_box_intersection, compute_box_iou

BOXES = np.array([[0, 0, 10, 10], [5, 0, 15, 20], [20, 30, 25, 35]], np.float32)


def test_area():
    assert compute_box_area(BOXES).tolist() == [100, 200, 25]


def test_intersection_is_zero_for_diagonally_separated_boxes():
    assert compute_box_intersection(BOXES[0], BOXES).tolist() == [100, 50, 0]


def test_iou_broadcasts_pairwise():
    np.testing.assert_allclose(compute_box_iou(BOXES[:2, None], BOXES), [[1, 0.2, 0], [0.2, 1, 0]])


def test_iou_of_degenerate_boxes_is_zero():
    assert compute_box_iou(np.zeros((1, 4)), np.zeros((1, 4))).tolist() == [0]


def test_iou_of_empty_set_keeps_shape():
    assert compute_box_iou(BOXES[:0, None], BOXES).shape == (0, 3)


def test_tensor_iou_matches_detectron2():
    structures = pytest.importorskip("detectron2.structures")
    import torch

    boxes = torch.from_numpy(BOXES)
    expected = structures.pairwise_iou(structures.Boxes(boxes), structures.Boxes(boxes))
    torch.testing.assert_close(compute_box_iou(boxes[:, None], boxes), expected)
