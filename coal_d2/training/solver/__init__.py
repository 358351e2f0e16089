"""Optimizers and learning rate schedules."""

from coal_d2.training.solver.optimizer import build_optimizer
from coal_d2.training.solver.schedule import compute_epoch_length, compute_lr_multiplier, compute_max_iter

__all__ = ["build_optimizer", "compute_epoch_length", "compute_lr_multiplier", "compute_max_iter"]
