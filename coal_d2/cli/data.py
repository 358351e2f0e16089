"""`coal-d2 data check` and `coal-d2 data convert`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from coal_d2.cli import options
from coal_d2.cli.error_handling import sanitize_text
from coal_d2.cli.values import parse_numbers

if TYPE_CHECKING:
    from coal_d2.workflows.dataset import DataReport

app = Typer(help="Check and convert labeled data.", no_args_is_help=True)

DataPath = Annotated[Path, Argument(help="A directory of labeled images, or a label file.")]


@app.command()
def check(
    path: DataPath,
    as_json: options.Json = False,
    contact_sheet_path: Annotated[
        Path | None, Option("--sheet", help="The path of the contact sheet; a temporary file by default.")
    ] = None,
    classes: options.Classes = None,
    overwrite: options.Overwrite = False,
) -> None:
    """List every problem, print statistics, and draw labels on images. Exits with 1 if there are errors."""
    from coal_d2.workflows.dataset import check_data

    report = check_data(path, classes=classes, contact_sheet_path=contact_sheet_path, overwrite=overwrite)
    if as_json:
        print(json.dumps(report.to_dict()))
    else:
        _print_report(report)
    if report.problems.errors:
        sys.exit(f"error: {sanitize_text(report.problems.errors[0])}")


@app.command()
def convert(
    path: DataPath,
    output: options.Output,
    label_format: Annotated[str, Option("--format", help="coco, labelme or yolo.")] = "coco",
    split: Annotated[str | None, Option(help="Create new splits by ratio: 80:20, or 60:20:20 with test.")] = None,
    seed: Annotated[int, Option(min=0, help="The random seed of --split.")] = 0,
    skip_invalid: Annotated[bool, Option("--skip-bad", help="Omit unreadable images and labels.")] = False,
    classes: options.Classes = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a data set in another format, with copies of its images."""
    from coal_d2.workflows.dataset import convert_data

    split_ratios = None if split is None else parse_numbers(split, "--split", separators=":,/")
    convert_data(
        path,
        output,
        label_format=label_format,
        split_ratios=split_ratios,
        seed=seed,
        skip_invalid=skip_invalid,
        classes=classes,
        overwrite=overwrite,
    )


def _print_report(report: "DataReport") -> None:
    from tabulate import tabulate

    dataset = report.dataset
    statistics = report.statistics
    for problem in report.problems:
        print(sanitize_text(f"{problem.severity}: {problem}"))

    counts_by_split = [dataset.count_instances(split) for split in dataset.splits]
    rows = [["(images)", *statistics["splits"].values()]]
    for class_name in dataset.classes:
        rows.append([sanitize_text(class_name), *(counts[class_name] for counts in counts_by_split)])
    print(tabulate(rows, headers=["class", *dataset.splits]))

    sizes = ", ".join(f"{name} {value:g}" for name, value in statistics["lump_size_px"].items())
    max_instance_count = statistics["most_instances_in_an_image"]
    print(f"Lump size in pixels: {sizes or 'none'}. Most lumps in an image: {max_instance_count}.")
    if statistics["boxes"]:
        print(f"{statistics['boxes']} lumps have only a box. Training converts them to masks with the teacher model.")
    error_count = len(report.problems.errors)
    print(f"{error_count} errors, {len(report.problems) - error_count} warnings")
