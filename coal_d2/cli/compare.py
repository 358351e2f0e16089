"""`coal-d2 compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options
from coal_d2.cli.evaluate import CategoryIds, ImageIds
from coal_d2.utils.errors import CoalError, require_detectron2


def compare(
    rows: Annotated[list[str], Argument(help="Configs, or tables: ablation, necks, models, semantic.")],
    data: options.Data,
    output: options.Output,
    iterations: Annotated[int | None, Option(min=1, help="The length of each run; by default the config's.")] = None,
    minutes: Annotated[float | None, Option(help="The duration of each run, instead of --iterations.")] = None,
    seeds: Annotated[int, Option(min=1, help="The number of runs per row and fold.")] = 1,
    folds: Annotated[int | None, Option(min=2, help="Cross-validate over this many folds.")] = None,
    small: Annotated[bool, Option("--small", help="Scale every row down in the same way, for a CPU.")] = False,
    results: Annotated[
        list[str] | None, Option(help="NAME=FILE: another tool's COCO results on test, or on val if there is no test.")
    ] = None,
    image_ids: ImageIds = None,
    category_ids: CategoryIds = None,
    settings: Annotated[list[str] | None, Option("--set", help="KEY=VALUE for every row; repeatable.")] = None,
    classes: options.Classes = None,
) -> None:
    """Train the runs that are missing, then write the papers' tables and plots."""
    require_detectron2("Comparing")
    overrides = []
    for key, value in _parse_assignments(settings, "--set"):
        overrides += [key, value]
    results_files = {title: Path(path) for title, path in _parse_assignments(results, "--results")}

    from coal_d2.workflows.compare import compare_models

    tables = compare_models(
        rows,
        data,
        output,
        iterations=iterations,
        minutes=minutes,
        seeds=seeds,
        folds=folds,
        small=small,
        overrides=overrides,
        classes=classes,
        results_files=results_files,
        image_ids=image_ids,
        category_ids=category_ids,
    )
    for table in tables.values():
        print(table, end="\n\n")


def _parse_assignments(entries: list[str] | None, option_name: str) -> list[tuple[str, str]]:
    assignments = []
    for entry in entries or []:
        name, separator, value = entry.partition("=")
        if not separator:
            raise CoalError(f"{option_name} {entry}: expected NAME=VALUE")
        assignments.append((name, value))
    return assignments
