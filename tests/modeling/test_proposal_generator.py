import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from model_helpers import load_config
from torchvision.ops import generalized_box_iou_loss

from coal_d2.modeling import CoalRPN
from coal_d2.modeling.proposal_generator import compute_giou_loss

IMAGE_SIZE = 256
STRIDES = {"p3": 8, "p4": 16, "p5": 32}
CHANNELS = 4
GT_BOX = [30.0, 10, 90, 60]


@pytest.fixture
def rpn():
    torch.manual_seed(0)
    input_shape = {name: ShapeSpec(channels=CHANNELS, stride=stride) for name, stride in STRIDES.items()}
    return CoalRPN(load_config("mfccm_mask_rcnn_rt.yaml"), input_shape)


def make_features():
    """Return zeros, for which every anchor predicts its own box with the prior probability."""
    return {
        name: torch.zeros(1, CHANNELS, IMAGE_SIZE // stride, IMAGE_SIZE // stride) for name, stride in STRIDES.items()
    }


def make_ignore_mask(first_column):
    ignore_mask = torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.bool)
    ignore_mask[..., first_column:] = True
    return ignore_mask


def run_training_pass(rpn, gt_boxes, ignore_mask):
    """Return the proposals and the losses for one image."""
    image_size = (IMAGE_SIZE, IMAGE_SIZE)
    images = ImageList(torch.zeros(1, 3, *image_size), [image_size])
    instances = Instances(image_size, gt_boxes=Boxes(torch.tensor(gt_boxes).reshape(-1, 4)))
    (proposals,), losses = rpn(images, make_features(), [instances], ignore_mask)
    return proposals, losses


def get_anchors(rpn):
    return Boxes.cat(rpn.anchor_generator(list(make_features().values()))).tensor


def test_giou_loss_matches_torchvision():
    top_left = torch.rand(2, 30, 2) * 50
    boxes, targets = torch.cat([top_left, top_left + 1 + torch.rand(2, 30, 2) * 40], 2)
    torch.testing.assert_close(compute_giou_loss(boxes, targets), generalized_box_iou_loss(boxes, targets))


def test_every_instance_is_assigned_distinct_anchors(rpn):
    anchors = get_anchors(rpn)
    gt_boxes = torch.tensor([[10.0, 10, 22, 24], GT_BOX, [60, 40, 240, 250]])
    matches = rpn.match_anchors(anchors, torch.full((len(anchors),), 0.1), anchors, gt_boxes)
    gt_indices = (matches.gt_boxes[:, None] == gt_boxes).all(2).int().argmax(1)
    assert matches.is_assigned.all()
    assert gt_indices.bincount().tolist() == [6, 6, 6]
    assert len(matches.anchor_indices.unique()) == 18
    expected_ious = pairwise_iou(Boxes(gt_boxes), Boxes(anchors))[gt_indices, matches.anchor_indices]
    torch.testing.assert_close(matches.ious, expected_ious)


def test_contested_anchor_is_assigned_to_higher_iou(rpn):
    anchors = torch.tensor([GT_BOX])
    gt_boxes = torch.tensor([[30.0, 10, 80, 60], GT_BOX])
    assert rpn.match_anchors(anchors, torch.tensor([0.1]), anchors, gt_boxes).is_assigned.tolist() == [False, True]


def test_objectness_loss_of_empty_image_is_quality_focal_loss(rpn):
    _, losses = run_training_pass(rpn, [], None)
    prior = torch.tensor(0.02)
    loss_per_anchor = -torch.log(1 - prior) * prior**2
    torch.testing.assert_close(losses["loss_rpn_cls"], loss_per_anchor * len(get_anchors(rpn)) / 6)


@pytest.mark.parametrize(("first_column", "expected_ratio"), [(IMAGE_SIZE, 1.0), (IMAGE_SIZE // 2, 0.5), (0, 0.0)])
def test_ignore_mask_removes_negatives_from_objectness_loss(rpn, first_column, expected_ratio):
    _, full_losses = run_training_pass(rpn, [], None)
    _, losses = run_training_pass(rpn, [], make_ignore_mask(first_column))
    assert (losses["loss_rpn_cls"] / full_losses["loss_rpn_cls"]).item() == pytest.approx(expected_ratio)


def test_ignore_mask_keeps_positives_in_both_losses(rpn):
    _, full_losses = run_training_pass(rpn, [GT_BOX], None)
    _, losses = run_training_pass(rpn, [GT_BOX], make_ignore_mask(0))
    assert 0.9 * full_losses["loss_rpn_cls"] < losses["loss_rpn_cls"] < full_losses["loss_rpn_cls"]
    assert losses["loss_rpn_loc"] > 0
    assert losses["loss_rpn_loc"] == full_losses["loss_rpn_loc"]


def test_ignored_boxes_are_not_proposed(rpn):
    proposals, _ = run_training_pass(rpn, [], make_ignore_mask(IMAGE_SIZE // 2))
    assert len(proposals) > 0
    assert proposals.proposal_boxes.get_centers()[:, 0].max() < IMAGE_SIZE // 2
