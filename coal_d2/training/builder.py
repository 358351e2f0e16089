"""Assemble the trainer and its hooks from a YAML config."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn

from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.checkpoint.training_checkpoints import Checkpointer
from coal_d2.data.dataset import Dataset
from coal_d2.modeling.flop_count import count_gmacs
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.training.data_loader import iter_training_batches
from coal_d2.training.hooks import (
    BestModel,
    CheckpointHook,
    LearningRateHook,
    MetricWriter,
    PlateauDecay,
    TimeLimit,
    ValidationHook,
    WeightAverage,
)
from coal_d2.training.solver import build_optimizer, compute_epoch_length, compute_lr_multiplier
from coal_d2.training.trainer import Trainer

_PLATEAU_METRICS = {"score": "score", "accuracy": "pixels/accuracy"}


def build_trainer(
    cfg: CfgNode,
    network: nn.Module,
    dataset: Dataset,
    directory: Path,
    *,
    start_iter: int,
    start_time: float,
    validate_at_start: bool = False,
    extra_hooks: Sequence[HookBase] = (),
) -> tuple[Trainer, Checkpointer, BestModel]:
    """Return a trainer with its hooks registered, its checkpointer, and the hook that keeps the best model.

    Args:
        directory: receives the checkpoints, the metrics and the model file.
        start_iter: the number of iterations that a resumed run has completed, which seeds the data loader.
        start_time: the `time.monotonic()` value from which SOLVER.MINUTES counts.
        validate_at_start: let the initial weights compete for the best model.
    """
    solver = cfg.SOLVER
    samples = dataset.splits["train"]
    trainer = Trainer(
        network,
        iter_training_batches(cfg, samples, start_iter),
        build_optimizer(cfg, network),
        use_amp=solver.AMP.ENABLED,
        ddp_options={"broadcast_buffers": False, "find_unused_parameters": True},
    )
    time_limit = TimeLimit(solver.MINUTES, start_time)
    weight_average = WeightAverage(network, solver.EMA_DECAY)
    average_model = weight_average.average_model
    trained_model = TrainedModel(average_model, cfg, dataset.classes, gmacs=count_gmacs(average_model))
    best_model = BestModel(trained_model, dataset, directory / MODEL_FILE)
    checkpointer = Checkpointer(directory, network, average_model, trainer, dataset.classes)

    validation_period = cfg.TEST.EVAL_PERIOD
    plateau_decay = None
    if solver.LR_SCHEDULER_NAME == "Plateau":
        epoch_length = compute_epoch_length(solver, len(samples))
        validation_period = validation_period or epoch_length
        metric = _PLATEAU_METRICS[solver.PLATEAU_METRIC]
        plateau_decay = PlateauDecay(metric, solver.PLATEAU_EPOCHS * epoch_length, solver.GAMMA)
    validation = ValidationHook(
        best_model.validate,
        time_limit,
        period=validation_period,
        count=cfg.TEST.VALIDATIONS,
        validate_at_start=validate_at_start,
    )
    trainer.register_hooks(
        [
            time_limit,
            LearningRateHook(partial(compute_lr_multiplier, solver)),
            weight_average,
            validation,
            best_model,
            plateau_decay,
            *extra_hooks,
            MetricWriter(directory),
            CheckpointHook(checkpointer.save, solver.CHECKPOINT_PERIOD, solver.CHECKPOINT_MINUTES),
        ]
    )
    return trainer, checkpointer, best_model
