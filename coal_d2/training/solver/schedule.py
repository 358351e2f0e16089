"""The length of a run and its learning rate schedule."""

import math

from detectron2.config import CfgNode
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler, LinearParamScheduler, MultiStepParamScheduler

# The iteration limit of a run that only SOLVER.MINUTES ends.
UNLIMITED_ITERATIONS = 2**31


def compute_epoch_length(solver: CfgNode, image_count: int) -> int:
    """Return the number of iterations in an epoch, for a train split of `image_count` images."""
    return math.ceil((solver.EPOCH_SIZE or image_count) / solver.IMS_PER_BATCH)


def compute_max_iter(solver: CfgNode, image_count: int) -> int:
    """Return the lower of the iteration limits that MAX_ITER and EPOCHS set."""
    limits = (solver.MAX_ITER, solver.EPOCHS * compute_epoch_length(solver, image_count))
    return min((limit for limit in limits if limit > 0), default=UNLIMITED_ITERATIONS)


def compute_lr_multiplier(solver: CfgNode, iteration: int, max_iter: int) -> float:
    """Return the factor on BASE_LR at `iteration`, as Detectron2's `build_lr_scheduler` computes it.

    Detectron2's scheduler fixes `max_iter` when it is built. Here it is an argument, because a time limit keeps
    revising it. The "Plateau" schedule is constant after the warm-up, and `PlateauDecay` lowers it.
    """
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        scheduler = CosineParamScheduler(1, 0)
    elif solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        milestones = sorted({step for step in solver.STEPS if step < max_iter})
        values = [solver.GAMMA**index for index in range(len(milestones) + 1)]
        scheduler = MultiStepParamScheduler(values, milestones=milestones, num_updates=max_iter)
    else:
        scheduler = LinearParamScheduler(1, 1)
    warmup_iters = min(solver.WARMUP_ITERS, math.ceil(solver.MAX_WARMUP_FRACTION * max_iter))
    if iteration < warmup_iters:
        warmup_length = warmup_iters / max_iter
        scheduler = WarmupParamScheduler(scheduler, solver.WARMUP_FACTOR, warmup_length, solver.WARMUP_METHOD)
    return float(scheduler(iteration / max_iter))
