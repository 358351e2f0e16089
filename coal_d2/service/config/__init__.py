"""The schema and reader of `plant.toml`. The models' field names are the TOML keys."""

from coal_d2.service.config.camera import CameraConfig
from coal_d2.service.config.plant import PlantConfig, read_config

__all__ = ["CameraConfig", "PlantConfig", "read_config"]
