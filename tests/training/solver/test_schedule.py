import pytest
import torch
from detectron2.solver import build_lr_scheduler

from coal_d2.training.config import load_config
from coal_d2.training.solver import compute_epoch_length, compute_lr_multiplier, compute_max_iter


@pytest.mark.parametrize("scheduler_name", ["WarmupCosineLR", "WarmupMultiStepLR"])
@pytest.mark.parametrize("warmup_method", ["linear", "constant"])
@pytest.mark.parametrize("warmup_iters", [0, 15, 100])
def test_multiplier_equals_that_of_detectron2(scheduler_name, warmup_method, warmup_iters):
    cfg = load_config("dirunet")
    cfg.SOLVER.update(MAX_ITER=40, STEPS=(20, 30), WARMUP_ITERS=warmup_iters)
    cfg.SOLVER.update(LR_SCHEDULER_NAME=scheduler_name, WARMUP_METHOD=warmup_method)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = build_lr_scheduler(cfg, optimizer)
    expected = [optimizer.param_groups[0]["lr"]]
    for _ in range(39):
        optimizer.step()
        scheduler.step()
        expected.append(optimizer.param_groups[0]["lr"])
    assert [compute_lr_multiplier(cfg.SOLVER, iteration, 40) for iteration in range(40)] == pytest.approx(expected)


def test_epochs_count_passes_over_the_images():
    solver = load_config("mfccm_mask_rcnn_rt", ["SOLVER.EPOCHS", 3]).SOLVER
    assert compute_max_iter(solver, image_count=80) == 30


def test_epoch_size_replaces_the_image_count():
    solver = load_config("paper/dirunet").SOLVER
    assert compute_epoch_length(solver, image_count=80) == 300
    assert compute_max_iter(solver, image_count=80) == 30_000
