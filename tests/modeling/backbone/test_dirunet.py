import pytest
import torch
from fvcore.nn import FlopCountAnalysis
from torch.nn import functional as F

from coal_d2.modeling import CoalSemSegHead, DIRBlock, DIRUNet
from coal_d2.modeling.baselines.unets import UNet


def count_macs_and_parameters(backbone, in_channels):
    """Count as thop does: 4 operations for a normalized value and 11 for a bilinear one, where fvcore has 2 and 4."""
    network = torch.nn.Sequential(backbone, CoalSemSegHead(backbone.output_shape(), num_classes=1)).eval()
    macs_by_operator = FlopCountAnalysis(network, torch.zeros(1, in_channels, 128, 128)).by_operator()
    correction = macs_by_operator["batch_norm"] + macs_by_operator["upsample_bilinear2d"] * 7 / 4
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return sum(macs_by_operator.values()) + correction, parameter_count


def forward_in_paper_order(block, x, skip=None, upsample=None):
    """Replace `DIRBlock.forward`, upsampling before the 1x1 convolution."""
    if skip is None:
        hidden = block.activation(block.entry(x))
    else:
        hidden = block.activation(block.entry(F.interpolate(x, scale_factor=2.0, mode=upsample))) + skip
    out = block.pointwise(block.depthwise(hidden))
    return block.activation(out + hidden if block.residual else out)


def test_counting_convention_reproduces_published_unet_cost():
    assert count_macs_and_parameters(UNet(3), 3) == pytest.approx((16_361.72e6, 34.53e6), rel=0.005)


@pytest.mark.parametrize("upsample", ["bilinear", "nearest"])
def test_late_upsampling_matches_paper_order(upsample, monkeypatch):
    backbone = DIRUNet(upsample=upsample).eval()
    images = torch.randn(1, 1, 128, 128)
    actual = backbone(images)
    monkeypatch.setattr(DIRBlock, "forward", forward_in_paper_order)
    torch.testing.assert_close(actual, backbone(images))


@pytest.mark.parametrize(("upsample", "expected_macs"), [("bilinear", 392e6), ("nearest", 372e6)])
def test_cost_in_paper_order_matches_documentation(upsample, expected_macs, monkeypatch):
    monkeypatch.setattr(DIRBlock, "forward", forward_in_paper_order)
    cost = count_macs_and_parameters(DIRUNet(upsample=upsample), 1)
    assert cost == pytest.approx((expected_macs, 0.81e6), rel=0.005)


def test_bilinear_cost_is_near_published_cost(monkeypatch):
    monkeypatch.setattr(DIRBlock, "forward", forward_in_paper_order)
    assert count_macs_and_parameters(DIRUNet(upsample="bilinear"), 1) == pytest.approx((399e6, 0.77e6), rel=0.06)
