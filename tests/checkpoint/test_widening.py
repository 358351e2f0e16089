import copy

import pytest
import torch
from detectron2.structures import Boxes
from model_helpers import build_eval_network, import_attention_block
from torch import nn

from coal_d2.checkpoint.widening import load_widened_weights

NARROW_CONFIG = "mfccm_mask_rcnn_rt.yaml"
WIDE_CONFIG = "mfccm_mask_rcnn.yaml"
SURFACE_HEAD = ["MODEL.GROUND.ENABLED", True]
SMALL_MASK_HEAD = ["MODEL.SMALL_MASK_HEAD.ENABLED", True]
ATTENTION_BLOCK = ["MODEL.MFCCM.BLOCK", "SqueezeExcitationBlock"]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def build_narrow_network(*overrides):
    """Randomize the biases and norm statistics too, so that a missed copy changes the outputs."""
    network = build_eval_network(NARROW_CONFIG, *overrides)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):
            tensor.copy_(torch.rand_like(tensor) + 0.5)
        elif tensor.is_floating_point() and tensor.ndim == 1:
            tensor.copy_(torch.randn_like(tensor) / 2)
    return network


def build_medium_network(*overrides):
    """Build a target that has spare channels and extra blocks, and is faster to build than the wide network."""
    return build_eval_network(
        WIDE_CONFIG,
        *["MODEL.MFCCM.WIDTHS", [48, 96, 128, 192], "MODEL.HRFPN.OUT_CHANNELS", 48],
        *["MODEL.ROI_BOX_HEAD.FC_DIM", 192, "MODEL.ROI_MASK_HEAD.CONV_DIM", 48],
        *overrides,
    )


def compute_outputs(network, images):
    """Return the outputs of every head, for one fixed box in each image."""
    features = network.backbone(images)
    heads = network.roi_heads
    boxes = [Boxes(torch.tensor([[5.0, 9, 50, 41]]))] * len(images)
    logits, deltas = network.proposal_generator.rpn_head([features[name] for name in ("p3", "p4", "p5")])
    box_outputs = heads.box_predictor(heads.box_head(heads.box_pooler([features["p3"]], boxes)))
    outputs = [*logits, *deltas, *box_outputs, heads.mask_head.layers(heads.mask_pooler([features["p2"]], boxes))]
    if network.ground_head:
        outputs.append(network.ground_head(features))
    return outputs


@torch.no_grad()
def compute_max_relative_error(wide_network, narrow_network):
    images = torch.randn(1, 3, 64, 96)
    pairs = zip(compute_outputs(wide_network, images), compute_outputs(narrow_network, images), strict=True)
    return max((actual - expected).abs().max() / expected.abs().max() for actual, expected in pairs)


def test_wide_network_preserves_narrow_outputs():
    wide_network = build_eval_network(WIDE_CONFIG, *SURFACE_HEAD)
    narrow_network = build_narrow_network(*SURFACE_HEAD)
    assert load_widened_weights(wide_network, narrow_network) == []
    assert compute_max_relative_error(wide_network, narrow_network) < 2e-3


def test_outputs_are_preserved_without_norms():
    overrides = ["MODEL.MFCCM.NORM", "", "MODEL.HRFPN.NORM", "", "MODEL.ROI_MASK_HEAD.NORM", ""]
    wide_network = build_medium_network(*overrides)
    narrow_network = build_narrow_network(*overrides)
    load_widened_weights(wide_network, narrow_network)
    assert compute_max_relative_error(wide_network, narrow_network) < 2e-3


def test_outputs_are_preserved_with_extra_blocks_and_no_spare_channels():
    deep_network = build_eval_network(NARROW_CONFIG, "MODEL.MFCCM.DEPTHS", [2, 2, 3, 3])
    narrow_network = build_narrow_network()
    load_widened_weights(deep_network, narrow_network)
    assert compute_max_relative_error(deep_network, narrow_network) < 2e-3


def test_source_small_mask_head_and_classifier_are_ignored():
    wide_network = build_medium_network("MODEL.ROI_HEADS.NUM_CLASSES", 2)
    narrow_network = build_narrow_network("MODEL.ROI_HEADS.NUM_CLASSES", 2, *SMALL_MASK_HEAD)
    narrow_network.classifier = nn.Linear(4, 2)
    assert load_widened_weights(wide_network, narrow_network) == []
    assert compute_max_relative_error(wide_network, narrow_network) < 2e-3


def test_small_mask_head_is_copied_if_both_networks_have_one():
    assert load_widened_weights(build_medium_network(*SMALL_MASK_HEAD), build_narrow_network(*SMALL_MASK_HEAD)) == []


def test_head_without_source_is_reported():
    missing_names = load_widened_weights(build_medium_network(*SURFACE_HEAD), build_narrow_network())
    assert missing_names == ["ground_head.predictor.weight", "ground_head.predictor.bias"]


def test_attention_layers_keep_their_initialization():
    import_attention_block()
    wide_network = build_medium_network(*ATTENTION_BLOCK)
    narrow_network = build_narrow_network()
    initial_state = copy.deepcopy(wide_network.state_dict())
    missing_names = load_widened_weights(wide_network, narrow_network)
    assert missing_names == [name for name in initial_state if ".squeeze." in name or ".excite." in name]
    assert len(missing_names) == 40
    assert all(torch.equal(wide_network.get_parameter(name), initial_state[name]) for name in missing_names)
    assert compute_max_relative_error(wide_network, narrow_network) < 2e-3


def test_source_attention_layers_are_skipped_with_warning(caplog):
    import_attention_block()
    load_widened_weights(build_medium_network(*ATTENTION_BLOCK), build_narrow_network(*ATTENTION_BLOCK))
    assert "backbone.bottom_up.stages.0.1.squeeze.weight" in caplog.text


def test_layer_appended_to_stage_is_reported():
    wide_network = build_medium_network()
    wide_network.backbone.bottom_up.stages[0].append(nn.PReLU())
    assert load_widened_weights(wide_network, build_narrow_network()) == ["backbone.bottom_up.stages.0.3.weight"]


def run_backward_pass(network):
    network.zero_grad()
    outputs = compute_outputs(network, torch.randn(4, 3, 64, 96))
    sum((output - torch.randn_like(output)).square().mean() for output in outputs).backward()


def test_zero_weights_and_extra_blocks_have_gradients_in_first_step():
    network = build_medium_network()
    load_widened_weights(network, build_narrow_network())
    run_backward_pass(network.train())
    class_weight = network.roi_heads.box_predictor.cls_score.weight
    assert not class_weight[:, 128:].any()
    assert class_weight.grad[:, 128:].any()
    extra_block = network.backbone.bottom_up.stages[2][4]
    assert sum(unit.norm.weight.grad.count_nonzero() for unit in extra_block.units) >= 96


@pytest.mark.parametrize("step_count", [1, 5])
def test_every_backbone_channel_has_gradient_after_optimizer_steps(step_count):
    network = build_medium_network()
    # Randomized norms would leave some of the source's own channels inactive.
    load_widened_weights(network, build_eval_network(NARROW_CONFIG))
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
    for _ in range(step_count):
        run_backward_pass(network.train())
        optimizer.step()
    run_backward_pass(network)
    for name, parameter in network.backbone.named_parameters():
        if parameter.ndim == 4:
            channel_gradients = parameter.grad.flatten(1).abs().amax(1)
            assert channel_gradients.all(), name
            # Adam normalizes a gradient that is above its epsilon.
            assert channel_gradients.median() > 1e-8, name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["MODEL.HRFPN.OUT_CHANNELS", 16], "channel count mismatch: source=32 exceeds target=16"),
        (["MODEL.MFCCM.BRANCHES", 4], "branches mismatch: source=2, target=4"),
        (["MODEL.MFCCM.STEM_KERNEL", 7], "kernel_size mismatch: source=4, target=7"),
        (["MODEL.MFCCM.DEPTHS", [1, 1, 1, 2]], "res4 MFCCMBlock count mismatch: source=2 exceeds target=1"),
        (["MODEL.HRFPN.SRP_FEATURES", ["p2"]], "SRP layer count mismatch: source=3, target=0"),
        (["MODEL.ROI_MASK_HEAD.NORM", "GN", "MODEL.ROI_MASK_HEAD.CONV_DIM", 64], "norm must be a batch norm"),
        (["MODEL.BACKBONE.NAME", "build_mfccm_fpn_backbone"], "backbone must be HRFPN: source=HRFPN, target=FPN"),
        (["MODEL.ROI_HEADS.IN_FEATURES", ["p2"]], "ROI heads box_in_features mismatch"),
        (["MODEL.ROI_HEADS.NUM_CLASSES", 5], "cls_score output size mismatch: source=3, target=6"),
        (["MODEL.ROI_MASK_HEAD.NAME", "MaskRCNNConvUpsampleHead"], "mask_head must be MultiscaleMaskHead"),
    ],
)
def test_incompatible_target_raises_and_is_unchanged(overrides, message):
    network = build_medium_network(*overrides)
    initial_state = copy.deepcopy(network.state_dict())
    with pytest.raises(ValueError, match=message):
        load_widened_weights(network, build_narrow_network("MODEL.ROI_HEADS.NUM_CLASSES", 2))
    torch.testing.assert_close(network.state_dict(), initial_state, rtol=0, atol=0)
