"""`train_net.py --eval-only` for a YAML config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from coal_d2.checkpoint.model_file import (
    CONFIG_FILE,
    StoredModel,
    TrainedModel,
    build_network,
    load_state_strict,
    read_model_file,
)
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.modeling.config_values import build_frozen_config
from coal_d2.modeling.flop_count import count_gmacs
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.training.config.loader import SIZE_KEYS, find_user_keys, is_semantic, load_config, parse_overrides
from coal_d2.training.config.validation import validate_config
from coal_d2.training.dataset_defaults import fill_machine_keys
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.training.run_directory import open_for_evaluation
from coal_d2.training.scoring import score_model
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.train.final_report import write_final_report
from coal_d2.workflows.train.request import TrainingRequest
from coal_d2.workflows.train.training_data import get_report_split, load_dataset
from coal_d2.workflows.train.yaml_run import setup_run, with_stored_config


def evaluate_yaml_config(request: TrainingRequest) -> Report:
    """Score MODEL.WEIGHTS, or else the model in OUTPUT_DIR. The weights must match the model exactly."""
    requested_cfg = load_config(request.config_file, request.overrides)
    validate_config(requested_cfg)
    output_path = Path(requested_cfg.OUTPUT_DIR)
    weights_path = output_path / MODEL_FILE
    # A model zoo config has MODEL.WEIGHTS of its own, which the model that was trained from it supersedes.
    has_user_weights = "MODEL.WEIGHTS" in find_user_keys(request.config_file, request.overrides)
    if requested_cfg.MODEL.WEIGHTS and (has_user_weights or not weights_path.exists()):
        weights_path = requested_cfg.MODEL.WEIGHTS
    weights = InitialWeights.read(weights_path)

    foreign_model = None
    if weights.config_values:  # the file has its own config, which replaces the request's file
        stored_model, *foreign_models = read_model_file(weights.path)
        fill_machine_keys(requested_cfg)
        cfg = _apply_overrides(stored_model, request.overrides, requested_cfg.MODEL.DEVICE, weights.path)
        dataset = load_dataset(request, requested_cfg.DATASETS.TRAIN, requested_cfg.DATASETS.TEST, is_training=False)
        threshold = stored_model.metadata.get("threshold")
        if foreign_models:
            foreign_model = foreign_models[0].build(weights.path, cfg.MODEL.DEVICE)
    else:
        cfg, dataset = _setup_for_plain_weights(request, weights.path)
        threshold = None
    if not comm.is_main_process():
        return {}

    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    network = build_network(cfg, weights.path).eval()
    load_state_strict(network, weights.state_dict, weights.path)
    model = TrainedModel(network, cfg, weights.classes or dataset.classes, gmacs=count_gmacs(network))
    with open_for_evaluation(output_path):
        report, results = score_model(model, dataset, get_report_split(dataset), threshold, foreign_model)
        write_final_report(output_path, dataset, report, results, model.spec.preprocessing)
    return report


def _apply_overrides(stored_model: StoredModel, overrides: Sequence[Any], device: str, source: Path) -> CfgNode:
    values = {key: value for key, value in parse_overrides(overrides).items() if value != "auto"}
    if values.keys() & SIZE_KEYS:  # a stored INPUT.SCALE would take precedence
        values = {"INPUT.SCALE": 0.0, "INPUT.STOCK_RESIZE": True} | values
    return build_frozen_config(stored_model.config_values | values | {"MODEL.DEVICE": device}, source)


def _setup_for_plain_weights(request: TrainingRequest, weights_path: Path) -> tuple[CfgNode, Dataset]:
    """Return the config and data for another trainer's weights, which have neither anchor sizes nor an input size."""
    stored_config = weights_path.with_name(CONFIG_FILE)
    if stored_config.exists():
        request = with_stored_config(request, stored_config)
    cfg = load_config(request.config_file, request.overrides)
    if not is_semantic(cfg) and "MODEL.ANCHOR_GENERATOR.SIZES" in cfg.FALLBACKS:
        raise CoalError(f"{weights_path}: does not store its anchor sizes; pass the config that it was trained with")
    cfg, dataset, _ = setup_run(replace(request, check_overrides=False), needs_initial_weights=False)
    return cfg, dataset
