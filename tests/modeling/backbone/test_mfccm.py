import pytest
import torch
from detectron2.config import LazyCall, instantiate
from detectron2.modeling import build_backbone
from model_helpers import import_attention_block, load_config

from coal_d2.modeling import MFCCM, MFCCMBlock
from coal_d2.modeling.backbone.mfccm import concatenate_and_shuffle


def test_shuffle_interleaves_groups():
    groups = torch.arange(6.0).view(1, 6, 1, 1).split(2, 1)
    assert concatenate_and_shuffle(groups).flatten().tolist() == [0, 2, 4, 1, 3, 5]


@pytest.mark.parametrize("branch_index", [0, 1, 2])
def test_branch_depends_only_on_itself_and_earlier_branches(branch_index):
    torch.manual_seed(0)
    x = torch.randn(1, 12, 9, 9, requires_grad=True)
    MFCCMBlock(12, branches=3)(x)[:, branch_index::3].square().sum().backward()
    has_gradient = [bool(gradient.any()) for gradient in x.grad.split(4, 1)]
    assert has_gradient == [input_index <= branch_index for input_index in range(3)]


def test_block_key_selects_registered_class():
    block_class = import_attention_block()
    backbone = build_backbone(load_config("mfccm_mask_rcnn_rt.yaml", "MODEL.MFCCM.BLOCK", block_class.__name__))
    assert {type(block) for stage in backbone.bottom_up.stages for block in stage[1:]} == {block_class}


def test_unregistered_block_error_names_key_and_option():
    with pytest.raises(ValueError, match=r"MODEL.MFCCM.BLOCK 'MissingBlock'.*--custom-imports"):
        build_backbone(load_config("mfccm_mask_rcnn_rt.yaml", "MODEL.MFCCM.BLOCK", "MissingBlock"))


def test_lazy_config_accepts_block_class():
    block_class = import_attention_block()
    backbone = instantiate(LazyCall(MFCCM)(widths=[6, 12, 18, 24], block_class=block_class))
    assert type(backbone.stages[0][1]) is block_class
