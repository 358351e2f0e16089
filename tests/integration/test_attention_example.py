import copy

import pytest
import torch
from model_helpers import build_eval_network, import_attention_block

from coal_d2.export.fusion import fuse_layers
from coal_d2.modeling import MFCCMBlock


@pytest.fixture
def block_class():
    torch.manual_seed(0)
    return import_attention_block()


def test_block_starts_as_plain_block(block_class):
    plain_block = MFCCMBlock(16)
    attention_block = block_class(16)
    incompatible_keys = attention_block.load_state_dict(plain_block.state_dict(), strict=False)
    x = torch.randn(2, 16, 8, 8)
    assert incompatible_keys.unexpected_keys == []
    assert torch.equal(attention_block(x), plain_block(x))


def test_gate_has_gradient_at_initialization(block_class):
    block = block_class(64)
    block(torch.randn(2, 64, 8, 8)).square().sum().backward()
    assert block.excite.weight.grad.any()


@torch.no_grad()
def test_layer_fusion_preserves_outputs_of_trained_gate(block_class):
    network = build_eval_network("mfccm_mask_rcnn_rt.yaml", "MODEL.MFCCM.BLOCK", block_class.__name__)
    for name, parameter in network.named_parameters():
        if ".excite." in name:
            parameter.normal_()
    fused_network = copy.deepcopy(network).requires_grad_(False)
    fuse_layers(fused_network)
    images = torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(fused_network.backbone(images), network.backbone(images), atol=1e-4, rtol=1e-4)
