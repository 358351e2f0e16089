"""The arguments of `coal-d2 measure`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options
from coal_d2.cli.progress import make_progress_wrapper
from coal_d2.cli.values import parse_numbers, parse_sieves

logger = logging.getLogger(__name__)


def measure(
    inputs: Annotated[list[Path], Argument(help="Images, videos, directories or globs; or labels.")],
    output: options.Output,
    mm_per_pixel: options.MmPerPixel = None,
    same_scale: Annotated[bool, Option("--same-scale", help="--mm-per-pixel holds for images of every size.")] = False,
    camera: options.Camera = None,
    outline: options.Outline = None,
    model: options.Model = None,
    from_labels: Annotated[bool, Option("--from-labels", help="Measure labelled masks, with no model.")] = False,
    split: Annotated[str | None, Option(help="With --from-labels, only this split.")] = None,
    sieves: Annotated[str | None, Option(help="Size class limits: 6,13,25,50,100 (default) or 1/2in,1in.")] = None,
    percentiles: Annotated[str | None, Option(help="The D values to report; 10,50,80 by default.")] = None,
    window: Annotated[str | None, Option(help="A target range of sizes, such as 8-13.")] = None,
    oversize: options.Oversize = None,
    sieve: Annotated[Path | None, Option(help="A laboratory's sieve analysis (CSV or .xlsx) to fit to.")] = None,
    correction: options.CorrectionFile = None,
    compare: Annotated[list[Path] | None, Option(help="An earlier run's output to plot with; repeatable.")] = None,
    density: options.Density = None,
    gangue_class: Annotated[list[str] | None, Option(help="A class to count as gangue; repeatable.")] = None,
    thickness: options.Thickness = 0.7,
    direction: options.Direction = None,
    belt_speed: options.BeltSpeed = None,
    period: Annotated[int, Option(help="Seconds of video per row of trend.csv.")] = 60,
    threshold: options.Threshold = None,
    scale: options.Scale = None,
    backend: options.Backend = "auto",
    classes: options.Classes = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure sizes and gangue content, and write report.html, summary.json and tables."""
    from coal_d2.belt.sizing.mass import parse_densities
    from coal_d2.workflows.measure import measure_sizes
    from coal_d2.workflows.measurement_result import REPORT_FILE

    result = measure_sizes(
        inputs,
        output_directory=output,
        mm_per_pixel=mm_per_pixel,
        same_scale=same_scale,
        camera=camera,
        outline=outline,
        model=model,
        from_labels=from_labels,
        split=split,
        sieves=None if sieves is None else parse_sieves(sieves),
        percentiles=None if percentiles is None else parse_numbers(percentiles.lower(), "--percentiles", ",dp"),
        window=None if window is None else sorted(parse_numbers(window, "--window", "-,", count=2)),
        oversize=oversize,
        sieve=sieve,
        correction=correction,
        compare=compare or (),
        density=parse_densities(density),
        gangue_class=gangue_class or (),
        thickness=thickness,
        direction=direction,
        belt_speed=belt_speed,
        period=period,
        threshold=threshold,
        scale=scale,
        backend=backend,
        classes=classes,
        overwrite=overwrite,
        progress=make_progress_wrapper("Measuring"),
    )
    logger.info("%d lumps: open %s", result.summary["count"], output / REPORT_FILE)
    if result.failures:
        sys.exit(f"error: {len(result.failures)} of the inputs could not be measured; the rest were")
