import pytest
import torch
from detectron2.layers import ShapeSpec

from coal_d2.modeling import MultiscaleMaskHead


@pytest.mark.parametrize("pooler_resolution", [14, 7])
def test_all_three_branches_contribute_to_logits(pooler_resolution):
    torch.manual_seed(0)
    head = MultiscaleMaskHead(ShapeSpec(channels=8), num_classes=2, conv_dim=8)
    logits = head.layers(torch.randn(3, 8, pooler_resolution, pooler_resolution))
    logits.square().sum().backward()
    assert logits.shape == (3, 2, 2 * pooler_resolution, 2 * pooler_resolution)
    assert all(parameter.grad.any() for parameter in head.parameters())
