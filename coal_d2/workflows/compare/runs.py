"""Trains the runs of a table's rows, and reuses those that are finished."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from detectron2.config import CfgNode

from coal_d2.checkpoint.model_file import build_network
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.io.files import read_json, read_yaml, write_json
from coal_d2.modeling.config_values import build_default_config, flatten_config
from coal_d2.training.config import find_config, is_semantic, load_config
from coal_d2.training.config.loader import SCHEDULE_KEYS, format_overrides, parse_overrides
from coal_d2.workflows.train import train_model

logger = logging.getLogger(__name__)

_RESULT_FILE = "result.json"  # written last, so it marks a finished run
_DIGEST_LENGTH = 8


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    directory: Path
    report: Report


@dataclass(frozen=True)
class RowConfig:
    """The config of one row.

    Attributes:
        config_file: a path, or the name of a packaged config.
        overrides: a KEY VALUE list.
        cfg: the file merged with the overrides.
    """

    config_file: str
    overrides: Sequence[Any]
    cfg: CfgNode

    @classmethod
    def load(cls, config_file: str, overrides: Sequence[Any], small: bool) -> Self:
        """Read a config. With `small`, the settings that scale it down for a CPU precede `overrides`."""
        if small:
            overrides = [*_read_small_overrides(config_file, overrides), *overrides]
        return cls(config_file, overrides, load_config(config_file, overrides))

    def validate_network(self) -> None:
        """Raise CoalError if the network cannot be built."""
        build_network(load_config(self.config_file, [*self.overrides, "MODEL.DEVICE", "cpu"]), self.config_file)


def train_missing_runs(row_config: RowConfig, dataset: Dataset, seed_count: int, runs_directory: Path) -> list[Run]:
    """Return one run per seed, training or resuming those that are not finished.

    A run's directory is named after a digest of its config and its data. Tables therefore share their common runs, and
    a run is never reused after a setting or an image has changed.
    """
    config_file = row_config.config_file
    digest = hashlib.sha256(_compute_dataset_digest(dataset) + _serialize_config(row_config.cfg)).hexdigest()
    row_directory = runs_directory / f"{Path(config_file).stem}-{digest[:_DIGEST_LENGTH]}"
    runs = []
    for seed in range(seed_count):
        directory = row_directory / f"seed{seed}"
        if not (directory / _RESULT_FILE).exists():
            logger.info("Training %s, seed %d, in %s", config_file, seed, directory)
            # All rows receive the same overrides, so some keys may not apply to this model.
            result = train_model(
                dataset,
                directory,
                config_file=config_file,
                overrides=[*row_config.overrides, "SEED", seed],
                resume=True,
                check_overrides=False,
            )
            write_json(directory / _RESULT_FILE, result.report, indent=1)
        runs.append(Run(directory, read_json(directory / _RESULT_FILE)))
    return runs


def _read_small_overrides(config_file: str, user_overrides: Sequence[Any]) -> list[Any]:
    overlay_name = "paper/small_semantic" if is_semantic(load_config(config_file)) else "paper/small_rcnn"
    values = dict(flatten_config(read_yaml(find_config(overlay_name))))
    if any(key in SCHEDULE_KEYS for key in parse_overrides(user_overrides)):
        del values["SOLVER.MAX_ITER"]
    return format_overrides(values)


def _serialize_config(cfg: CfgNode) -> bytes:
    # Default values are omitted, so that a release that adds a key does not invalidate finished runs.
    defaults = dict(flatten_config(build_default_config()))
    changed_items = [
        (key, value) for key, value in flatten_config(cfg) if key != "MODEL.DEVICE" and value != defaults.get(key)
    ]
    return repr(sorted(changed_items)).encode()


def _compute_dataset_digest(dataset: Dataset) -> bytes:
    digest = hashlib.sha256(repr(dataset.classes).encode())
    for split, samples in sorted(dataset.splits.items()):
        digest.update(repr((split, len(samples))).encode())
        for sample in samples:
            digest.update(sample.content or sample.path.read_bytes())
            labels = [(annotation.class_id, annotation.rle["counts"]) for annotation in sample.annotations]
            digest.update(repr(labels).encode())
    return digest.digest()
