from dataclasses import replace

import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.structures.overlay import draw_lumps, draw_text
from coal_d2.structures.surface import SurfaceMap


def test_masks_are_tinted_by_class_on_a_copy():
    image = np.full((200, 200, 3), 100, np.uint8)
    overlay = draw_lumps(image, make_box_lumps([(20, 100, 60, 140), (120, 100, 160, 140)], [0, 1], size=(200, 200)))
    assert overlay[120, 40].tolist() == [127, 116, 97]
    assert overlay[120, 140].tolist() == [80, 112, 126]
    assert overlay[180, 90].tolist() == [100, 100, 100]
    assert (image == 100).all()


def test_fines_are_tinted_yellow():
    load = np.array([[1, 1, 0, 0]], np.float32)
    lumps = replace(make_box_lumps([]), ground=SurfaceMap(load, np.ones_like(load)))
    overlay = draw_lumps(np.full((100, 100, 3), 100, np.uint8), lumps)
    assert overlay[50, 10].tolist() == [80, 131, 131]
    assert overlay[50, 90].tolist() == [100, 100, 100]


def test_draw_text_accepts_surrogate_escapes():
    image = np.zeros((30, 100, 3), np.uint8)
    draw_text(image, "caf\udce9", (0, 20))
    assert image.any()


@pytest.mark.parametrize("characters", ["煤矸", "석탄", "αβ", "ảề", "юж"])
def test_draw_text_has_a_glyph_for_each_character(characters):
    """Characters without a glyph are all drawn as the same question mark."""
    images = np.zeros((2, 30, 40, 3), np.uint8)
    for image, character in zip(images, characters):
        draw_text(image, character, (0, 20))
    assert (images[0] != images[1]).any()


def test_contour_has_a_dark_edge_on_rock_of_its_own_brightness():
    image = np.full((200, 200, 3), 160, np.uint8)
    overlay = draw_lumps(image, make_box_lumps([(20, 100, 60, 140)], size=(200, 200)))
    assert overlay[120, 17:20].max(1).min() < 80
