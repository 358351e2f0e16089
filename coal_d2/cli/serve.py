"""The `serve` command."""

import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coal_d2.utils.errors import CoalError

_REQUIRED_MODULES = ("fastapi", "uvicorn", "pydantic", "paho", "asyncua", "pymodbus", "prometheus_client", "psutil")


def serve(
    plant: Annotated[Path | None, Argument(metavar="[PLANT.toml]", help="The cameras, alarms and links.")] = None,
    demo: Annotated[bool, Option("--demo", help="Run two simulated belts, and keep nothing.")] = False,
    port: Annotated[int | None, Option(min=1, max=65535, help="The page's port; 8080 by default.")] = None,
) -> None:
    """Run unattended, with a history, alarms, a live page and links to a control system."""
    if demo == (plant is not None):
        raise CoalError("serve: pass either a plant file, such as examples/plant.toml, or --demo")
    if not all(find_spec(module) for module in _REQUIRED_MODULES):
        raise CoalError("serve: the `serve` extra is not installed; run `pip install '.[serve]'` in a clone of coal_d2")
    from coal_d2.service import run
    from coal_d2.service.config import read_config
    from coal_d2.service.demo import build_demo_config

    with ExitStack() as stack:
        if plant:
            config = read_config(plant)
        else:
            data_directory = stack.enter_context(tempfile.TemporaryDirectory())
            config = build_demo_config(Path(data_directory))
        if port:
            web_config = config.web.model_copy(update={"port": port})
            config = config.model_copy(update={"web": web_config})
        try:
            run.serve(config)
        except CoalError as error:
            if plant is None:
                raise
            raise CoalError(f"{plant}: {error}") from None
