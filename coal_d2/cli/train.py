from pathlib import Path
from typing import Annotated

from typer import Option

from coal_d2.cli import options


def train(
    data: options.Data,
    output: options.Output,
    overrides: options.Overrides = None,
    config_file: Annotated[Path | None, Option(help="A file or a bundled config; the rt model by default.")] = None,
    minutes: Annotated[float | None, Option(help="Train for this long, validation included.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the output directory.")] = False,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start from random, not pretrained, weights.")] = False,
    foreign: Annotated[str | None, Option(help="Classes that are not material, such as armature,wood.")] = None,
    classes: options.Classes = None,
    teacher: options.Teacher = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on labeled images, and keep the best as OUTPUT/model.safetensors."""
    from coal_d2.evaluation.tables import format_report
    from coal_d2.workflows.train import train_model

    weight_overrides = ["MODEL.WEIGHTS", ""] if from_scratch else []
    result = train_model(
        data,
        output,
        config_file=config_file,
        minutes=minutes,
        overrides=[*weight_overrides, *(overrides or [])],
        resume=resume,
        overwrite=overwrite,
        foreign_classes=foreign.split(",") if foreign else (),
        classes=classes,
        teacher=teacher,
    )
    print(format_report(result.report))
