"""The top level of `plant.toml`, and its reader."""

import datetime
import os
import re
import socket
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from coal_d2.io.files import read_text
from coal_d2.service.config.camera import CameraConfig
from coal_d2.service.config.fields import Name, PositiveFloat, ResolvedPath, StrictModel, format_key
from coal_d2.service.config.network import ModbusConfig, MqttConfig, OpcUaConfig, WebConfig
from coal_d2.utils.errors import CoalError

_ENVIRONMENT_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")
_MESSAGE_BY_ERROR_TYPE = {"extra_forbidden": "there is no such key; see docs/plant-file.md", "missing": "is missing"}


class ShiftConfig(StrictModel):
    name: Name
    start: datetime.time

    @field_validator("start", mode="before")
    @classmethod
    def _parse_start(cls, start: Any) -> str:
        if not re.fullmatch(r"\d\d?:\d\d(:00)?", str(start)):
            raise ValueError('expected a time of day such as "06:00"')
        return str(start).zfill(len("HH:MM"))


class RetentionConfig(StrictModel):
    days: PositiveFloat = 400
    picture_days: PositiveFloat = 60
    picture_megabytes: PositiveFloat = 300


_DEFAULT_SHIFTS = [
    ShiftConfig(name="Early", start=datetime.time(6)),
    ShiftConfig(name="Late", start=datetime.time(14)),
    ShiftConfig(name="Night", start=datetime.time(22)),
]


class PlantConfig(StrictModel):
    """The contents of `plant.toml`. docs/plant-file.md describes each field."""

    name: Name = Field(default_factory=lambda: socket.gethostname()[:64])
    data: ResolvedPath = Path("coal-d2-data")
    timezone: ZoneInfo | None = None
    keep: RetentionConfig = RetentionConfig()
    web: WebConfig = WebConfig()
    opcua: OpcUaConfig | None = None
    modbus: ModbusConfig | None = None
    mqtt: MqttConfig | None = None
    shifts: list[ShiftConfig] = Field(_DEFAULT_SHIFTS, min_length=1, max_length=24)
    cameras: list[CameraConfig] = Field(min_length=1, max_length=64)

    @field_validator("shifts")
    @classmethod
    def _sort_shifts(cls, shifts: list[ShiftConfig]) -> list[ShiftConfig]:
        _require_unique([shift.start for shift in shifts], "start")
        return sorted(shifts, key=lambda shift: shift.start)

    @field_validator("cameras")
    @classmethod
    def _validate_cameras(cls, cameras: list[CameraConfig], info: ValidationInfo) -> list[CameraConfig]:
        _require_unique([camera.name.casefold() for camera in cameras], "name")
        # An invalid [mqtt] section is absent from `info.data`, and has its own error.
        is_mqtt_disabled = "mqtt" in info.data and info.data["mqtt"] is None
        if is_mqtt_disabled and any(camera.sorter and camera.sorter.uses_mqtt for camera in cameras):
            raise ValueError('a sorter uses MQTT; add an [mqtt] section, or set to = "stdout" and no encoder topic')
        return cameras


def read_config(path: Path) -> PlantConfig:
    """Read and validate a plant file.

    Args:
        path: a TOML file. Paths in it are relative to its directory, and `${NAME}` is an environment variable.

    Raises:
        CoalError: naming the file and the first invalid key.
    """
    try:
        content = _expand_variables(tomllib.loads(read_text(path)), (), path)
        return PlantConfig.model_validate(content, context=path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CoalError(f"{path}: not valid TOML ({error}); fix the syntax") from None
    except ValidationError as error:
        raise CoalError(f"{path}: {_format_validation_error(error)}") from None


def _require_unique(values: Sequence[object], key: str) -> None:
    if len(set(values)) < len(values):
        raise ValueError(f"two entries have the same {key}")


def _format_validation_error(error: ValidationError) -> str:
    # A misspelled key is reported as both unknown and missing. The unknown key is more informative.
    unknown_key_errors = [details for details in error.errors() if details["type"] == "extra_forbidden"]
    details = (unknown_key_errors or error.errors())[0]
    message = _MESSAGE_BY_ERROR_TYPE.get(details["type"], details["msg"].removeprefix("Value error, "))
    return f"{format_key(details['loc'])}: {message}"


def _expand_variables(value: Any, location: tuple[int | str, ...], path: Path) -> Any:
    """Replace each `${NAME}` in the strings of `value`. `location` and `path` identify it in error messages."""
    if isinstance(value, dict):
        return {key: _expand_variables(item, (*location, key), path) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, (*location, index), path) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def get_replacement(match: re.Match[str]) -> str:
        name = match[1]
        if name not in os.environ:
            raise CoalError(f"{path}: {format_key(location)}: the environment variable {name} is not set; set it")
        is_url_credential = "://" in value[: match.start()] and "@" in value[match.end() :]
        return quote(os.environ[name], safe="") if is_url_credential else os.environ[name]

    return _ENVIRONMENT_VARIABLE_PATTERN.sub(get_replacement, value)
