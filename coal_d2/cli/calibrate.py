"""The arguments of `coal-d2 calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.cli import options
from coal_d2.cli.values import parse_numbers


def calibrate(
    images: Annotated[
        list[Path],
        Argument(
            help="The target on the belt. More images of a checkerboard, in all parts of the frame, correct the lens."
        ),
    ],
    output: Annotated[Path, Option(help="The camera file to write.")],
    checkerboard: Annotated[str | None, Option(help="Its inner corners, such as 9x6.")] = None,
    square_mm: Annotated[float | None, Option(help="The side of one of its squares.")] = None,
    aruco_mm: Annotated[float | None, Option(help="The side of an ArUco marker's black square.")] = None,
    points: Annotated[str | None, Option(help="The ends of a known length on the belt, in pixels: 'x,y x,y'.")] = None,
    length_mm: Annotated[float | None, Option(help="The distance between those points.")] = None,
    outline: options.Outline = None,
    direction: options.Direction = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a camera file from images of a checkerboard, an ArUco marker or a known length."""
    from coal_d2.workflows.calibrate import calibrate_camera

    pattern_size = None
    if checkerboard:
        column_count, row_count = parse_numbers(checkerboard, "--checkerboard", "x", count=2)
        pattern_size = (int(column_count), int(row_count))
    calibrate_camera(
        images,
        output,
        checkerboard=pattern_size,
        square_mm=square_mm,
        aruco_mm=aruco_mm,
        points=points,
        length_mm=length_mm,
        outline=outline,
        direction=direction,
        overwrite=overwrite,
    )
