"""Radial lens distortion."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT, 30, 0)  # enough iterations for the inverse to converge
_CHECK_GRID_SIZE = 9
_MAX_ROUND_TRIP_ERROR = 0.5  # pixels


@dataclass(frozen=True)
class Lens:
    """OpenCV's camera model with two radial distortion coefficients.

    Attributes:
        focal_length: in pixels.
        principal_point: (x, y) in pixels.
        radial_coefficients: (k1, k2).
    """

    focal_length: float
    principal_point: tuple[float, float]
    radial_coefficients: tuple[float, float]

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Lens":
        """Parse the `lens` entry of a camera file."""
        x, y = map(float, content["centre"])
        k1, k2 = map(float, content["radial"])
        return cls(float(content["focal_length"]), (x, y), (k1, k2))

    def to_json(self) -> dict[str, Any]:
        """Return the `lens` entry of a camera file."""
        return {"focal_length": self.focal_length, "centre": self.principal_point, "radial": self.radial_coefficients}

    @cached_property
    def _camera_matrix(self) -> np.ndarray:
        x, y = self.principal_point
        return np.array([[self.focal_length, 0, x], [0, self.focal_length, y], [0, 0, 1]])

    def undistort_points(self, points: Any) -> np.ndarray:
        """Return the (N, 2) positions at which a pinhole camera would show these image points."""
        distorted = np.asarray(points, np.float64).reshape(-1, 1, 2)
        coefficients = np.array([*self.radial_coefficients, 0, 0])
        undistorted = cv2.undistortPoints(
            distorted, self._camera_matrix, coefficients, P=self._camera_matrix, criteria=_UNDISTORT_CRITERIA
        )
        return undistorted.reshape(-1, 2)

    def distort_points(self, points: np.ndarray) -> np.ndarray:
        """Apply the inverse of `undistort_points` to (N, 2) points."""
        k1, k2 = self.radial_coefficients
        offsets = points - self.principal_point
        squared_radii = np.square(offsets / self.focal_length).sum(1, keepdims=True)
        return self.principal_point + offsets * (1 + squared_radii * (k1 + squared_radii * k2))

    def is_invertible(self, image_size: tuple[int, int]) -> bool:
        """Return whether the distortion can be inverted in all of a (height, width) image.

        A polynomial that was fitted near the image center can stop being monotonic farther out.
        """
        height, width = image_size
        steps = np.linspace(0, 1, _CHECK_GRID_SIZE)
        points = np.stack(np.meshgrid(steps * width, steps * height), -1).reshape(-1, 2)
        round_trip = self.distort_points(self.undistort_points(points))
        return bool(np.abs(round_trip - points).max() < _MAX_ROUND_TRIP_ERROR)
