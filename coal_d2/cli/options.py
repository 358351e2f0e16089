"""Typer options that are common to several commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[Path, Option(help="Labelled images: COCO, LabelMe, YOLO, VIA, Pascal VOC or mask images.")]
Classes = Annotated[str | None, Option(help="Names for YOLO's numbers or masks' values: 'coal=1 gangue=0,128,0'.")]
Output = Annotated[Path, Option(help="The output directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output of an earlier run.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY VALUE ...]", help="Config settings.")]
Model = Annotated[str | None, Option(help="A model file, a bundle, or a pretrained model: rt (default), dirunet.")]
Teacher = Annotated[str | None, Option(help="SAM 2.1: its name on Hugging Face, or a local directory.")]
Backend = Annotated[str, Option(help="auto, openvino, onnxruntime, torch or cuda-graphs.")]
Threshold = Annotated[float | None, Option(help="The minimum score; by default the one stored with the model.")]
Scale = Annotated[float | None, Option(help="Frame resize factor; by default the factor stored with the model.")]
MmPerPixel = Annotated[float | None, Option(help="The size of a pixel on the belt.")]
Camera = Annotated[Path | None, Option(help="A camera file from `coal-d2 calibrate`.")]
Outline = Annotated[str | None, Option(help="The belt's corners in pixels: 'x,y x,y x,y x,y'.")]
Direction = Annotated[str | None, Option(help="The belt's direction in the image: down, up, left or right.")]
BeltSpeed = Annotated[float | None, Option(help="In m/s; by default estimated from the images.")]
Density = Annotated[list[str] | None, Option(help="CLASS=T_PER_M3, repeatable; coal=1.4 and others 2.3 by default.")]
Thickness = Annotated[float, Option(help="The ratio of a lump's height to its minimum Feret diameter.")]
CorrectionFile = Annotated[Path | None, Option(help="A correction.json from `measure --sieve`.")]
Oversize = Annotated[float | None, Option(help="The size above which a lump is oversize.")]
