"""Overlays of tracked lumps on their video frame. Images and colors are BGR."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from coal_d2.structures.lumps import Lumps
from coal_d2.structures.overlay import draw_lumps, draw_text

if TYPE_CHECKING:
    from coal_d2.belt.tracking.events import LumpEvent

type CaptionedImage = tuple[np.ndarray, str]

_JAW_COLOR = (0, 0, 255)
_JAW_HALF_LENGTH = 15
_ID_OFFSET = 8


def draw_lump_events(image: np.ndarray, lumps: Lumps, events: Sequence["LumpEvent"]) -> np.ndarray:
    """Return the overlay of a video frame, with the id and the gripper's jaw line at the pick point of each event."""
    overlay = draw_lumps(image, lumps, captions=False)
    for event in events:
        point = np.array(event.pick_px)
        angle = np.radians(event.lump.shape.feret_min_angle)
        offset = _JAW_HALF_LENGTH * np.array([np.cos(angle), np.sin(angle)])
        start = (point - offset).astype(int).tolist()
        end = (point + offset).astype(int).tolist()
        cv2.line(overlay, start, end, _JAW_COLOR, 2, cv2.LINE_AA)
        text_x = int(point[0]) + _ID_OFFSET
        text_y = min(int(point[1]) - _ID_OFFSET, overlay.shape[0])
        draw_text(overlay, f"#{event.id}", (text_x, text_y))
    return overlay
