"""Load a LazyConfig file, which is Python and defines its own model, data loaders and optimizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyConfig
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from coal_d2.training.config.loader import MODEL_ZOO_DIRECTORY, disable_iopath_telemetry
from coal_d2.training.config.validation import validate_device
from coal_d2.utils.errors import CoalError

# For each section that a file may omit, the model zoo's file and variable that replace it.
_DEFAULT_SECTIONS = {
    "train": ("train.py", "train"),
    "dataloader": ("data/coco.py", "dataloader"),
    "optimizer": ("optim.py", "SGD"),
    "lr_multiplier": ("coco_schedule.py", "lr_multiplier_1x"),
}
# Keys that the model zoo's `train` section lacks.
_OPTIONAL_TRAIN_KEYS = {"seed": -1, "minutes": 0.0, "ema_decay": 0.0}


def load_lazy_config(config_file: Path | str, overrides: Sequence[str]) -> DictConfig:
    """Execute a LazyConfig file, add the sections that it omits, and apply `key=value` overrides."""
    if not Path(config_file).is_file():
        raise CoalError(f"{config_file}: no such config")
    for override in overrides:
        if "=" not in str(override):
            raise CoalError(f"{override}: a LazyConfig file takes overrides such as train.max_iter=100")
    disable_iopath_telemetry()
    cfg = LazyConfig.load(str(config_file))
    if "model" not in cfg:
        raise CoalError(f"{config_file}: defines no `model`; see examples/lazy_config.py")

    for section, (file_name, variable) in _DEFAULT_SECTIONS.items():
        if section not in cfg:
            cfg[section] = LazyConfig.load(str(MODEL_ZOO_DIRECTORY / "common" / file_name))[variable]
    for key, value in _OPTIONAL_TRAIN_KEYS.items():
        cfg.train.setdefault(key, value)
    if cfg.train.device == "cuda" and not torch.cuda.is_available():  # "cuda" is the model zoo's default
        cfg.train.device = "cpu"

    missing = object()
    for override in overrides:
        key = override.partition("=")[0]
        if key.startswith("train.") and OmegaConf.select(cfg, key, default=missing) is missing:
            raise CoalError(f"{key}: {config_file} has no such key")
    try:
        cfg = LazyConfig.apply_overrides(cfg, list(overrides))
    except (KeyError, OmegaConfBaseException) as error:
        raise CoalError(f"command line: {error}") from None
    validate_device(cfg.train.device)
    return cfg


def get_dataset_names(loader: DictConfig) -> list[str]:
    """Return the DatasetCatalog names that a `dataloader.train` or `dataloader.test` section reads."""
    names = loader.dataset.names
    return [names] if isinstance(names, str) else list(names)


def set_class_count(model: DictConfig, class_count: int) -> None:
    """Set every `num_classes` below `model`, except that of a class-agnostic mask head."""
    for node in list(_iter_nodes(model)):
        if "num_classes" not in node:
            continue
        is_class_agnostic = node.num_classes == 1 and "mask" in str(node.get("_target_")).lower()
        if not is_class_agnostic:
            node.num_classes = class_count


def _iter_nodes(node: Any) -> Iterator[DictConfig]:
    if isinstance(node, DictConfig):
        yield node
        for child in node.values():
            yield from _iter_nodes(child)
    elif isinstance(node, ListConfig):
        for child in node:
            yield from _iter_nodes(child)
