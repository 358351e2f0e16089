"""The arguments and the result of a training run."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import Report
from coal_d2.evaluation.tables import format_report


@dataclass(frozen=True)
class TrainingRequest:
    """The arguments of `train_model`, which describes them. `overrides` includes the output directory."""

    config_file: Path | str
    overrides: Sequence[Any] = ()
    data: Path | Dataset | None = None
    classes: str | None = None
    teacher: str | None = None
    hooks: Sequence[Any] = ()
    resume: bool = False
    overwrite: bool = False
    check_overrides: bool = True


@dataclass(frozen=True)
class TrainingResult:
    """A finished run. Pass it wherever a model's path is expected. A notebook displays its report and plots.

    Attributes:
        report: the kept model's report on the test split if the data has one, and otherwise on val. It is empty in
            every process but the main one.
    """

    output_directory: Path
    report: Report

    @property
    def plot_paths(self) -> list[Path]:
        """The confusion matrix, the precision-recall curves and the training curves."""
        return sorted((self.output_directory / "inference").glob("*.png"))

    def __fspath__(self) -> str:
        return os.fspath(self.output_directory)

    def __str__(self) -> str:
        return os.fspath(self.output_directory)

    def _repr_html_(self) -> str:
        elements = [f"<pre>{escape(format_report(self.report))}</pre>"]
        for path in self.plot_paths:
            encoded_image = base64.b64encode(path.read_bytes()).decode()
            elements.append(f'<img alt="{escape(path.stem)}" src="data:image/png;base64,{encoded_image}">')
        return "".join(elements)
