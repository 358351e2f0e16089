"""Drawing of instances on their image. Colors are BGR."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

from coal_d2.structures.fonts import find_font_file
from coal_d2.structures.masks import find_contours
from coal_d2.structures.surface import SurfaceMap

if TYPE_CHECKING:
    from coal_d2.structures.lumps import Lumps

type Color = tuple[int, int, int]

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
_CLASS_COLORS = (
    (233, 180, 86),
    (0, 159, 230),
    (115, 158, 0),
    (167, 121, 204),
    (66, 228, 240),
    (0, 94, 213),
    (178, 114, 0),
)
FINES_COLOR = (0, 255, 255)
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_TINT_OPACITY = 0.2
_IMAGE_SIDE_PER_LINE_PIXEL = 1100  # Lines are one pixel thicker for each this many pixels of the longer side.
_MAX_CAPTIONS = 40
_MIN_IMAGE_AREA_PER_CAPTION = 10_000  # Denser captions would hide the contours.
_LEGEND_ROW_HEIGHT = 20
_PIXELS_PER_FONT_SCALE = 27
_FONT_LOCK = threading.Lock()  # a FontFace holds its current size, and threads draw with the same one


def measure_text(text: str, font_scale: float) -> tuple[int, int, int]:
    """Return the width of a text, and its extent above and below the baseline, in pixels."""
    font = _select_font(text)
    with _FONT_LOCK:
        _, top, width, height = cv2.getTextSize((0, 0), text, (0, 0), font, round(_PIXELS_PER_FONT_SCALE * font_scale))
    return width, -top, height + top


def draw_text(
    image: np.ndarray, text: str, position: tuple[int, int], color: Sequence[int] = _WHITE, font_scale: float = 0.45
) -> None:
    """Draw text on a darkened background, in place. `position` is the (x, y) of the left end of the baseline."""
    text = text.encode(errors="replace").decode()  # OpenCV crashes on a file name that is not UTF-8.
    width, ascent, descent = measure_text(text, font_scale)
    x = max(0, min(position[0], image.shape[1] - width))
    y = max(position[1], ascent + 1)
    image[y - ascent - 1 : y + descent, x : x + width] //= 3
    font = _select_font(text)
    with _FONT_LOCK:
        cv2.putText(image, text, (x, y), color, font, round(_PIXELS_PER_FONT_SCALE * font_scale))


def draw_contours(image: np.ndarray, contours_by_color: Mapping[Color, Sequence[np.ndarray]], thickness: int) -> None:
    """Draw closed (K, 2) int32 contours in place. Each has a black edge, so that it shows on rock of any brightness."""
    for contours in contours_by_color.values():
        cv2.polylines(image, contours, True, _BLACK, thickness + 1)
    for color, contours in contours_by_color.items():
        cv2.polylines(image, contours, True, color, thickness, cv2.LINE_AA)


def draw_lumps(image: np.ndarray, lumps: "Lumps", captions: bool = True) -> np.ndarray:
    """Return a copy of the image with each mask and contour in the color of its class, and fines in yellow.

    Args:
        image: (H, W, 3) uint8 BGR.
        lumps: the instances in that image.
        captions: whether to write each instance's class and score. Without captions, or if there are too many
            instances for them, a legend of the classes is drawn.
    """
    overlay = image.copy()
    if lumps.ground is not None:
        draw_fines(overlay, lumps.ground)

    thickness = max(1, round(max(image.shape) / _IMAGE_SIDE_PER_LINE_PIXEL))
    crops = lumps.crops
    colors = [get_class_color(class_id) for class_id in lumps.classes]
    contours_by_color: dict[Color, list[np.ndarray]] = {}
    for crop, color in zip(crops, colors):
        np.copyto(overlay[crop.window], _blend_color(image[crop.window], color), where=crop.mask[..., None])
        contours_by_color.setdefault(color, []).extend(find_contours(crop))
    draw_contours(overlay, contours_by_color, thickness)

    max_captions = min(_MAX_CAPTIONS, image.shape[0] * image.shape[1] / _MIN_IMAGE_AREA_PER_CAPTION)
    if captions and len(lumps) <= max_captions:
        for crop, color, name, score in zip(crops, colors, lumps.names, lumps.scores):
            draw_text(overlay, f"{name} {score:.2f}", (crop.x, crop.y - 3), color, font_scale=0.4 * thickness)
    else:
        for row, class_id in enumerate(np.unique(lumps.classes), 1):
            position = (4, _LEGEND_ROW_HEIGHT * row * thickness)
            color = get_class_color(class_id)
            draw_text(overlay, lumps.class_names[class_id], position, color, font_scale=0.5 * thickness)
    return overlay


def draw_fines(overlay: np.ndarray, surface: SurfaceMap) -> bool:
    """Tint the fines in place, in an overlay of any size, and return whether there are any."""
    fines = surface.fines * (surface.load > 0.5)
    if fines.max() <= 0.5:
        return False
    is_fines = cv2.resize(cv2.convertScaleAbs(fines, alpha=255), overlay.shape[1::-1]) > 127
    tint_region(overlay, is_fines, FINES_COLOR)
    return True


def tint_region(overlay: np.ndarray, mask: np.ndarray, color: Color) -> None:
    """Blend `color` into the pixels under an (H, W) boolean mask, in place."""
    cv2.copyTo(_blend_color(overlay, color), mask.view(np.uint8), overlay)


def get_class_color(class_id: int) -> Color:
    return _CLASS_COLORS[class_id % len(_CLASS_COLORS)]


def _select_font(text: str) -> "cv2.FontFace":
    if text.isascii():
        return _load_font("sans")  # built into OpenCV
    return _load_font(find_font_file(frozenset(text)))


@cache
def _load_font(name_or_path: str) -> "cv2.FontFace":
    return cv2.FontFace(name_or_path)


def _blend_color(pixels: np.ndarray, color: Sequence[int]) -> np.ndarray:
    tint = [_TINT_OPACITY * channel for channel in color]
    return cv2.add(cv2.convertScaleAbs(pixels, alpha=1 - _TINT_OPACITY), (*tint, 0))
