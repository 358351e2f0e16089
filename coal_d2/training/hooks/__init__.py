"""One hook for each concern of a training run."""

from coal_d2.training.hooks.best_model import BestModel
from coal_d2.training.hooks.checkpointing import CheckpointHook
from coal_d2.training.hooks.metric_writer import MetricWriter
from coal_d2.training.hooks.schedule import LearningRateHook, PlateauDecay, TimeLimit
from coal_d2.training.hooks.validation import ValidationHook
from coal_d2.training.hooks.weight_average import WeightAverage

__all__ = [
    "BestModel",
    "CheckpointHook",
    "LearningRateHook",
    "MetricWriter",
    "PlateauDecay",
    "TimeLimit",
    "ValidationHook",
    "WeightAverage",
]
