"""The size report's overlays. They are drawn at their final size, so that contours and ids stay sharp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from coal_d2.belt.sizing.shape import find_truncated_sides
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import find_contours
from coal_d2.structures.overlay import (
    FINES_COLOR,
    Color,
    draw_contours,
    draw_fines,
    draw_lumps,
    draw_text,
    get_class_color,
    measure_text,
    tint_region,
)

_LARGE_OVERLAY_COUNT = 12
_LARGE_OVERLAY_AREA = 1000 * 750  # pixels
_MAX_THUMBNAIL_COUNT = 1000
_TOTAL_THUMBNAIL_AREA = 20_000_000  # pixels, which bounds the size of the report
_MAX_UPSCALE = 2
_MAX_FOREIGN_OVERLAY_COUNT = 200
_FOREIGN_OVERLAY_AREA = 500 * 375
_MIN_AREA_FOR_IDS = 400 * 300
_MIN_AREA_FOR_THICK_CONTOURS = 640 * 480
_JPEG_QUALITY = 75
_ID_FONT_SCALES = (0.7, 0.45)  # the first that fits is used
_MIN_BOX_TO_TEXT_RATIO = 1.7
_TRUNCATED_COLOR = (255, 255, 255)
_ROI_COLOR = (255, 0, 255)


@dataclass(frozen=True)
class Overlay:
    """An encoded overlay.

    Attributes:
        source: the image or video that it is of.
        details: the rest of its caption.
    """

    jpeg: bytes
    source: str
    details: str


@dataclass
class OverlayGallery:
    """The overlays of one report. The first are large, and the others are smaller the more images there are.

    Attributes:
        class_names: the classes of all inputs, whose order assigns the colors.
        image_count: the expected number of images.
        roi_polygon: the region of interest, in image pixels.
        foreign_overlays: images with only their foreign objects drawn.
        legend: the color of everything that was drawn, by its description.
    """

    class_names: Sequence[str]
    image_count: int
    roi_polygon: np.ndarray | None = None
    large_overlays: list[Overlay] = field(default_factory=list)
    thumbnails: list[Overlay] = field(default_factory=list)
    foreign_overlays: list[Overlay] = field(default_factory=list)
    legend: dict[str, Color] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return len(self.thumbnails) >= _MAX_THUMBNAIL_COUNT

    def add_overlay(
        self, image: np.ndarray, lumps: Lumps, source: str, details: str, first_lump_id: int | None = None
    ) -> None:
        """Draw and store the overlay of one image.

        Args:
            image: (H, W, 3) uint8 BGR.
            lumps: its lumps inside the region of interest.
            source, details: see `Overlay`.
            first_lump_id: the id of its first lump. If it is None, no ids are drawn.
        """
        if self.is_full:
            return
        image_area = math.prod(lumps.image_size)
        if len(self.large_overlays) < _LARGE_OVERLAY_COUNT:
            overlays = self.large_overlays
            area = min(_LARGE_OVERLAY_AREA, image_area * _MAX_UPSCALE**2)
        else:
            overlays = self.thumbnails
            area = min(_LARGE_OVERLAY_AREA, image_area, self._get_thumbnail_area())
            if area < _MIN_AREA_FOR_IDS:
                first_lump_id = None
        scale = math.sqrt(area / image_area)
        overlay = self._draw_overlay(resize_image(image, scale).copy(), lumps, scale)
        if first_lump_id is not None:
            _draw_ids(overlay, lumps[~lumps.is_foreign], scale, first_lump_id)
        overlays.append(Overlay(_encode_jpeg(overlay), source, details))

    def add_foreign_overlay(self, image: np.ndarray, objects: Lumps, source: str, details: str) -> None:
        """Draw and store an image with its foreign `objects`."""
        if len(self.foreign_overlays) < _MAX_FOREIGN_OVERLAY_COUNT:
            scale = min(1, math.sqrt(_FOREIGN_OVERLAY_AREA / math.prod(objects.image_size)))
            overlay = resize_image(draw_lumps(image, objects), scale)
            self.foreign_overlays.append(Overlay(_encode_jpeg(overlay), source, details))

    def _get_thumbnail_area(self) -> int:
        thumbnail_count = min(self.image_count - _LARGE_OVERLAY_COUNT, _MAX_THUMBNAIL_COUNT)
        return _TOTAL_THUMBNAIL_AREA // max(1, thumbnail_count)

    def _draw_overlay(self, overlay: np.ndarray, lumps: Lumps, scale: float) -> np.ndarray:
        if lumps.ground is not None and draw_fines(overlay, lumps.ground):
            self.legend["Fines"] = FINES_COLOR
        thickness = 2 if math.prod(overlay.shape[:2]) > _MIN_AREA_FOR_THICK_CONTOURS else 1

        contours_by_color: dict[Color, list[np.ndarray]] = {}
        is_truncated = find_truncated_sides(lumps).any(1) & ~lumps.is_foreign
        for index, (crop, name) in enumerate(zip(lumps.crops, lumps.names)):
            if is_truncated[index]:
                color = self.legend.setdefault("Truncated by the image border", _TRUNCATED_COLOR)
            else:
                color = self.legend.setdefault(f"Class: {name}", get_class_color(self.class_names.index(name)))
            contours = [_scale_points(contour, scale) for contour in find_contours(crop)]
            contours_by_color.setdefault(color, []).extend(contours)

        for color, contours in contours_by_color.items():
            if color != _TRUNCATED_COLOR:
                tint_region(overlay, _fill_contours(contours, overlay.shape[:2]), color)
        if self.roi_polygon is not None:
            self.legend["Region of interest"] = _ROI_COLOR
            contours_by_color[_ROI_COLOR] = [_scale_points(self.roi_polygon, scale)]
        draw_contours(overlay, contours_by_color, thickness)
        return overlay


def _scale_points(points: np.ndarray, scale: float) -> np.ndarray:
    return ((points + 0.5) * scale).astype(np.int32)


def _fill_contours(contours: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for contour in contours:  # a single call would leave their intersections empty
        cv2.fillPoly(mask, [contour], 1)
    return mask.view(bool)


def _draw_ids(overlay: np.ndarray, lumps: Lumps, scale: float, first_lump_id: int) -> None:
    """Write each lump's id at the center of its box, unless the text would hide the lump."""
    for lump_id, (left, top, right, bottom) in enumerate((lumps.boxes * scale).tolist(), first_lump_id):
        for font_scale in _ID_FONT_SCALES:
            width, height, _ = measure_text(str(lump_id), font_scale)
            if _MIN_BOX_TO_TEXT_RATIO * width < right - left and _MIN_BOX_TO_TEXT_RATIO * height < bottom - top:
                position = (round((left + right - width) / 2), round((top + bottom + height) / 2))
                draw_text(overlay, str(lump_id), position, font_scale=font_scale)
                break


def _encode_jpeg(image: np.ndarray) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return cv2.imencode(".jpg", image, options)[1].tobytes()
