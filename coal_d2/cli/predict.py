"""The arguments of `coal-d2 predict`."""

import logging
import sys
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options
from coal_d2.cli.progress import make_progress_wrapper

logger = logging.getLogger(__name__)


def predict(
    inputs: Annotated[list[str], Argument(help="Images, videos, directories or globs.")],
    output: options.Output,
    model: options.Model = None,
    threshold: options.Threshold = None,
    label_format: Annotated[str, Option("--format", help="coco, or labelme for pre-labels to correct.")] = "coco",
    overlays: Annotated[bool, Option(help="Draw the lumps on each image.")] = True,
    scale: options.Scale = None,
    backend: options.Backend = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Segment lumps, and write OUTPUT/predictions.json (COCO) and overlays."""
    from coal_d2.workflows.predict import predict_lumps

    result = predict_lumps(
        inputs,
        output_directory=output,
        model=model,
        threshold=threshold,
        label_format=label_format,
        overlays=overlays,
        scale=scale,
        backend=backend,
        overwrite=overwrite,
        progress=make_progress_wrapper("Predicting"),
    )
    logger.info("%d lumps in %d images: see %s", len(result.coco["annotations"]), len(result.coco["images"]), output)
    if result.failures:
        sys.exit(f"error: {len(result.failures)} of the inputs could not be read; the rest were processed")
