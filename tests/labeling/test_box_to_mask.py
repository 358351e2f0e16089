from dataclasses import replace

import numpy as np
import pytest
from helpers import make_sample

from coal_d2.io.images import write_image
from coal_d2.labeling import box_to_mask
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import compute_mask_iou


@pytest.fixture(scope="module", params=[(256, 192), (640, 480)], ids=["in a mosaic", "in the image"])
def conversion(request, teacher, tmp_path_factory):
    """The true lumps, a sample of their boxes, and the converted sample."""
    image, truth = Simulation("layer", *request.param).render_image(1)
    image_path = tmp_path_factory.mktemp("boxes") / "a.png"
    write_image(image_path, image)
    sample = make_sample(truth.lumps, image_path)
    box_sample = replace(sample, annotations=[replace(annotation, is_box=True) for annotation in sample.annotations])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(box_to_mask, "SamPredictor", lambda model_name: teacher)
        (converted_sample,) = box_to_mask.convert_boxes_to_masks([box_sample])
    return truth.lumps, box_sample, converted_sample


def test_masks_match_the_true_masks(conversion):
    true_lumps, _, converted_sample = conversion
    pairs = zip(converted_sample.to_lumps().crops, true_lumps.crops, strict=True)
    assert not converted_sample.has_boxes
    assert np.median([compute_mask_iou(actual, expected) for actual, expected in pairs]) > 0.88


def test_cached_masks_are_returned_without_loading_sam(conversion, monkeypatch):
    _, box_sample, converted_sample = conversion
    monkeypatch.setattr(box_to_mask, "SamPredictor", None)
    assert box_to_mask.convert_boxes_to_masks([box_sample]) == [converted_sample]
