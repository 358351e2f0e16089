"""A training run from a YAML config, from the request to the COCO report."""

import logging
import time
from dataclasses import replace
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from coal_d2.checkpoint.migrations import RUN_CONFIG_VERSION
from coal_d2.checkpoint.model_file import CONFIG_FILE, FINAL_WEIGHTS_FILE, TrainedModel, build_network
from coal_d2.checkpoint.training_checkpoints import read_last_checkpoint, restore_frozen_layers
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.io.files import write_bytes
from coal_d2.modeling.config_values import flatten_config
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.training.builder import build_trainer
from coal_d2.training.classifier_fit import fit_classifier
from coal_d2.training.config.loader import (
    CONFIG_DIRECTORY,
    MACHINE_KEYS,
    find_user_keys,
    format_overrides,
    is_semantic,
    load_config,
)
from coal_d2.training.config.paper_departures import describe_paper_departures
from coal_d2.training.config.validation import report_unused_keys, validate_config
from coal_d2.training.dataset_defaults import adapt_heads_to_point_rend, fill_auto_keys
from coal_d2.training.hooks import BestModel
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.training.run_directory import NARROW_RUN_DIRECTORY, RunDirectory, capture_log
from coal_d2.training.scoring import score_model
from coal_d2.training.solver import compute_max_iter
from coal_d2.utils.errors import CoalError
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
_NARROW_CONFIG = CONFIG_DIRECTORY / "mfccm_mask_rcnn_rt.yaml"
# Prefixes of the keys that the narrow run takes from the wide one, so that both learn the same task.
_NARROW_RUN_KEYS = (
    *MACHINE_KEYS,
    "SEED",
    "INPUT.",
    "DATALOADER.",
    "MODEL.MASK_ON",
    "MODEL.PIXEL_",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.CLASSIFIER.",
    "MODEL.GROUND.",
    "MODEL.TUNING.CLASS_VOTE",
)


def train_yaml_config(request: TrainingRequest) -> TrainingResult:
    """Train the model of a YAML config. The request is validated before anything is written."""
    start_time = time.monotonic()
    output_path = Path(load_config(request.config_file, request.overrides).OUTPUT_DIR)
    directory = RunDirectory.select(output_path, request.resume, request.overwrite)
    checkpoint = read_last_checkpoint(directory.path) if directory.is_resumed else None
    if directory.is_resumed:
        request = with_stored_config(request, directory.path / CONFIG_FILE)
    cfg, dataset, initial_weights = setup_run(request, needs_initial_weights=checkpoint is None)

    if cfg.INPUT.OUTLINE_BOXES and (is_semantic(cfg) or cfg.MODEL.MASK_ON):
        labeling_start_time = time.monotonic()
        convert_box_labels(dataset, request.teacher)
        start_time += time.monotonic() - labeling_start_time  # labeling does not count towards SOLVER.MINUTES

    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    seed_all_rng(cfg.SEED + comm.get_rank())
    network = build_network(cfg, request.config_file)
    is_widened = False
    with capture_log() as loading_records:
        if checkpoint:
            restore_frozen_layers(network, checkpoint)
        elif initial_weights:
            is_widened = initial_weights.initialize_network(network, cfg, dataset.classes)
    has_narrow_run = is_widened and cfg.SOLVER.NARROW_RUN.ENABLED

    with directory.open(has_narrow_run, loading_records):
        _log_run(cfg, dataset)
        if checkpoint is None:
            _write_config(cfg, directory.path)
            if has_narrow_run:
                initial_weights = _train_narrow_network(cfg, dataset, directory.path / NARROW_RUN_DIRECTORY)
                network = build_network(cfg, request.config_file)
                initial_weights.initialize_network(network, cfg, dataset.classes)
                # The narrow run has used its part of the time limit, even if an earlier process did some of it.
                start_time = min(start_time, time.monotonic() - 60 * _get_narrow_run_minutes(cfg))
            logger.info("Starting from %s", initial_weights.path if initial_weights else "random weights")
            if cfg.MODEL.CLASSIFIER.ENABLED:
                classifier = fit_classifier(cfg, dataset.splits["train"], len(dataset.classes))
                network.classifier.load_state_dict(classifier.state_dict())

        # Weights that were trained on these classes are a candidate for the best model.
        is_trained = initial_weights is not None and initial_weights.classes == dataset.classes
        start_iter = checkpoint["iteration_count"] if checkpoint else 0
        trainer, checkpointer, best_model = build_trainer(
            cfg,
            network,
            dataset,
            directory.path,
            start_iter=start_iter,
            start_time=start_time,
            validate_at_start=is_widened and is_trained,
            extra_hooks=request.hooks,
        )
        if checkpoint:
            checkpointer.restore(checkpoint)
            _write_config(cfg, directory.path)  # the overrides may have changed it
        trainer.train(start_iter, compute_max_iter(cfg.SOLVER, len(dataset.splits["train"])))

        report = _finish_run(cfg, dataset, directory, best_model, trainer.iter) if comm.is_main_process() else {}
    return TrainingResult(output_path, report)


def setup_run(
    request: TrainingRequest, needs_initial_weights: bool = True
) -> tuple[CfgNode, Dataset, InitialWeights | None]:
    """Return a request's frozen config with its `auto` keys filled, its data set and its initial weights."""
    cfg = load_config(request.config_file, request.overrides)
    validate_config(cfg)
    if cfg.MODEL.FOREIGN:
        raise CoalError(f"{request.config_file}: describes a model that detects foreign objects; add its --foreign")
    dataset = load_dataset(request, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)
    if not is_from_catalog(request, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]):
        cfg.DATASETS.TRAIN = (f"{CATALOG_NAME}_train",)
        cfg.DATASETS.TEST = (f"{CATALOG_NAME}_val",)

    initial_weights = InitialWeights.from_config(cfg) if needs_initial_weights else None
    user_keys = find_user_keys(request.config_file, request.overrides)
    adapt_heads_to_point_rend(cfg, user_keys)
    fill_auto_keys(cfg, dataset, initial_weights)
    if request.check_overrides:
        report_unused_keys(cfg, user_keys)
    cfg.RUN_FORMAT = RUN_CONFIG_VERSION
    cfg.freeze()
    return cfg, dataset, initial_weights


def with_stored_config(request: TrainingRequest, stored_config: Path) -> TrainingRequest:
    """Return `request` with a run's config.yaml as its config. The output and the machine's keys are the request's."""
    requested_cfg = load_config(request.config_file, request.overrides)
    requested_values = dict(flatten_config(requested_cfg))
    values = {key: "auto" if key in requested_cfg.FALLBACKS else requested_values[key] for key in MACHINE_KEYS}
    values["OUTPUT_DIR"] = requested_cfg.OUTPUT_DIR
    return replace(request, config_file=stored_config, overrides=[*format_overrides(values), *request.overrides])


def _write_config(cfg: CfgNode, directory: Path) -> None:
    if comm.is_main_process():
        write_bytes(directory / CONFIG_FILE, cfg.dump().encode())


def _log_run(cfg: CfgNode, dataset: Dataset) -> None:
    image_counts = ", ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    logger.info(
        "Training on %s with %s images; classes: %s", cfg.MODEL.DEVICE, image_counts, ", ".join(dataset.classes)
    )
    for line in describe_paper_departures(cfg):
        logger.info("%s", line)


def _train_narrow_network(cfg: CfgNode, dataset: Dataset, directory: Path) -> InitialWeights:
    """Fine-tune the rt model as an ordinary run in `directory`, and return its best weights.

    The run continues if an interrupted process has started it, and it does not use the request's hooks.
    """
    values = {key: value for key, value in flatten_config(cfg) if key.startswith(_NARROW_RUN_KEYS)}
    if cfg.INPUT.SCALE:  # the narrow run derives the same sizes from it
        values = {key: value for key, value in values.items() if "_SIZE_T" not in key}
    if cfg.SOLVER.MINUTES:
        values["SOLVER.MINUTES"] = _get_narrow_run_minutes(cfg)
    else:
        values["SOLVER.MAX_ITER"] = cfg.SOLVER.NARROW_RUN.MAX_ITER
    # The wide network has only the full mask head, so that head must learn instances of every size.
    values |= {"OUTPUT_DIR": str(directory), "TEST.VALIDATIONS": 1, "MODEL.SMALL_MASK_HEAD.ENABLED": False}

    logger.info("Fine-tuning a narrow network first, in %s (SOLVER.NARROW_RUN.ENABLED False skips this)", directory)
    # The data set is passed without its test split, which only the final model is scored on.
    splits = {split: dataset.splits[split] for split in ("train", "val")}
    data = replace(dataset, splits=splits)
    train_yaml_config(
        TrainingRequest(_NARROW_CONFIG, format_overrides(values), data, resume=True, check_overrides=False)
    )
    comm.synchronize()
    return InitialWeights.read(directory / MODEL_FILE)


def _get_narrow_run_minutes(cfg: CfgNode) -> float:
    return cfg.SOLVER.MINUTES * cfg.SOLVER.NARROW_RUN.TIME_FRACTION


def _finish_run(
    cfg: CfgNode, dataset: Dataset, directory: RunDirectory, best_model: BestModel, iteration_count: int
) -> Report:
    """Write model_final.pth and the final report for the best model, and return that report."""
    if best_model.last_validated_count != iteration_count:  # a resumed run had no iteration left
        best_model.validate(iteration_count)
    best_iteration = "an earlier iteration"
    if best_model.iteration_count is not None:
        best_iteration = f"iteration {best_model.iteration_count} of {iteration_count}"
    model_path = directory.output_path / MODEL_FILE
    logger.info(
        "The best model is that of %s, with a val score of %.1f: %s", best_iteration, best_model.score, model_path
    )

    model = TrainedModel.load(directory.path / MODEL_FILE, cfg.MODEL.DEVICE)
    model.save(directory.path / FINAL_WEIGHTS_FILE)
    split = get_report_split(dataset)
    if split == "val" and best_model.evaluation:
        report, results = best_model.evaluation
    else:
        report, results = score_model(model, dataset, split, model.threshold)
    write_final_report(directory.path, dataset, report, results, model.spec.preprocessing)
    return report
