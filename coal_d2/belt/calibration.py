"""The mapping from image pixels to millimeters on the belt, and the camera file that stores it."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from coal_d2.belt.lens import Lens
from coal_d2.io.files import read_json, validate_format_version, write_json
from coal_d2.structures.lumps import Lumps
from coal_d2.utils.errors import CoalError

FORMAT_VERSION = 2
DIRECTIONS = {"down": (0.0, 1.0), "up": (0.0, -1.0), "right": (1.0, 0.0), "left": (-1.0, 0.0)}

# The image points through which a camera file stores the homography, as fractions of the width and height.
_REFERENCE_POINTS = np.array([[0.25, 0.25], [0.75, 0.25], [0.75, 0.75], [0.25, 0.75]])
_MAX_ROI_EXTENT = 1.5  # image sizes; a polygon that extends farther was drawn at another resolution
_MAX_ROI_COORDINATE = 1e6
_MAX_POINT_COORDINATE = 1e7
_MAX_AREA_SAMPLES = 33  # along each axis


@dataclass(frozen=True, eq=False)
class Calibration:
    """The geometry of one camera. The default is the identity, with lengths in pixels.

    Attributes:
        homography: (3, 3), maps undistorted image points to belt points.
        unit: the unit of belt coordinates, "mm" or "px".
        image_size: the (height, width) for which it is valid, or None for any.
        roi_polygon: (K, 2) float32 image points around the belt, or None for the entire image.
        direction: the direction in which the belt moves in the image, a key of DIRECTIONS, or None if unknown.
        lens: the distortion, or None for a pinhole camera.
    """

    homography: np.ndarray = field(default_factory=lambda: np.eye(3))
    unit: str = "px"
    image_size: tuple[int, int] | None = None
    roi_polygon: np.ndarray | None = None
    direction: str | None = None
    lens: Lens | None = None

    def __post_init__(self) -> None:
        if self.direction is not None and self.direction not in list(DIRECTIONS):
            raise CoalError(f"direction must be one of {', '.join(DIRECTIONS)}, got {self.direction}")

    @classmethod
    def from_scale(cls, mm_per_pixel: float) -> "Calibration":
        """Return the calibration of a camera that is perpendicular to the belt."""
        if not 0 < mm_per_pixel < np.inf:
            raise CoalError(f"--mm-per-pixel must be a finite number above 0, got {mm_per_pixel}")
        return cls(np.diag([mm_per_pixel, mm_per_pixel, 1.0]), "mm")

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        """Read a camera file. docs/measurement.md describes the format."""
        content = read_json(path)
        try:
            validate_format_version(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
            return cls._from_json(content)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CoalError(f"{path}: not a usable camera file ({error}); see docs/measurement.md") from None

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Calibration":
        width, height = map(int, content["image_size"])
        if min(width, height) < 1:
            raise ValueError("image_size must be above 0")
        roi_polygon = validate_roi_polygon(content["outline"]) if content.get("outline") else None
        image_points = content["image_points"]
        lens = None
        if content.get("lens"):
            lens = Lens.from_json(content["lens"])
            if not (lens.focal_length > 0 and lens.is_invertible((height, width))):
                raise ValueError("the lens distortion is not invertible over the entire image")
            image_points = lens.undistort_points(image_points)
        homography = _compute_homography(image_points, content["belt_points_mm"])
        return cls(homography, "mm", (height, width), roi_polygon, content.get("direction"), lens)

    def write(self, path: Path) -> None:
        """Write a camera file. `image_size` must be set."""
        assert self.image_size is not None
        height, width = self.image_size
        image_points = _REFERENCE_POINTS * (width, height)
        content = {
            "format_version": FORMAT_VERSION,
            "image_size": (width, height),
            "image_points": image_points.tolist(),
            "belt_points_mm": self.to_belt(image_points).round(3).tolist(),
            "outline": None if self.roi_polygon is None else self.roi_polygon.tolist(),
            "direction": self.direction,
            "lens": None if self.lens is None else self.lens.to_json(),
        }
        write_json(path, content, indent=1)

    def to_belt(self, points: Any) -> np.ndarray:
        """Map (..., 2) image points to (N, 2) belt points."""
        if self.lens is not None:
            points = self.lens.undistort_points(points)
        return _transform_points(points, self.homography)

    def to_image(self, points: Any) -> np.ndarray:
        """Map (..., 2) belt points to (N, 2) image points."""
        image_points = _transform_points(points, self._inverse_homography)
        if self.lens is not None:
            image_points = self.lens.distort_points(image_points)
        return image_points

    @cached_property
    def _inverse_homography(self) -> np.ndarray:
        return np.linalg.inv(self.homography)

    @property
    def is_plain_scale(self) -> bool:
        """Whether the mapping only multiplies x and y by positive factors."""
        is_positive_diagonal = np.count_nonzero(self.homography) == 3 and bool((self.homography.diagonal() > 0).all())
        return is_positive_diagonal and self.lens is None

    def compute_pixel_area(self, x: float, y: float) -> float:
        """Return the belt area that the pixel at (x, y) covers."""
        if self.lens is not None:
            return float(self.compute_pixel_areas(np.array([x]), np.array([y]))[0, 0])
        # The Jacobian determinant of a homography H is det(H) / w ** 3, where w is the homogeneous coordinate.
        h31, h32, h33 = self.homography[2].tolist()
        return abs(cv2.determinant(self.homography) / (h31 * x + h32 * y + h33) ** 3)

    def compute_pixel_areas(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the belt area of a pixel at each point of a grid, interpolated from a coarser grid.

        Args:
            x: (W,) evenly spaced column coordinates.
            y: (H,) evenly spaced row coordinates.

        Returns:
            An array of shape (H, W).
        """
        sample_x = np.linspace(x[0], x[-1], min(len(x), _MAX_AREA_SAMPLES))
        sample_y = np.linspace(y[0], y[-1], min(len(y), _MAX_AREA_SAMPLES))
        points = np.stack(np.meshgrid(sample_x, sample_y), -1)
        step_x, step_y = np.eye(2)
        difference_x = self.to_belt(points + step_x) - self.to_belt(points - step_x)
        difference_y = self.to_belt(points + step_y) - self.to_belt(points - step_y)
        # Each central difference spans two pixels.
        areas = np.abs(np.linalg.det(np.stack([difference_x, difference_y], 1))) / 4
        return cv2.resize(areas.reshape(points.shape[:2]), (len(x), len(y)))

    def compute_center_scale(self, image_size: tuple[int, int]) -> float:
        """Return the belt units per pixel at the center of a (height, width) image."""
        height, width = image_size
        return self.compute_pixel_area(width / 2, height / 2) ** 0.5

    def compute_belt_direction(self, image_size: tuple[int, int]) -> np.ndarray | None:
        """Return `direction` as a unit vector in belt coordinates, or None if it is unknown."""
        if self.direction is None:
            return None
        height, width = image_size
        center = np.array([width, height]) / 2
        start, end = self.to_belt([center, center + DIRECTIONS[self.direction]])
        return (end - start) / np.linalg.norm(end - start)

    def filter_lumps(self, lumps: Lumps, source: object = "frame") -> Lumps:
        """Return the lumps whose box centers are inside `roi_polygon`.

        Args:
            lumps: the lumps of one image. CoalError is raised if this calibration is for another resolution.
            source: the name of the image, for the error message.
        """
        self._validate_image_size(lumps.image_size, source)
        if self.roi_polygon is None:
            return lumps
        centers = (lumps.boxes[:, :2] + lumps.boxes[:, 2:]) / 2
        is_inside = [cv2.pointPolygonTest(self.roi_polygon, center, False) >= 0 for center in centers.tolist()]
        return lumps[np.array(is_inside, bool)]

    def _validate_image_size(self, image_size: tuple[int, int], source: object) -> None:
        height, width = image_size
        if self.image_size is not None and self.image_size != image_size:
            expected_height, expected_width = self.image_size
            raise CoalError(
                f"{source}: is {width}x{height}, but the camera file is for {expected_width}x{expected_height}; "
                "calibrate at this size"
            )
        if self.roi_polygon is None:
            return
        if (self.roi_polygon.max(0) > (_MAX_ROI_EXTENT * width, _MAX_ROI_EXTENT * height)).any():
            raise CoalError(
                f"{source}: is {width}x{height}, and the belt's outline extends far beyond that; draw it at this size"
            )


def validate_roi_polygon(points: Any) -> np.ndarray:
    """Return `points` as a (K, 2) float32 array, or raise ValueError unless they enclose an area."""
    polygon = np.array(points, np.float32).reshape(-1, 2)
    if not (len(polygon) >= 3 and np.abs(polygon).max() < _MAX_ROI_COORDINATE and cv2.contourArea(polygon) > 0):
        raise ValueError("an outline needs at least 3 finite points that enclose an area")
    return polygon


def _transform_points(points: Any, homography: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(np.asarray(points, np.float64).reshape(1, -1, 2), homography)[0]


def _compute_homography(image_points: Any, belt_points: Any) -> np.ndarray:
    """Return the homography through four pairs of points, or raise ValueError if they are degenerate."""
    source = np.array(image_points, np.float64).reshape(4, 2)
    target = np.array(belt_points, np.float64).reshape(4, 2)
    if not np.abs([source, target]).max() < _MAX_POINT_COORDINATE:
        raise ValueError(f"a coordinate is not a finite number below {_MAX_POINT_COORDINATE:g}")
    # A view of a plane preserves the orientation of all four triangles or, if it is mirrored, reverses all four.
    relative_orientations = _compute_orientations(source) * _compute_orientations(target)
    if abs(relative_orientations.sum()) != 4:
        raise ValueError("three of its points are collinear, or the two lists are in different orders")
    homography, _ = cv2.findHomography(source, target)
    if homography is None:
        raise ValueError("its points are too close together")
    return homography


def _compute_orientations(points: np.ndarray) -> np.ndarray:
    """Return the sign of the area of each triangle that three of the points form."""
    return np.sign([np.linalg.det(np.array([b - a, c - a])) for a, b, c in combinations(points, 3)])
