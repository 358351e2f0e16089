"""The exception for user errors, and the check for the optional Detectron2 dependency."""

from importlib.util import find_spec


class CoalError(Exception):
    """An error that the user can fix. Its message is one line that names the file, the cause and the fix."""


def has_detectron2() -> bool:
    """Return whether Detectron2 and torch are installed, without importing them."""
    return find_spec("detectron2") is not None and find_spec("torch") is not None


def require_detectron2(purpose: str) -> None:
    """Raise CoalError unless Detectron2 is installed. `purpose`, such as "Training", starts the message."""
    if not has_detectron2():
        raise CoalError(
            f"{purpose} needs Detectron2, which is not installed: run `conda install -c conda-forge "
            "detectron2`, or `make setup` in a clone of coal_d2"
        )
