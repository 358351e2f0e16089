import pytest
import torch
from detectron2.config import LazyCall, instantiate

from coal_d2.modeling import HRFPN, MFCCM, StackedResidualPooling
from coal_d2.modeling.backbone.base import STAGE_NAMES, STAGE_STRIDES, BaseBackbone


class IdentityBackbone(BaseBackbone):
    """Returns its input, which is a dict of 4-channel features."""

    def __init__(self):
        super().__init__(STAGE_NAMES, [4] * 4, STAGE_STRIDES)

    def forward(self, features):
        return features


def make_features():
    return {
        name: torch.randn(2, 4, 96 // stride, 128 // stride, requires_grad=True)
        for name, stride in zip(STAGE_NAMES, STAGE_STRIDES)
    }


def test_all_16_paths_have_gradients():
    torch.manual_seed(0)
    neck = HRFPN(bottom_up=IdentityBackbone(), out_channels=8)
    inputs = make_features()
    outputs = neck(inputs)
    assert list(neck.paths) == ["p2", "p3", "p4", "p5"]
    for level, paths in neck.paths.items():
        loss = (outputs[level] * torch.randn_like(outputs[level])).sum()
        tensors = [*inputs.values(), *(path.weight for path in paths)]
        for gradient in torch.autograd.grad(loss, tensors, retain_graph=True):
            assert gradient.abs().max() > 1e-4


def test_p7_is_subsampled_from_p5():
    neck = HRFPN(bottom_up=IdentityBackbone(), out_channels=8, out_features=["p5", "p7"])
    outputs = neck(make_features())
    assert neck.output_shape()["p7"].stride == 128
    torch.testing.assert_close(outputs["p7"], outputs["p5"][..., ::4, ::4])


def test_unavailable_level_raises():
    with pytest.raises(ValueError, match=r"got out_features=\['p8'\]"):
        HRFPN(bottom_up=IdentityBackbone(), out_features=["p8"])


def test_srp_chains_pooling_steps():
    srp = StackedResidualPooling(1, norm="")
    for conv in srp.convs:
        torch.nn.init.ones_(conv.weight)
        torch.nn.init.zeros_(conv.bias)
    impulse = torch.zeros(1, 1, 9, 9)
    impulse[..., 4, 4] = 1
    assert srp(impulse)[0, 0, 4].tolist() == [0, 1, 1, 2, 4, 2, 1, 1, 0]


def test_lazy_config_builds_neck_for_odd_input_size():
    neck = instantiate(LazyCall(HRFPN)(bottom_up=LazyCall(MFCCM)(widths=[6, 12, 18, 24]), out_channels=8))
    assert neck(torch.randn(2, 3, 75, 101))["p3"].shape == (2, 8, 9, 13)
