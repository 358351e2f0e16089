import numpy as np

from coal_d2.processing.backend import DetectionFilter


def test_filter_rejects_a_box_that_matches_an_excluded_box():
    detection_filter = DetectionFilter(0.3, None, excluded_boxes=np.array([[100.0, 100, 200, 200]]))
    boxes = np.array([[104.0, 97, 203, 205], [100, 100, 260, 200], [300, 100, 400, 200]])
    assert detection_filter.select_boxes(boxes, np.ones(3)).tolist() == [False, True, True]


def test_filter_anticipates_the_size_penalty():
    boxes = np.array([[0.0, 0, 5, 5], [0, 0, 50, 50]])
    assert DetectionFilter(0.3, None, size_penalty=6).select_boxes(boxes, np.full(2, 0.5)).tolist() == [False, True]


def test_filter_applies_min_side_to_the_longer_side():
    boxes = np.array([[0.0, 0, 39, 39], [0, 0, 5, 40]])
    assert DetectionFilter(0.3, None, min_side=40).select_boxes(boxes, np.ones(2)).tolist() == [False, True]
