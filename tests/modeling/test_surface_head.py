import math

import pytest
import torch
from detectron2.layers import ShapeSpec

from coal_d2.modeling.surface_head import SurfaceHead
from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, LOAD, UNKNOWN

MATERIAL_PROBABILITY = 0.8
FINES_PROBABILITY = 0.3
FINES_LOSS = -math.log(MATERIAL_PROBABILITY * FINES_PROBABILITY)
EMPTY_BELT_LOSS = -math.log(1 - MATERIAL_PROBABILITY)


def compute_loss(model_input, loss_weight=1.0):
    """Return the loss of a head that predicts the same probabilities in each of 2x2 cells, which is 4x4 labels."""
    head = SurfaceHead({"p3": ShapeSpec(channels=1, stride=8)}, loss_weight)
    head.predictor.bias.data = torch.tensor([MATERIAL_PROBABILITY, FINES_PROBABILITY]).logit()
    return head.losses({"p3": torch.zeros(1, 1, 2, 2)}, [model_input])["loss_ground"].item()


def make_input(labels):
    return {"surface": torch.tensor(labels, dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (EMPTY_BELT, EMPTY_BELT_LOSS),
        (LOAD, -math.log(MATERIAL_PROBABILITY)),
        (FINES, FINES_LOSS),
        (COARSE, -math.log(MATERIAL_PROBABILITY * (1 - FINES_PROBABILITY))),
        (UNKNOWN, 0),
    ],
)
def test_loss_is_negative_log_likelihood_of_label(label, expected):
    assert compute_loss(make_input([[label] * 4] * 4)) == pytest.approx(expected, rel=1e-5)


def test_mixed_cell_averages_its_labels():
    loss = compute_loss(make_input([[FINES, EMPTY_BELT] * 2] * 4))
    assert loss == pytest.approx((FINES_LOSS + EMPTY_BELT_LOSS) / 2, rel=1e-5)


def test_padding_is_not_supervised():
    assert compute_loss(make_input([[FINES] * 2] * 2)) == pytest.approx(FINES_LOSS / 4, rel=1e-5)


def test_input_without_labels_has_zero_loss():
    assert compute_loss({}) == 0


def test_loss_weight_scales_loss():
    assert compute_loss(make_input([[FINES] * 4] * 4), loss_weight=0.5) == pytest.approx(FINES_LOSS / 2, rel=1e-5)


def test_fine_feature_is_pooled_to_stride_8():
    head = SurfaceHead({"decoded": ShapeSpec(channels=1, stride=1)})
    assert head({"decoded": torch.zeros(1, 1, 16, 20)}).shape == (1, 2, 2, 3)
