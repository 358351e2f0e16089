from dataclasses import replace

import numpy as np
import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2.evaluation.pixel_metrics import PixelConfusionMatrix
from coal_d2.processing.preprocessing import Preprocessing


def test_crowds_and_pixels_outside_the_roi_are_ignored():
    sample = make_sample(make_box_lumps([(0, 0, 20, 10), (0, 50, 10, 60)]))
    sample.annotations[1] = replace(sample.annotations[1], crowd=True)
    class_map = np.full((100, 100), len(CLASSES), np.uint8)
    class_map[:10, 10:25] = 0  # overlaps half of the instance
    class_map[50:60, :10] = 0  # the crowd
    class_map[:, 80:] = 0  # outside the ROI
    confusion = PixelConfusionMatrix(CLASSES, Preprocessing(roi_polygon=[[0, 0], [59, 0], [59, 99], [0, 99]]))
    confusion.add_class_map(sample, class_map)
    metrics = confusion.compute_metrics()
    assert confusion.counts.sum() == 5900
    assert metrics["precision"] == pytest.approx(200 / 3)
    assert metrics["recall"] == pytest.approx(50)
    assert metrics["IoU-coal"] == pytest.approx(40)
