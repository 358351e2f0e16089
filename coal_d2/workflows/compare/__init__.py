"""The `compare` command: the papers' tables and plots on any dataset. Importing this package loads Detectron2."""

from coal_d2.workflows.compare.comparison import compare_models

__all__ = ["compare_models"]
