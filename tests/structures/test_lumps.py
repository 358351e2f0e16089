import numpy as np
import pytest
from helpers import make_box_lumps
from PIL import Image

from coal_d2.io.images import write_image
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import crop_mask
from coal_d2.structures.overlay import draw_lumps
from coal_d2.utils.errors import CoalError

LUMPS = make_box_lumps([(0, 0, 4, 5), (10, 20, 30, 25)], [0, 1], [0.2, 0.9])
IMAGE = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)


def test_boolean_indexing_selects_instances():
    selected = LUMPS[LUMPS.scores > 0.5]
    assert len(selected) == 1
    assert selected.names == ["gangue"]
    assert selected.areas.tolist() == [100]


def test_from_crops_drops_empty_masks():
    crops = [crop_mask(np.zeros((2, 2), bool)), crop_mask(np.ones((2, 2), bool))]
    lumps = Lumps.from_crops((2, 2), crops, [0, 1])
    assert lumps.classes.tolist() == [1]
    assert lumps.scores.tolist() == [1]


def test_concatenate_preserves_order():
    lumps = LUMPS[1].concatenate([LUMPS[0]])
    assert lumps.names == ["gangue", "coal"]
    assert lumps.areas.tolist() == [100, 20]


def test_paint_puts_highest_score_on_top():
    lumps = make_box_lumps([(0, 0, 2, 1), (1, 0, 3, 1)], scores=[0.9, 0.2], size=(1, 4))
    assert lumps.paint(np.zeros((1, 4), int), [7, 8]).tolist() == [[7, 7, 8, 0]]


def test_to_instances_has_full_size_masks():
    pytest.importorskip("detectron2")
    masks = LUMPS[1].to_instances().pred_masks
    assert masks[0, 20:25, 10:30].all()
    assert masks.sum() == 100


def test_draw_overlay_accepts_array_path_and_pil_image(tmp_path):
    write_image(tmp_path / "a.png", IMAGE)
    expected = draw_lumps(IMAGE, LUMPS)[..., ::-1]
    for source in (IMAGE, tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(IMAGE[..., ::-1])):
        np.testing.assert_array_equal(LUMPS.draw_overlay(source), expected)


def test_draw_overlay_of_grayscale_image_has_notebook_representation():
    assert LUMPS.draw_overlay(IMAGE[..., 0])._repr_png_().startswith(b"\x89PNG")


def test_draw_overlay_rejects_size_mismatch():
    with pytest.raises(CoalError, match=r"image=\(50, 100\), lumps=\(100, 100\)"):
        LUMPS.draw_overlay(IMAGE[:50])
