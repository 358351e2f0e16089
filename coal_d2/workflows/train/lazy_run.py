"""A training run from a LazyConfig file, on the same trainer and hooks as a YAML run."""

import logging
import time
from pathlib import Path

from detectron2.config import instantiate
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from omegaconf import DictConfig
from torch import nn

from coal_d2.checkpoint.model_file import FINAL_WEIGHTS_FILE, load_state_strict
from coal_d2.checkpoint.training_checkpoints import Checkpointer, read_last_checkpoint, restore_frozen_layers
from coal_d2.checkpoint.weight_files import write_pth
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.evaluation.evaluator import CoalEvaluator
from coal_d2.training.config.lazy import get_dataset_names, load_lazy_config, set_class_count
from coal_d2.training.data_loader import protect_loader_workers
from coal_d2.training.hooks import (
    CheckpointHook,
    LearningRateHook,
    MetricWriter,
    TimeLimit,
    ValidationHook,
    WeightAverage,
)
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.training.run_directory import RunDirectory, open_for_evaluation
from coal_d2.training.scoring import flatten_metrics
from coal_d2.training.trainer import Trainer
from coal_d2.workflows.train.final_report import write_final_report
from coal_d2.workflows.train.request import TrainingRequest, TrainingResult
from coal_d2.workflows.train.training_data import (
    CATALOG_NAME,
    convert_box_labels,
    get_report_split,
    is_from_catalog,
    load_dataset,
)

logger = logging.getLogger(__name__)
_CHECKPOINT_MINUTES = 1.0


def train_lazy_config(request: TrainingRequest) -> TrainingResult:
    """Train the file's model with its data loaders and optimizer, and keep the last weights as model_final.pth."""
    cfg, dataset, model = _setup_run(request)
    settings = cfg.train
    directory = RunDirectory.select(Path(settings.output_dir), request.resume, request.overwrite)
    checkpoint = read_last_checkpoint(directory.path) if directory.is_resumed else None
    convert_box_labels(dataset, request.teacher)
    if checkpoint:
        restore_frozen_layers(model, checkpoint)
    elif settings.init_checkpoint:
        InitialWeights.read(settings.init_checkpoint).load_matching_tensors(model, dataset.classes)

    cfg.optimizer.params.model = model
    trainer = Trainer(
        model,
        protect_loader_workers(instantiate(cfg.dataloader.train)),
        instantiate(cfg.optimizer),
        use_amp=settings.amp.enabled and settings.device != "cpu",
        ddp_options=dict(settings.ddp),
    )
    lr_multiplier = instantiate(cfg.lr_multiplier)
    time_limit = TimeLimit(settings.minutes, time.monotonic())
    weight_average = WeightAverage(model, settings.ema_decay)
    average_model = weight_average.average_model
    checkpointer = Checkpointer(
        directory.path,
        model,
        average_model,
        trainer,
        dataset.classes,
        archive_period=settings.checkpointer.period,
        max_archived=settings.checkpointer.get("max_to_keep"),
    )
    val_evaluator = None

    def validate(iteration_count: int) -> dict[str, float]:
        nonlocal val_evaluator
        val_evaluator = _evaluate(cfg, average_model, cfg.dataloader.test.dataset.names)
        metrics = flatten_metrics(val_evaluator.report)
        return metrics | {"score": metrics.get("segm/AP", metrics.get("bbox/AP", 0.0))}

    trainer.register_hooks(
        [
            time_limit,
            LearningRateHook(lambda iteration, max_iter: lr_multiplier(iteration / max_iter)),
            weight_average,
            ValidationHook(validate, time_limit, period=settings.eval_period),
            *request.hooks,
            MetricWriter(directory.path, settings.log_period),
            CheckpointHook(checkpointer.save, settings.checkpointer.period, _CHECKPOINT_MINUTES),
        ]
    )
    with directory.open():
        if checkpoint:
            checkpointer.restore(checkpoint)
        trainer.train(checkpoint["iteration_count"] if checkpoint else 0, settings.max_iter)
        if comm.is_main_process():
            content = {"model": average_model.state_dict(), "classes": list(dataset.classes)}
            write_pth(directory.path / FINAL_WEIGHTS_FILE, content)
        logger.info("The weights of the last iteration are in %s", directory.output_path / FINAL_WEIGHTS_FILE)
        report = _write_report(cfg, average_model, dataset, directory.path, val_evaluator)
    return TrainingResult(directory.output_path, report)


def evaluate_lazy_config(request: TrainingRequest) -> Report:
    """Score `train.init_checkpoint` if an override sets it, and otherwise the run's model_final.pth."""
    cfg, dataset, model = _setup_run(request)
    directory = Path(cfg.train.output_dir)
    has_user_weights = any(override.startswith("train.init_checkpoint=") for override in request.overrides)
    weights = InitialWeights.read(cfg.train.init_checkpoint if has_user_weights else directory / FINAL_WEIGHTS_FILE)
    load_state_strict(model, weights.state_dict, weights.path)
    with open_for_evaluation(directory):
        return _write_report(cfg, model, dataset, directory)


def _setup_run(request: TrainingRequest) -> tuple[DictConfig, Dataset, nn.Module]:
    """Load the config, point its loaders at `request.data`, and build a model for that data's classes."""
    cfg = load_lazy_config(request.config_file, request.overrides)
    train_loader = cfg.dataloader.train
    test_loader = cfg.dataloader.test
    train_names = get_dataset_names(train_loader)
    test_names = get_dataset_names(test_loader)
    dataset = load_dataset(request, train_names, test_names)
    if not is_from_catalog(request, [*train_names, *test_names]):
        train_loader.dataset.names = f"{CATALOG_NAME}_train"
        train_loader.mapper.instance_mask_format = "bitmask"
        test_loader.dataset.names = f"{CATALOG_NAME}_val"
        set_class_count(cfg.model, len(dataset.classes))
    if cfg.train.seed >= 0:
        seed_all_rng(cfg.train.seed + comm.get_rank())
    return cfg, dataset, instantiate(cfg.model).to(cfg.train.device)


def _evaluate(cfg: DictConfig, model: nn.Module, dataset_name: str) -> CoalEvaluator:
    """Run `model` on a registered data set through the file's test loader, and return the finished evaluator."""
    loader_config = cfg.dataloader.test.copy()
    loader_config.dataset.names = dataset_name
    evaluator = CoalEvaluator(dataset_name)
    inference_on_dataset(model, instantiate(loader_config), evaluator)
    return evaluator


def _write_report(
    cfg: DictConfig, model: nn.Module, dataset: Dataset, directory: Path, val_evaluator: CoalEvaluator | None = None
) -> Report:
    split = get_report_split(dataset)
    if split == "test":
        evaluator = _evaluate(cfg, model, f"{CATALOG_NAME}_test")
    else:
        evaluator = val_evaluator or _evaluate(cfg, model, cfg.dataloader.test.dataset.names)
    if not comm.is_main_process():
        return {}
    report = evaluator.report | {"split": split}
    write_final_report(directory, dataset, report, evaluator.results)
    return report
