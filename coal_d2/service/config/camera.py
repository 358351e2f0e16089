"""The `[[cameras]]` section of `plant.toml`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from coal_d2.belt.sizing.mass import DEFAULT_THICKNESS, MAX_DENSITY
from coal_d2.belt.tracking.background import ImageFault
from coal_d2.belt.tracking.camera_connection import is_device, is_tls_url
from coal_d2.belt.tracking.health import IMAGE_FAULTS
from coal_d2.processing.model_spec import PRETRAINED_MODELS
from coal_d2.service.config.fields import (
    Name,
    PemCertificateFile,
    Percent,
    PositiveFloat,
    ReadableFile,
    RoiPolygon,
    StrictModel,
    Topic,
    require_readable_file,
    resolve_path,
)
from coal_d2.simulation.loads import PRESETS

SIMULATED_SOURCE_PREFIX = "simulated:"  # followed by the name of a simulation preset
_DEFAULT_HYSTERESIS_FRACTION = 0.02
_MIN_NOZZLE_PITCH_MM = 0.1

_FrameSide = Annotated[int, Field(ge=1, le=100_000)]
BandTagName = Literal[
    "d10_mm",
    "d50_mm",
    "d80_mm",
    "fines_area_percent",
    "load_area_percent",
    "gangue_percent",
    "speed_m_s",
    "tonnes_per_hour",
]


class BandConfig(StrictModel):
    """The allowed range of the tag named by `figure`. An alarm is raised after `seconds` outside the range."""

    figure: BandTagName
    low: float | None = None
    high: float | None = None
    seconds: float = Field(60, ge=0)
    hysteresis: float | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.low is None and self.high is None:
            raise ValueError("set low, high or both")
        if self.low is not None and self.high is not None and self.high - self.low <= 2 * self.effective_hysteresis:
            raise ValueError("high must exceed low by more than twice the hysteresis")
        return self

    @property
    def effective_hysteresis(self) -> float:
        """The distance inside the limits at which the alarm clears."""
        if self.hysteresis is not None:
            return self.hysteresis
        return _DEFAULT_HYSTERESIS_FRACTION * abs((self.high or 0) - (self.low or 0))


class TargetPoint(StrictModel):
    """The allowed percent passing at one size of the target passing curve."""

    size_mm: PositiveFloat
    low: Percent
    high: Percent

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.low > self.high:
            raise ValueError("low must not exceed high")
        return self


class NozzleConfig(StrictModel):
    count: int = Field(ge=1, le=4096)
    first_mm: float
    pitch_mm: float

    @field_validator("pitch_mm")
    @classmethod
    def _validate_pitch(cls, pitch_mm: float) -> float:
        if abs(pitch_mm) < _MIN_NOZZLE_PITCH_MM:
            raise ValueError(f"the distance between adjacent nozzles must be at least {_MIN_NOZZLE_PITCH_MM} mm")
        return pitch_mm


class EncoderConfig(StrictModel):
    counts_per_mm: float
    wrap: int | None = Field(None, ge=256)
    topic: Topic | None = None


class SorterConfig(StrictModel):
    to: Literal["mqtt", "stdout"] = "mqtt"
    distance_mm: float
    classes: list[Name] = Field(default=[])
    min_size_mm: float = Field(0, ge=0)
    max_size_mm: PositiveFloat = 1e9
    latency_ms: float = Field(0, ge=0, le=10_000)
    nozzles: NozzleConfig | None = None
    encoder: EncoderConfig | None = None

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.min_size_mm >= self.max_size_mm:
            raise ValueError("min_size_mm must be less than max_size_mm")
        if self.encoder and self.encoder.counts_per_mm == 0:
            raise ValueError("encoder.counts_per_mm must not be 0")
        return self

    @property
    def uses_mqtt(self) -> bool:
        return self.to == "mqtt" or bool(self.encoder and self.encoder.topic)


class CameraConfig(StrictModel):
    """The settings of one camera. docs/plant-file.md describes each field."""

    name: Name
    source: SecretStr
    authority: PemCertificateFile | None = None
    resolution: tuple[_FrameSide, _FrameSide] | None = None
    model: str | None = None
    threshold: float | None = Field(None, ge=0, le=1)
    scale: float | None = Field(None, gt=0, le=8)
    backend: Literal["auto", "openvino", "onnxruntime", "torch", "cuda-graphs"] = "auto"
    mm_per_pixel: PositiveFloat | None = None
    camera_file: ReadableFile | None = None
    outline: RoiPolygon | None = None
    direction: Literal["down", "up", "left", "right"] | None = None
    belt_speed_m_s: PositiveFloat | None = None
    line: float = Field(0.6, ge=0, le=1)
    correction: ReadableFile | None = None
    densities: dict[Name, Annotated[float, Field(gt=0, le=MAX_DENSITY)]] = Field(default={})
    thickness: PositiveFloat = DEFAULT_THICKNESS
    tonnes_factor: PositiveFloat = 1
    oversize_mm: PositiveFloat | None = None
    window_seconds: int = Field(60, ge=2, le=3600)
    checks: list[ImageFault] = Field(default=list(IMAGE_FAULTS))
    bands: list[BandConfig] = Field([], max_length=32)
    target: list[TargetPoint] = Field([], max_length=32)
    sorter: SorterConfig | None = None

    @field_validator("source", mode="before")
    @classmethod
    def _resolve_source(cls, source: Any, info: ValidationInfo) -> Any:
        if not isinstance(source, str | int):
            return source  # pydantic reports the wrong type
        text = str(source)
        if text.startswith(SIMULATED_SOURCE_PREFIX):
            if text.removeprefix(SIMULATED_SOURCE_PREFIX) not in PRESETS:
                raise ValueError(f"the preset after {SIMULATED_SOURCE_PREFIX} must be one of {', '.join(PRESETS)}")
            return text
        if "://" in text or text.isdecimal():  # a URL or a device index
            return text
        path = resolve_path(Path(text), info)
        return str(path if is_device(str(path)) else require_readable_file(path))

    @field_validator("model")
    @classmethod
    def _resolve_model(cls, model: str | None, info: ValidationInfo) -> str | None:
        if model is None or model in PRETRAINED_MODELS:
            return model
        return str(resolve_path(Path(model), info))

    @model_validator(mode="after")
    def _validate_connection_options(self) -> Self:
        source = self.source.get_secret_value()
        if self.authority and not is_tls_url(source):
            raise ValueError("authority requires a source that uses TLS, such as rtsps:// or https://")
        if self.resolution and not is_device(source):
            raise ValueError("resolution requires a local device as the source; set a network camera's on the camera")
        return self

    @model_validator(mode="after")
    def _validate_scale(self) -> Self:
        if self.mm_per_pixel and self.camera_file:
            raise ValueError("set mm_per_pixel or camera_file, not both")
        if self.sorter and not (self.mm_per_pixel or self.camera_file):
            raise ValueError("a sorter requires mm_per_pixel or camera_file")
        return self
