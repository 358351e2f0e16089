import pytest
import torch
from detectron2.modeling import build_backbone
from model_helpers import import_attention_block, load_config

from coal_d2.modeling import MFCCM

WIDTHS = [6, 12, 18, 24]


def get_frozen_names(module):
    return [name for name, parameter in module.named_parameters() if not parameter.requires_grad]


def get_first_stage_names(backbone):
    return [name for name, _ in backbone.named_parameters() if name.startswith("stages.0.")]


@pytest.mark.parametrize("backbone_name", ["build_mfccm_backbone", "build_dirunet_backbone"])
@pytest.mark.parametrize(
    ("weights", "is_frozen"),
    [("", False), ("detectron2://ImageNetPretrained/MSRA/R-50.pkl", False), ("model_final.pth", True)],
)
def test_freeze_at_requires_weights_for_this_backbone(backbone_name, weights, is_frozen):
    overrides = ["MODEL.BACKBONE.NAME", backbone_name, "MODEL.MFCCM.WIDTHS", WIDTHS, "MODEL.WEIGHTS", weights]
    backbone = build_backbone(load_config("base_rcnn.yaml", "MODEL.BACKBONE.FREEZE_AT", 2, *overrides))
    assert bool(get_frozen_names(backbone)) == is_frozen


def test_loaded_stage_stays_frozen():
    backbone = MFCCM(widths=WIDTHS, freeze_at=2)
    backbone.load_state_dict(MFCCM(widths=WIDTHS).state_dict())
    assert get_frozen_names(backbone) == get_first_stage_names(backbone)


def test_frozen_norm_statistics_do_not_change_in_training():
    backbone = MFCCM(widths=WIDTHS, freeze_at=2).train()
    backbone(torch.randn(2, 3, 64, 64))
    assert not backbone.stages[0][1].units[0].norm.running_mean.any()
    assert backbone.stages[1][1].units[0].norm.running_mean.any()


def test_stage_missing_from_checkpoint_is_unfrozen(caplog):
    backbone = MFCCM(widths=WIDTHS, freeze_at=2)
    backbone.load_state_dict({"stem.conv1.weight": torch.zeros(64, 3, 7, 7)}, strict=False)
    assert get_frozen_names(backbone) == []
    assert all(module.training for module in backbone.train().modules())
    assert "MODEL.BACKBONE.FREEZE_AT" in caplog.text


def test_stage_filled_from_own_state_dict_is_unfrozen():
    backbone = MFCCM(widths=WIDTHS, freeze_at=2)
    backbone.load_state_dict(backbone.state_dict())
    assert get_frozen_names(backbone) == []


def test_new_layers_in_loaded_stage_are_unfrozen():
    pretrained_backbone = MFCCM(widths=WIDTHS)
    backbone = MFCCM(widths=WIDTHS, freeze_at=2, block_class=import_attention_block())
    backbone.load_state_dict(pretrained_backbone.state_dict(), strict=False)
    assert get_frozen_names(backbone) == get_first_stage_names(pretrained_backbone)
