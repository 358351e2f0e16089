import numpy as np
import pytest
import torch
import torchvision

from coal_d2.inference.box_decoding import apply_nms


@pytest.mark.parametrize("iou_threshold", [0.0, 0.3, 0.7, 1.0])
@pytest.mark.parametrize("box_count", [0, 1, 40, 2000])
def test_nms_equals_torchvision(box_count, iou_threshold):
    rng = np.random.default_rng(box_count)
    corners = rng.uniform(0, 300, (box_count, 2))
    scores = rng.permutation(box_count) + 1.0
    boxes = np.hstack([corners, corners + rng.uniform(5, 80, (box_count, 2))])
    expected = torchvision.ops.nms(torch.tensor(boxes), torch.tensor(scores), iou_threshold)
    assert apply_nms(boxes, scores, iou_threshold).tolist() == expected.tolist()
