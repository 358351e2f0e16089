"""The `export` command's arguments."""

import logging
from typing import Annotated

from typer import Option

from coal_d2.cli import options

logger = logging.getLogger(__name__)


def export(
    output: options.Output,
    model: Annotated[str | None, Option(help="A model.safetensors, or a shipped model.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write an ONNX bundle, which runs without torch or Detectron2."""
    from coal_d2.workflows.export import export_model

    export_model(model, output, overwrite=overwrite)
    logger.info("Wrote the bundle %s", output)
