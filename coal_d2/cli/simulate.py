"""The `simulate` command."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from coal_d2.cli import options
from coal_d2.cli.progress import make_progress_wrapper
from coal_d2.cli.values import parse_numbers

logger = logging.getLogger(__name__)


def simulate(
    output: options.Output,
    preset: Annotated[
        str, Option(help="paper, coal, gangue, mixed, overlapping, layer, heap, run-of-mine, fines, empty or varied.")
    ] = "paper",
    images: Annotated[int, Option(min=1, help="The total number of images; a fifth go to val.")] = 200,
    video: Annotated[float | None, Option(min=0.01, help="Write this many seconds of video instead.")] = None,
    belt_speed: Annotated[float, Option(help="In m/s.")] = 2.0,
    fps: float = 25.0,
    size: Annotated[str, Option(help="WIDTHxHEIGHT.")] = "640x480",
    mm_per_pixel: float = 1.0,
    size_mm: Annotated[float | None, Option(help="Rosin-Rammler xc: 63% of the mass is finer.")] = None,
    uniformity: Annotated[float | None, Option(help="Rosin-Rammler n.")] = None,
    textures: Annotated[Path | None, Option(help="A labeled dataset of real rock to take lumps from.")] = None,
    seed: int = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Render belts with known ground truth, as a COCO dataset or a video."""
    from coal_d2.simulation.simulator import Simulation
    from coal_d2.workflows.simulate import simulate_belt

    width, height = map(int, parse_numbers(size, "--size", "x", count=2))
    simulation = Simulation(
        preset=preset,
        width=width,
        height=height,
        mm_per_pixel=mm_per_pixel,
        size_mm=size_mm,
        uniformity=uniformity,
        seed=seed,
        texture_directory=textures,
    )
    simulate_belt(
        simulation,
        output,
        image_count=images,
        video_seconds=video,
        belt_speed=belt_speed,
        fps=fps,
        overwrite=overwrite,
        progress=make_progress_wrapper("Rendering"),
    )
    logger.info("Wrote %s", output)
