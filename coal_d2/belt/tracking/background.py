"""Detection of a blurred, fouled or moved camera, as distinct from a belt that is empty or stopped.

Blur is measured on a downsampled grayscale image. Everything else is measured on a small map of log brightness, and
on a coarse grid of cells over that map. "Detail" is the map after a band-pass filter.
"""

import io
from collections import deque
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from coal_d2.belt.tracking.motion import BeltMotion
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures.lumps import Lumps

ImageFault = Literal["blurred", "fouled", "moved"]
CHECK_PERIOD = 0.25  # seconds

_BLUR_IMAGE_SIDE = 640
_MAP_SIZE = (160, 120)  # (width, height)
_GRID_SIZE = (16, 12)  # (columns, rows)

_MAX_BLUR_SIGMA = 2.2  # pixels of the downsampled image
_MIN_EDGE_GRADIENT = 1.2  # gray levels per pixel, after smoothing
_MIN_EDGE_PIXELS = 100

_MIN_CELL_CHANGE = 0.05  # log brightness; a passing lump changes a cell by more
_MIN_BELT_DETAIL = 0.004  # log brightness; even a clean belt has this much
_MAX_SHADOW_RATIO = 0.8  # of the darkest pixels to the median; the shadows in a load are far below it
_MAX_OCCLUDED_FRACTION = 0.2  # of the active cells
_MIN_ACTIVE_CELLS = 10
_CHANGE_HISTORY_LENGTH = 32
_MAX_VIBRATION = 3  # map pixels

_MIN_BACKGROUND_WEIGHT = 10  # checks in which a pixel must have shown the background
_BACKGROUND_TIME_CONSTANT = 2400  # checks
_RECENT_DECAY = 0.85
_MIN_RECENT_WEIGHT = 1.5
_BELT_LEARNING_RATE = 0.3

# Maps each field of BackgroundModel to its array's name in the service's database.
_STORED_NAMES = {
    "frame_size": "frame_size",
    "detail_sum": "scene",
    "weight_sum": "weight",
    "mean_correlation": "trust",
    "active_cells": "open_cells",
    "min_cell_detail": "least_detail",
    "belt_brightness": "bare_level",
}


@dataclass
class BackgroundModel:
    """The appearance of a camera's static scene while it had no fault.

    Attributes:
        frame_size: (2,) height and width of the frames.
        detail_sum: per map pixel, the decaying sum of the detail where there was no load.
        weight_sum: per map pixel, the decaying count of the checks in that sum.
        mean_correlation: scalar running mean of the correlation between new frames and the background.
        active_cells: per cell, whether material has moved through it.
        min_cell_detail: per cell, the lowest RMS detail.
        belt_brightness: per cell, the log brightness of the belt between the lumps.
    """

    frame_size: np.ndarray
    detail_sum: np.ndarray
    weight_sum: np.ndarray
    mean_correlation: np.ndarray
    active_cells: np.ndarray
    min_cell_detail: np.ndarray
    belt_brightness: np.ndarray

    @classmethod
    def create_empty(cls, frame_size: tuple[int, ...]) -> "BackgroundModel":
        map_shape = _MAP_SIZE[::-1]
        grid_shape = _GRID_SIZE[::-1]
        return cls(
            frame_size=np.array(frame_size),
            detail_sum=np.zeros(map_shape, np.float32),
            weight_sum=np.zeros(map_shape, np.float32),
            mean_correlation=np.zeros(()),
            active_cells=np.zeros(grid_shape, bool),
            min_cell_detail=np.ones(grid_shape, np.float32),
            belt_brightness=np.zeros(grid_shape, np.float32),
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> "BackgroundModel":
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**{name: arrays[stored_name] for name, stored_name in _STORED_NAMES.items()})

    def to_bytes(self) -> bytes:
        """Serialize as a compressed `.npz` file."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **{stored_name: getattr(self, name) for name, stored_name in _STORED_NAMES.items()})
        return buffer.getvalue()

    def accumulate(self, detail: np.ndarray, background_mask: np.ndarray, correlation: float | None) -> None:
        """Add one frame's detail, which is 0 outside `background_mask`, and its correlation with the model."""
        max_weight = float(self.weight_sum.max())
        rate = 1.0
        if correlation is not None and correlation < 0.75 < self.mean_correlation:
            # The camera may have just moved, and the new scene must not be learned before the fault is raised.
            rate = max_weight / _BACKGROUND_TIME_CONSTANT
        self.detail_sum += rate * (detail - self.detail_sum / _BACKGROUND_TIME_CONSTANT)
        self.weight_sum += rate * (background_mask - self.weight_sum / _BACKGROUND_TIME_CONSTANT)
        if correlation is not None:
            error = min(correlation, 1) - self.mean_correlation
            self.mean_correlation = self.mean_correlation + rate * error * min(0.1, 3 / max_weight)


class ImageFaultDetector:
    """Classifies a camera's frames, which `check_frame` should receive about every CHECK_PERIOD.

    A test that a frame cannot decide keeps its previous result.

    Args:
        background: a model from an earlier run, or None to learn a new one.
    """

    def __init__(self, background: BackgroundModel | None = None) -> None:
        self.background = background
        map_shape = _MAP_SIZE[::-1]
        self._previous_gray: np.ndarray | None = None
        self._previous_brightness = np.zeros(map_shape, np.float32)
        self._recent_detail_sum = np.zeros(map_shape, np.float32)
        self._recent_weight_sum = np.zeros(map_shape, np.float32)
        # The cells that changed, recorded each time that the belt has advanced.
        self._change_history: deque[np.ndarray] = deque(maxlen=_CHANGE_HISTORY_LENGTH)
        self._last_displacement = np.zeros(2)
        self._is_blurred = False
        self._background_fault: ImageFault | None = None

    def check_frame(self, image: np.ndarray, lumps: Lumps, motion: BeltMotion) -> ImageFault | None:
        """Return the fault that a BGR keyframe shows, if any. A frame without one updates the background model."""
        if self.background is None:
            self.background = BackgroundModel.create_empty(image.shape[:2])
        background = self.background
        if tuple(background.frame_size) != image.shape[:2]:  # The calibration is no longer valid.
            return "moved"

        gray = _downsample_to_gray(image)
        gray_map = cv2.resize(gray, _MAP_SIZE, interpolation=cv2.INTER_AREA)
        brightness = np.log(gray_map + 10)  # The offset limits the noise in dark regions.
        changed_cells = _pool_cells(np.abs(brightness - self._previous_brightness)) > _MIN_CELL_CHANGE
        previous_gray = self._previous_gray
        self._previous_gray = gray
        self._previous_brightness = brightness
        if previous_gray is None:
            return None

        blur_sigma = estimate_blur_sigma(gray - previous_gray)
        if blur_sigma is not None:
            self._is_blurred = blur_sigma > _MAX_BLUR_SIGMA
        change_counts = self._update_change_counts(changed_cells, motion)

        load_mask = _compute_load_mask(lumps)
        background_mask = 1 - load_mask
        background_detail = _compute_detail(brightness, background_mask) * background_mask
        correlation = self._match_background(background, background_detail, background_mask)
        is_belt = np.abs(_pool_cells(brightness) - background.belt_brightness) < _MIN_CELL_CHANGE
        if self._background_fault == "fouled" and is_belt.mean() > 0.8:
            self._background_fault = None  # The belt is empty, and the missing detail was the lumps' shadows.
        if self._is_blurred:
            return "blurred"

        cell_detail = np.sqrt(_pool_cells(np.square(_compute_detail(brightness, np.ones_like(brightness)))))
        is_flat = (cell_detail < np.minimum(0.4 * background.min_cell_detail, _MIN_BELT_DETAIL)) & ~is_belt
        is_occluded = (is_flat | _find_static_cells(change_counts, motion.direction))[background.active_cells]
        is_partly_occluded = is_occluded.size > _MIN_ACTIVE_CELLS and is_occluded.mean() > _MAX_OCCLUDED_FRACTION
        if _has_haze(gray_map, load_mask) or is_flat.mean() > 0.9 or is_partly_occluded:
            return "fouled"
        if self._background_fault is not None:
            return self._background_fault

        relaxed_min_detail = background.min_cell_detail * (1 + 1 / _BACKGROUND_TIME_CONSTANT)
        background.min_cell_detail = np.minimum(relaxed_min_detail, np.maximum(cell_detail, 1e-4))
        background.active_cells |= change_counts > _CHANGE_HISTORY_LENGTH / 8
        if changed_cells.mean() > 0.02:  # The marks on a stopped belt are not part of the background.
            background.accumulate(background_detail, background_mask, correlation)
            new_brightness = _BELT_LEARNING_RATE * _pool_cells(brightness * background_mask)
            learning_rates = _BELT_LEARNING_RATE * _pool_cells(background_mask)
            background.belt_brightness += new_brightness - learning_rates * background.belt_brightness
        return None

    def _update_change_counts(self, changed_cells: np.ndarray, motion: BeltMotion) -> np.ndarray:
        """Return how often each cell changed in the history, or zeros until the history is full."""
        if np.hypot(*(motion.displacement - self._last_displacement)) > motion.min_extent / 8:
            self._last_displacement = motion.displacement
            self._change_history.append(changed_cells)
        if len(self._change_history) < _CHANGE_HISTORY_LENGTH:
            return np.zeros(changed_cells.shape)
        return np.sum(self._change_history, 0)

    def _match_background(
        self, background: BackgroundModel, detail: np.ndarray, background_mask: np.ndarray
    ) -> float | None:
        """Compare the recent frames with the background model, and update `_background_fault`.

        Returns:
            Their correlation, from 0 to about 1, or None if too little background is visible.
        """
        self._recent_detail_sum = _RECENT_DECAY * self._recent_detail_sum + detail
        self._recent_weight_sum = _RECENT_DECAY * self._recent_weight_sum + background_mask
        is_valid = (self._recent_weight_sum > _MIN_RECENT_WEIGHT) & (background.weight_sum > _MIN_BACKGROUND_WEIGHT)
        if is_valid.mean() < 0.1:
            return None
        recent = self._recent_detail_sum * is_valid / np.maximum(self._recent_weight_sum, 1)
        template = background.detail_sum * is_valid / np.maximum(background.weight_sum, 1)
        template = template[_MAX_VIBRATION:-_MAX_VIBRATION, _MAX_VIBRATION:-_MAX_VIBRATION]
        recent_norm = float(np.linalg.norm(recent))
        template_norm = float(np.linalg.norm(template)) + 1e-9
        correlation = float(cv2.matchTemplate(recent, template, cv2.TM_CCORR).max()) / template_norm**2

        # A faint background is easily masked by other detail, such as the marks on a stopped belt.
        template_rms = template_norm / np.sqrt(is_valid.sum())
        is_unmasked = template_rms > _MIN_BELT_DETAIL and recent_norm < 2 * template_norm
        is_reliable = background.mean_correlation > 0.7 and (template_rms > 4 * _MIN_BELT_DETAIL or is_unmasked)
        is_mismatch = correlation < 0.45 or correlation * template_norm < 0.1 * recent_norm
        if not (is_reliable and is_mismatch):
            self._background_fault = None
        elif recent_norm < 0.45 * template_norm:
            self._background_fault = "fouled"  # The detail has vanished.
        else:
            self._background_fault = "moved"  # Other detail has replaced it.
        return correlation


def estimate_blur_sigma(image: np.ndarray) -> float | None:
    """Return the Gaussian blur, in pixels, of the strongest edges of an (H, W) float image, or None without edges.

    Smoothing reduces the gradient of a sharp edge much more than that of a blurred one. A moving belt is blurred
    along one axis, so the sharper axis is used.
    """
    fine = cv2.GaussianBlur(image, (0, 0), 1)
    coarse = cv2.GaussianBlur(image, (0, 0), 3)
    # The two operands of a central difference at every second pixel.
    vertical_slices = (np.s_[2::2, ::2], np.s_[:-2:2, ::2])
    horizontal_slices = (np.s_[::2, 2::2], np.s_[::2, :-2:2])
    gradient_ratios = []
    for next_pixels, previous_pixels in (vertical_slices, horizontal_slices):
        fine_gradient = np.abs(fine[next_pixels] - fine[previous_pixels]) / 2
        coarse_gradient = np.abs(coarse[next_pixels] - coarse[previous_pixels]) / 2
        is_edge = coarse_gradient > max(_MIN_EDGE_GRADIENT, 0.5 * coarse_gradient.max(initial=0))
        if is_edge.sum() > _MIN_EDGE_PIXELS:
            fine_peaks = cv2.dilate(fine_gradient, None)[is_edge]
            coarse_peaks = cv2.dilate(coarse_gradient, None)[is_edge]
            gradient_ratios.append(fine_peaks.sum() / coarse_peaks.sum())
    if not gradient_ratios:
        return None
    # For a step edge, the squared ratio is (sigma^2 + 3^2) / (sigma^2 + 1^2).
    squared_ratio = max(max(gradient_ratios) ** 2, 1.01)
    return float(np.sqrt(max(0, (9 - squared_ratio) / (squared_ratio - 1))))


def _downsample_to_gray(image: np.ndarray) -> np.ndarray:
    stride = max(1, max(image.shape) // (2 * _BLUR_IMAGE_SIDE))
    gray = cv2.cvtColor(image[::stride, ::stride], cv2.COLOR_BGR2GRAY)
    return resize_image(gray, min(1, _BLUR_IMAGE_SIDE / max(gray.shape))).astype(np.float32)


def _pool_cells(values: np.ndarray) -> np.ndarray:
    """Average a map over each cell of the grid."""
    return cv2.resize(values, _GRID_SIZE, interpolation=cv2.INTER_AREA)


def _compute_load_mask(lumps: Lumps) -> np.ndarray:
    """Return a float map that is 1 on the load and in the padded box of each lump, and 0 elsewhere."""
    if lumps.ground is None:
        load_mask = np.zeros(_MAP_SIZE[::-1], bool)
    else:
        load_mask = cv2.resize(lumps.ground.load, _MAP_SIZE) > 0.5
    scale_xy = np.divide(_MAP_SIZE, lumps.image_size[::-1])
    for x0, y0, x1, y1 in (lumps.boxes * np.tile(scale_xy, 2)).astype(int).tolist():
        load_mask[max(y0 - 1, 0) : y1 + 2, max(x0 - 1, 0) : x1 + 2] = True
    return load_mask.astype(np.float32)


def _compute_detail(brightness: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Remove shading and noise by a difference of Gaussians, from only the pixels with a nonzero weight."""

    def smooth(sigma: float) -> np.ndarray:
        return cv2.GaussianBlur(brightness * weights, (0, 0), sigma) / (cv2.GaussianBlur(weights, (0, 0), sigma) + 1e-6)

    return smooth(0.8) - smooth(3)


def _has_haze(gray_map: np.ndarray, load_mask: np.ndarray) -> bool:
    """Return whether a loaded belt lacks shadows, as it does behind a film of dust."""
    if load_mask.mean() <= 0.3:
        return False
    darkest, median = np.percentile(gray_map, (1, 50)) + 1
    return bool(darkest / median > _MAX_SHADOW_RATIO)


def _find_static_cells(change_counts: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
    """Return the cells that rarely changed although others in their lane, which the same lumps pass, often did."""
    if direction is None or np.abs(direction).max() < 0.95:  # Lanes are rows or columns of the grid.
        return np.zeros(change_counts.shape, bool)
    lane_axis = 1 - int(np.abs(direction).argmax())
    max_lane_counts = change_counts.max(lane_axis, keepdims=True)
    return (max_lane_counts >= 0.4 * _CHANGE_HISTORY_LENGTH) & (change_counts <= 0.1 * max_lane_counts)
