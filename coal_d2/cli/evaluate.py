"""`coal-d2 evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from coal_d2.cli import options

ImageIds = Annotated[
    str | None, Option(help="What image_id means in --results: labels (their ids) or stems (of file names).")
]
CategoryIds = Annotated[
    str | None, Option(help="What category_id means in --results: labels (their ids), from-0 or from-1.")
]


def evaluate(
    data: options.Data,
    model: options.Model = None,
    results: Annotated[Path | None, Option(help="Score this COCO results file instead of a model.")] = None,
    split: Annotated[str | None, Option(help="The split to score; val by default.")] = None,
    output: Annotated[Path | None, Option(help="The directory for report.json and the plots.")] = None,
    heat_maps: Annotated[bool, Option("--heat-maps", help="Also draw the neck's features in --output.")] = False,
    agnostic: Annotated[bool, Option("--agnostic", help="Count every lump as one class.")] = False,
    as_json: options.Json = False,
    threshold: options.Threshold = None,
    scale: options.Scale = None,
    backend: options.Backend = "auto",
    classes: options.Classes = None,
    image_ids: ImageIds = None,
    category_ids: CategoryIds = None,
    sheet: Annotated[
        Path | None, Option(help="The image of the worst mistakes; by default in --output, or a temporary file.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model, or any tool's COCO results, against labels."""
    from coal_d2.evaluation.tables import format_report
    from coal_d2.workflows.evaluate import evaluate_model

    report = evaluate_model(
        model,
        data,
        split=split,
        output_directory=output,
        agnostic=agnostic,
        threshold=threshold,
        scale=scale,
        backend=backend,
        classes=classes,
        heat_maps=heat_maps,
        mistakes_file=sheet,
        overwrite=overwrite,
        results_file=results,
        image_ids=image_ids,
        category_ids=category_ids,
    )
    print(json.dumps(report) if as_json else format_report(report))
