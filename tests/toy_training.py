"""A one-parameter model, for testing the trainer and its hooks."""

import itertools

import torch
from torch import nn

from coal_d2.training.trainer import Trainer


class LinearLossModel(nn.Module):
    """Its loss is `-weight * batch`, so SGD adds `lr * batch` to the weight in each step."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return {"loss": -self.weight * batch}


def make_trainer(*hooks, batches=None, model=None):
    model = model or LinearLossModel()
    trainer = Trainer(model, batches or itertools.repeat(1.0), torch.optim.SGD(model.parameters(), lr=1.0))
    trainer.register_hooks(hooks)
    return trainer
