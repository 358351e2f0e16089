"""`coal-d2 label`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options
from coal_d2.cli.progress import make_progress_wrapper
from coal_d2.structures.classes import normalize_class_name
from coal_d2.utils.errors import CoalError

ClassInputs = Annotated[
    list[str],
    Argument(
        metavar="[CLASS=]INPUT...",
        help="Images, videos, directories or globs. CLASS= assigns one class to all lumps in the input.",
    ),
]


def label(
    inputs: ClassInputs,
    output: options.Output,
    frames: Annotated[int, Option(min=1, help="The maximum number of frames, divided equally among the classes.")] = 40,
    model: options.Model = None,
    teacher: options.Teacher = None,
    scale: options.Scale = None,
) -> None:
    """Label the lumps in a diverse set of frames, as a LabelMe directory that `train --data` accepts."""
    from coal_d2.workflows.label import label_inputs

    result = label_inputs(
        _parse_class_inputs(inputs),
        output,
        max_frames=frames,
        model=model,
        teacher=teacher,
        scale=scale,
        selection_progress=make_progress_wrapper("Selecting"),
        labeling_progress=make_progress_wrapper("Labeling"),
    )
    if result.failures:
        sys.exit(f"error: {len(result.failures)} of the inputs could not be read")


def _parse_class_inputs(arguments: list[str]) -> dict[str | None, list[str]]:
    """Group [CLASS=]INPUT arguments by class. An existing path has no class, even if it contains an equals sign."""
    first_spellings: dict[str, str] = {}
    inputs_by_class: dict[str | None, list[str]] = {}
    for argument in arguments:
        prefix, separator, path = argument.partition("=")
        if not separator or Path(argument).exists() or "/" in prefix or "\\" in prefix:
            inputs_by_class.setdefault(None, []).append(argument)
            continue
        if not prefix.strip() or not path or prefix.startswith("_"):
            raise CoalError(f"{argument}: expected CLASS=INPUT, such as coal=photos/coal")
        class_name = first_spellings.setdefault(normalize_class_name(prefix), prefix.strip())
        # The shell does not expand a tilde after the equals sign.
        inputs_by_class.setdefault(class_name, []).append(str(Path(path).expanduser()))
    return inputs_by_class
