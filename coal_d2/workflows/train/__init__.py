"""The `train` command and tools/train_net.py. Importing this package loads no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.utils.errors import CoalError, require_detectron2
from coal_d2.workflows.train.request import TrainingRequest, TrainingResult

__all__ = ["TrainingResult", "evaluate_run", "train_model"]

DEFAULT_CONFIG = "mfccm_mask_rcnn_rt.yaml"
Overrides = Sequence[Any] | Mapping[str, Any]


def train_model(
    data: Path | str | Dataset | None,
    output_directory: Path | str | None = None,
    *,
    config_file: Path | str | None = None,
    minutes: float | None = None,
    overrides: Overrides = (),
    hooks: Sequence[Any] = (),
    resume: bool = False,
    overwrite: bool = False,
    foreign_classes: Sequence[str] = (),
    classes: str | None = None,
    teacher: str | None = None,
    check_overrides: bool = True,
) -> TrainingResult:
    """Train a model, and keep the best one on val as model.safetensors in `output_directory`.

    Args:
        data: labeled images in any format that `read_dataset` reads. With None, the registered names in the config's
            DATASETS are used, or else datasets/coal_gangue.
        output_directory: the config's OUTPUT_DIR by default.
        config_file: a YAML or LazyConfig file, or the name of a bundled config. The rt model by default.
        minutes: a time limit, validation included, that replaces a YAML config's schedule.
        overrides: config values, as a dictionary or as on the command line.
        hooks: additional Detectron2 hooks. They run after validation and before the metrics are written.
        resume: continue the run in `output_directory`.
        overwrite: replace the run in `output_directory`, once the new one has finished.
        foreign_classes: the classes that are not material. A second model is trained to detect them.
        classes: names for the pixel values of mask images.
        teacher: the SAM 2.1 model that converts box labels to masks.
        check_overrides: raise CoalError for an override that has no effect on this model.
    """
    require_detectron2("Training")
    config_file = config_file or DEFAULT_CONFIG
    request = TrainingRequest(
        config_file=config_file,
        overrides=_collect_overrides(config_file, output_directory, minutes, overrides),
        data=Path(data) if isinstance(data, str) else data,
        classes=classes,
        teacher=teacher,
        hooks=hooks,
        resume=resume,
        overwrite=overwrite,
        check_overrides=check_overrides,
    )
    if _is_lazy_config(config_file):
        if foreign_classes:
            raise CoalError(f"{config_file}: --foreign requires a YAML config")
        from coal_d2.workflows.train.lazy_run import train_lazy_config

        return train_lazy_config(request)
    if foreign_classes:
        from coal_d2.workflows.train.foreign_run import train_with_foreign_objects

        return train_with_foreign_objects(request, foreign_classes)
    from coal_d2.workflows.train.yaml_run import train_yaml_config

    return train_yaml_config(request)


def evaluate_run(
    data: Path | Dataset | None,
    *,
    config_file: Path | str | None = None,
    overrides: Overrides = (),
    classes: str | None = None,
) -> Report:
    """Score MODEL.WEIGHTS, or else the model in OUTPUT_DIR, as `train_net.py --eval-only` does.

    The arguments are those of `train_model`. The report is empty in every process but the main one.
    """
    require_detectron2("Evaluating a run")
    config_file = config_file or DEFAULT_CONFIG
    request = TrainingRequest(config_file, _collect_overrides(config_file, None, None, overrides), data, classes)
    if _is_lazy_config(config_file):
        from coal_d2.workflows.train.lazy_run import evaluate_lazy_config

        return evaluate_lazy_config(request)
    from coal_d2.workflows.train.eval_only import evaluate_yaml_config

    return evaluate_yaml_config(request)


def _is_lazy_config(config_file: Path | str) -> bool:
    return Path(config_file).suffix == ".py"


def _collect_overrides(
    config_file: Path | str, output_directory: Path | str | None, minutes: float | None, overrides: Overrides
) -> list[Any]:
    """Return all overrides in the command line's form: KEY VALUE pairs for YAML, and key=value for a LazyConfig."""
    is_lazy = _is_lazy_config(config_file)
    values: dict[str, Any] = {}
    if output_directory is not None:
        values["train.output_dir" if is_lazy else "OUTPUT_DIR"] = str(output_directory)
    if minutes is not None:
        values["train.minutes" if is_lazy else "SOLVER.MINUTES"] = minutes
    if isinstance(overrides, Mapping):
        values |= overrides
        overrides = ()

    arguments: list[Any] = []
    for key, value in values.items():
        value = str(value) if isinstance(value, Path) else value
        arguments += [f"{key}={value!r}"] if is_lazy else [key, value]
    return [*arguments, *overrides]
