"""The `stream` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options


def stream(
    source: Annotated[str, Argument(help="A video file, a camera index or an RTSP URL.")],
    mm_per_pixel: options.MmPerPixel = None,
    camera: options.Camera = None,
    outline: options.Outline = None,
    model: options.Model = None,
    direction: options.Direction = None,
    belt_speed: options.BeltSpeed = None,
    line: Annotated[float, Option(help="Where lumps are reported: 0 is where they enter, 1 where they leave.")] = 0.6,
    pick_line: Annotated[float | None, Option(help="Report arrival times for this many mm past --line.")] = None,
    heartbeat: Annotated[float | None, Option(help="Seconds between heartbeats.")] = None,
    statistics: Annotated[float | None, Option(help="Seconds between rolling size and gangue statistics.")] = None,
    oversize: options.Oversize = None,
    lumps: Annotated[bool, Option(help="Print a line for each lump.")] = True,
    wait: Annotated[bool, Option("--wait", help="Retry a camera that is down at the start.")] = False,
    video: Annotated[Path | None, Option(help="Write an annotated MP4 here.")] = None,
    every_frame: Annotated[bool, Option("--every-frame", help="Segment every frame, as --video does.")] = False,
    correction: options.CorrectionFile = None,
    density: options.Density = None,
    thickness: options.Thickness = 0.7,
    threshold: options.Threshold = None,
    scale: options.Scale = None,
    backend: options.Backend = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Print one JSON line for each lump that passes."""
    from coal_d2.belt.sizing.mass import parse_densities
    from coal_d2.belt.tracking.events import Event, LumpEvent
    from coal_d2.workflows.stream import stream_events

    def print_event(event: Event) -> None:
        if lumps or not isinstance(event, LumpEvent):
            print(json.dumps(event.to_json()), flush=True)

    stream_events(
        source,
        print_event,
        mm_per_pixel=mm_per_pixel,
        camera=camera,
        outline=outline,
        direction=direction,
        model=model,
        backend=backend,
        threshold=threshold,
        scale=scale,
        line=line,
        belt_speed=belt_speed,
        pick_line=pick_line,
        every_frame=every_frame,
        heartbeat_period=heartbeat,
        statistics_period=statistics,
        oversize=oversize,
        correction=correction,
        density=parse_densities(density),
        thickness=thickness,
        wait=wait,
        video_path=video,
        overwrite=overwrite,
    )
