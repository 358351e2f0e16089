"""Train a second model for foreign objects, and compose it with the model for lumps.

Each model is an ordinary run in a subdirectory. Learning foreign objects therefore costs no accuracy on lumps, and
works on data in which the lumps are not labeled.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from detectron2.utils import comm

from coal_d2.checkpoint.model_file import COMPOSED_MODEL_FILES, compose_model_files
from coal_d2.checkpoint.training_checkpoints import list_checkpoints
from coal_d2.data.dataset import Dataset, Sample
from coal_d2.io.output import OutputDirectory
from coal_d2.modeling.config_values import ConfigValues
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.structures.classes import normalize_class_name
from coal_d2.training.config.loader import (
    CONFIG_DIRECTORY,
    MACHINE_KEYS,
    SCHEDULE_KEYS,
    format_overrides,
    is_semantic,
    load_config,
    parse_overrides,
)
from coal_d2.training.initial_weights import InitialWeights
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.train.eval_only import evaluate_yaml_config
from coal_d2.workflows.train.request import TrainingRequest, TrainingResult
from coal_d2.workflows.train.training_data import load_dataset
from coal_d2.workflows.train.yaml_run import train_yaml_config

_FOREIGN_CONFIG = CONFIG_DIRECTORY / "foreign.yaml"
# The overrides that apply to both runs. The others apply to the run for lumps.
_COMMON_KEYS = {*SCHEDULE_KEYS, *MACHINE_KEYS, "SEED", "SOLVER.IMS_PER_BATCH", "TEST.VALIDATIONS"}


def train_with_foreign_objects(request: TrainingRequest, foreign_names: Sequence[str]) -> TrainingResult:
    """Train both models. If all classes are in `foreign_names`, the initial weights are the model for lumps."""
    cfg = load_config(request.config_file, request.overrides)
    if is_semantic(cfg) or cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
        raise CoalError("--foreign: requires a CoalRCNN config; remove --config-file")
    directory = Path(cfg.OUTPUT_DIR)
    if list_checkpoints(directory):
        raise CoalError(f"{directory}: has a run without foreign objects; choose another output")
    output = OutputDirectory(directory, "train", request.overwrite or request.resume, lambda name: name == MODEL_FILE)
    output.validate(COMPOSED_MODEL_FILES)

    dataset = load_dataset(request, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)
    foreign_classes = _match_classes(foreign_names, dataset.classes)
    lump_classes = [name for name in dataset.classes if name not in foreign_classes]
    overrides = parse_overrides(request.overrides)

    def train_part(name: str, config_file: Path | str, values: ConfigValues, classes: list[str]) -> Path:
        part_overrides = format_overrides(values | {"OUTPUT_DIR": str(directory / name)})
        data = _select_classes(dataset, classes)
        train_yaml_config(replace(request, config_file=config_file, overrides=part_overrides, data=data))
        return directory / name / MODEL_FILE

    if lump_classes:
        if cfg.SOLVER.MINUTES:
            overrides["SOLVER.MINUTES"] = cfg.SOLVER.MINUTES / 2
        lump_path = train_part("lumps", request.config_file, overrides, lump_classes)
    else:
        initial_weights = InitialWeights.from_config(cfg)
        if not (initial_weights and initial_weights.config_values):
            raise CoalError("--foreign: the lumps are not labeled, so MODEL.WEIGHTS must be a model of this project")
        lump_path = initial_weights.path
    common_overrides = {key: value for key, value in overrides.items() if key in _COMMON_KEYS}
    foreign_path = train_part("foreign", _FOREIGN_CONFIG, common_overrides, foreign_classes)
    if not comm.is_main_process():
        return TrainingResult(directory, {})

    with output.stage(COMPOSED_MODEL_FILES) as staging_directory:
        compose_model_files(lump_path, foreign_path, staging_directory)
    evaluation_overrides = format_overrides(common_overrides | {"OUTPUT_DIR": str(directory)})
    report = evaluate_yaml_config(TrainingRequest(_FOREIGN_CONFIG, evaluation_overrides, dataset))
    return TrainingResult(directory, report)


def _match_classes(names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return the `classes` that `names` refer to, in the data set's order and spelling."""
    normalized_names = set(map(normalize_class_name, names))
    unknown_names = sorted(normalized_names - set(map(normalize_class_name, classes)))
    if unknown_names:
        raise CoalError(f"--foreign: there is no class '{unknown_names[0]}'; the classes are {', '.join(classes)}")
    return [name for name in classes if normalize_class_name(name) in normalized_names]


def _select_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """Return the data set with only the annotations of `classes`, renumbered in that order."""
    new_ids = {dataset.classes.index(name): index for index, name in enumerate(classes)}
    splits: dict[str, list[Sample]] = {split: [] for split in dataset.splits}
    for split, samples in dataset.splits.items():
        for sample in samples:
            annotations = [
                replace(annotation, class_id=new_ids[annotation.class_id])
                for annotation in sample.annotations
                if annotation.class_id in new_ids
            ]
            splits[split].append(replace(sample, annotations=annotations))
    return Dataset(dataset.source, tuple(classes), splits)
