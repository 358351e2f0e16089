"""Loading and validating training configs."""

from coal_d2.training.config.loader import find_config, is_semantic, load_config

__all__ = ["find_config", "is_semantic", "load_config"]
