from dataclasses import replace

import cv2
import numpy as np
from helpers import CLASSES, make_box_lumps

from coal_d2.structures.overlay import get_class_color
from coal_d2.visualization import size_overlays
from coal_d2.visualization.size_overlays import OverlayGallery

IMAGE = np.full((100, 100, 3), 128, np.uint8)


def test_ids_skip_foreign_objects(monkeypatch):
    positions = {}
    monkeypatch.setattr(
        size_overlays, "draw_text", lambda image, text, position, **options: positions.update({text: position})
    )
    lumps = make_box_lumps([(5, 5, 45, 45), (55, 5, 95, 45), (5, 55, 45, 95)], [0, 1, 0])
    OverlayGallery(CLASSES, 1).add_overlay(IMAGE, replace(lumps, foreign_names=("gangue",)), "a.jpg", "", 7)
    quadrants = {text: (x // 100, y // 100) for text, (x, y) in positions.items()}  # the overlay is 200 x 200
    assert quadrants == {"7": (0, 0), "8": (0, 1)}


def test_legend_has_only_what_is_drawn_in_the_colors_of_the_run():
    gallery = OverlayGallery(("gangue", "coal"), 1)
    gallery.add_overlay(IMAGE, make_box_lumps([(20, 20, 60, 60), (70, 0, 90, 30)], [0, 1]), "a.jpg", "")
    assert gallery.legend == {"Class: coal": get_class_color(1), "Truncated by the image border": (255, 255, 255)}


def test_thumbnails_of_a_large_run_are_small():
    gallery = OverlayGallery(CLASSES, 1000)
    for _ in range(13):
        gallery.add_overlay(np.zeros((480, 640, 3), np.uint8), make_box_lumps([], size=(480, 640)), "a.jpg", "")
    (thumbnail,) = gallery.thumbnails
    assert cv2.imdecode(np.frombuffer(thumbnail.jpeg, np.uint8), cv2.IMREAD_COLOR).shape == (123, 164, 3)
