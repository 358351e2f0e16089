"""Segment and measure coal and gangue on conveyor belts. Importing this package loads no torch."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Each public name is imported from its module on first use.
_MODULE_BY_NAME = {
    "add_coal_config": "coal_d2.modeling",
    "CoalError": "coal_d2.utils.errors",
    "CoalEvaluator": "coal_d2.evaluation.evaluator",
    "evaluate_model": "coal_d2.workflows.evaluate",
    "Lumps": "coal_d2.structures.lumps",
    "measure_sizes": "coal_d2.workflows.measure",
    "read_image": "coal_d2.io.images",
    "Segmenter": "coal_d2.inference.segmenter",
    "train_model": "coal_d2.workflows.train",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
