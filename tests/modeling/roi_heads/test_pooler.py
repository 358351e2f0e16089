import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes

from coal_d2.modeling.roi_heads.pooler import TablePooler


@pytest.mark.parametrize(("strides", "sampling_ratio"), [((4, 8, 16, 32), 2), ((8,), 1)])
def test_outputs_and_gradients_match_roi_align(strides, sampling_ratio):
    torch.manual_seed(0)
    features = [torch.randn(3, 5, 512 // stride, 640 // stride, requires_grad=True) for stride in strides]
    top_left = torch.rand(40, 2) * 500 - 30
    bottom_right = top_left + torch.rand(40, 1) ** 2 * 600 + torch.rand(40, 2) * 20
    box_lists = [Boxes(boxes) for boxes in torch.cat([top_left, bottom_right], 1).split([25, 0, 15])]

    actual = TablePooler(7, strides, sampling_ratio)(features, box_lists)
    expected = ROIPooler(7, [1 / stride for stride in strides], sampling_ratio, "ROIAlignV2")(features, box_lists)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)

    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, features, grad_output)
    expected_gradients = torch.autograd.grad(expected, features, grad_output)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=0)
