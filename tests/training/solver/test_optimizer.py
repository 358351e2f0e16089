import pytest
import torch
from detectron2.solver import build_optimizer as build_detectron2_optimizer
from torch import nn

from coal_d2.training.config import load_config
from coal_d2.training.solver import build_optimizer


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 1))


def run_steps(model, optimizer, step_count):
    inputs = torch.randn(4, 16, 5, 5, generator=torch.Generator().manual_seed(1))
    losses = []
    for _ in range(step_count):
        optimizer.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Muon"])
def test_optimizer_minimizes_a_loss(name):
    model = make_model()
    cfg = load_config("dirunet", ["SOLVER.OPTIMIZER", name, "SOLVER.BASE_LR", 0.02])
    losses = run_steps(model, build_optimizer(cfg, model), 60)
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize("clip_type", ["value", "norm"])
def test_sgd_equals_that_of_detectron2(clip_type):
    cfg = load_config("dirunet")
    cfg.SOLVER.update(OPTIMIZER="SGD", BIAS_LR_FACTOR=2.0, WEIGHT_DECAY_BIAS=0.01, NESTEROV=True)
    cfg.SOLVER.CLIP_GRADIENTS.update(ENABLED=True, CLIP_TYPE=clip_type, CLIP_VALUE=0.05)
    actual = make_model()
    expected = make_model()
    run_steps(actual, build_optimizer(cfg, actual), 5)
    run_steps(expected, build_detectron2_optimizer(cfg, expected), 5)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_joint_clipping_limits_the_total_norm():
    cfg = load_config("dirunet")
    cfg.SOLVER.CLIP_GRADIENTS.update(ENABLED=True, CLIP_TYPE="norm", CLIP_VALUE=0.01, TOGETHER=True)
    model = make_model()
    run_steps(model, build_optimizer(cfg, model), 1)
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert gradients.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_muon_applies_only_to_hidden_weights():
    model = make_model()
    groups = build_optimizer(load_config("dirunet"), model).param_groups
    (muon_group,) = [group for group in groups if group["use_muon"]]
    assert [id(parameter) for parameter in muon_group["params"]] == [id(model[0].weight)]
