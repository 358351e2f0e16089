"""The base model and the field types of `plant.toml`.

A validation error names the key but never includes the value, which may contain a password.
"""

import os
import ssl
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationInfo

from coal_d2.belt.calibration import validate_roi_polygon

_FORBIDDEN_UNICODE_CATEGORIES = ("Cc", "Cs")  # control characters and surrogates
_NO_PERMISSION_MESSAGE = "this user has no permission to read the file; grant it, or use LoadCredential= under systemd"


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


def format_key(location: Sequence[int | str]) -> str:
    """Format a pydantic error location with 1-based indices: ("cameras", 1, "source") is `cameras[2].source`."""
    parts = [f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location]
    return "".join(parts).lstrip(".")


def resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the config file's directory, which is the validation context."""
    base_directory = info.context or Path()
    return base_directory / path.expanduser()


def require_readable_file(path: Path) -> Path:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError("there is no such file") from None
    except PermissionError:  # for one of its directories
        raise ValueError(_NO_PERMISSION_MESSAGE) from None
    if not os.access(path, os.R_OK):
        raise ValueError(_NO_PERMISSION_MESSAGE)
    if path.is_dir():
        raise ValueError("expected a file, got a directory")
    return path


def _validate_certificate_file(path: Path) -> Path:
    try:
        ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise ValueError("expected a certificate in PEM format") from None
    return path


def _validate_name(name: str) -> str:
    has_control_character = any(unicodedata.category(char) in _FORBIDDEN_UNICODE_CATEGORIES for char in name)
    if has_control_character or name != name.strip():
        raise ValueError("a name must not contain control characters, or start or end with whitespace")
    return name


def _validate_polygon(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    validate_roi_polygon(points)
    return points


def _validate_topic(topic: str) -> str:
    if not topic.isprintable() or "+" in topic or "#" in topic or topic.startswith("$"):
        raise ValueError("a topic must be printable, must not contain + or #, and must not start with $")
    return topic


Name = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_validate_name)]
Topic = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_validate_topic)]
ResolvedPath = Annotated[Path, AfterValidator(resolve_path)]
ReadableFile = Annotated[ResolvedPath, AfterValidator(require_readable_file)]
PemCertificateFile = Annotated[ReadableFile, AfterValidator(_validate_certificate_file)]
PositiveFloat = Annotated[float, Field(gt=0, le=1e9)]
Percent = Annotated[float, Field(ge=0, le=100)]
Port = Annotated[int, Field(ge=1, le=65535)]
Password = Annotated[SecretStr, Field(min_length=8)]
RoiPolygon = Annotated[list[tuple[float, float]], Field(max_length=64), AfterValidator(_validate_polygon)]
