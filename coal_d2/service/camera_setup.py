"""A camera's calibration: that of the plant file, optionally overridden from the web page."""

import json
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, model_validator

from coal_d2.belt.calibration import Calibration, validate_roi_polygon
from coal_d2.service.config import CameraConfig
from coal_d2.service.config.fields import PositiveFloat, RoiPolygon, StrictModel
from coal_d2.service.store import Store
from coal_d2.utils.errors import CoalError

# Stored names: the row in the `settings` table, and the keys of its JSON value.
_SETTING_NAME = "drawing"
_OVERRIDE_KEY = "drawing"
_FINGERPRINT_KEY = "over"


class CalibrationOverride(StrictModel):
    """The belt's ROI polygon and scale, as set on the web page on a frame of `width` x `height` pixels."""

    width: int = Field(ge=1, le=100_000)
    height: int = Field(ge=1, le=100_000)
    roi_polygon: RoiPolygon | None = Field(None, alias="outline")
    mm_per_pixel: PositiveFloat | None = None

    @model_validator(mode="after")
    def _validate_polygon_bounds(self) -> Self:
        for x, y in self.roi_polygon or ():
            if not (0 <= x <= self.width and 0 <= y <= self.height):
                raise ValueError(f"the outline must be inside the {self.width}x{self.height} frame")
        return self


class CameraSetup:
    """Combines the configured calibration with the stored override. The more recent change of the two applies.

    Attributes:
        calibration: the calibration in effect.
    """

    def __init__(self, config: CameraConfig, store: Store) -> None:
        self._config = config
        self._store = store
        self._configured_calibration = _read_configured_calibration(config)
        self.calibration = self._build_calibration()

    def get_override(self) -> CalibrationOverride | None:
        """Return the stored override, unless the configured scale or ROI polygon changed after it was saved."""
        content = self._store.get_setting(self._config.name, _SETTING_NAME)
        if not content:
            return None
        setting = json.loads(content)
        if setting[_FINGERPRINT_KEY] != self._compute_fingerprint():
            return None
        return CalibrationOverride.model_validate(setting[_OVERRIDE_KEY])

    def set_override(self, override: CalibrationOverride | None) -> None:
        """Store and apply an override. None reverts to the plant file."""
        content = None
        if override is not None:
            if override.mm_per_pixel and self._config.camera_file:
                raise CoalError("mm_per_pixel cannot be set, because this camera's scale comes from its camera file")
            setting = {_OVERRIDE_KEY: override.model_dump(by_alias=True), _FINGERPRINT_KEY: self._compute_fingerprint()}
            content = json.dumps(setting).encode()
        self._store.put_setting(self._config.name, _SETTING_NAME, content)
        self.calibration = self._build_calibration()

    def _compute_fingerprint(self) -> list[Any]:
        """Return the configured homography and ROI polygon as JSON values."""
        homography = self._configured_calibration.homography
        roi_polygon = self._configured_calibration.roi_polygon
        return [homography.round(6).tolist(), None if roi_polygon is None else roi_polygon.tolist()]

    def _build_calibration(self) -> Calibration:
        calibration = self._configured_calibration
        override = self.get_override()
        if override is None:
            return calibration
        if override.mm_per_pixel:
            calibration = replace(Calibration.from_scale(override.mm_per_pixel), direction=calibration.direction)
        roi_polygon = None if override.roi_polygon is None else validate_roi_polygon(override.roi_polygon)
        return replace(calibration, roi_polygon=roi_polygon, image_size=(override.height, override.width))


def _read_configured_calibration(config: CameraConfig) -> Calibration:
    if config.camera_file:
        calibration = Calibration.read(config.camera_file)
    elif config.mm_per_pixel:
        calibration = Calibration.from_scale(config.mm_per_pixel)
    else:
        calibration = Calibration()
    if config.outline is not None:
        calibration = replace(calibration, roi_polygon=validate_roi_polygon(config.outline))
    if config.direction is not None:
        calibration = replace(calibration, direction=config.direction)
    return calibration
