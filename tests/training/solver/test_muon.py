import pytest
import torch
from torch import nn

from coal_d2.training.solver.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalize_brings_singular_values_close_to_one(shape):
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalize(100 * torch.randn(shape), torch.float32))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


def test_other_groups_equal_adamw():
    torch.manual_seed(0)
    actual = nn.Parameter(torch.randn(5))
    expected = nn.Parameter(actual.detach().clone())
    muon = Muon([{"params": [actual], "weight_decay": 0.1}], lr=0.01, betas=(0.9, 0.999))
    adamw = torch.optim.AdamW([expected], lr=0.01, weight_decay=0.1)
    for _ in range(3):
        actual.grad = torch.randn(5)
        expected.grad = actual.grad.clone()
        muon.step()
        adamw.step()
    torch.testing.assert_close(actual, expected)


def test_update_descends_with_a_size_independent_of_the_gradient():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(16, 16, 3, 3))
    weight.grad = 1000 * torch.randn_like(weight)
    Muon([{"params": [weight], "use_muon": True}], lr=1.0, betas=(0.9, 0.999)).step()
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.25)
    assert torch.cosine_similarity(weight.flatten(), weight.grad.flatten(), 0) < -0.9
