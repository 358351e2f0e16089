import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.coco import compute_coco_metrics, compute_max_detections, compute_precision_curves

BOXES = [(0, 0, 10, 10), (20, 0, 30, 10)]


@pytest.mark.parametrize(("instance_count", "expected"), [(0, 100), (100, 100), (101, 200), (1000, 1500)])
def test_max_detections_grows_with_the_densest_image(instance_count, expected):
    samples = [make_sample(make_box_lumps(BOXES[:1] * count)) for count in (0, instance_count)]
    assert compute_max_detections(samples) == expected


def test_class_agnostic_ap_ignores_misclassification():
    samples = [make_sample(make_box_lumps(BOXES, [0, 1]))]
    results = to_coco_results(make_box_lumps(BOXES, [1, 0]), 1)
    assert compute_coco_metrics(samples, CLASSES, results, "segm")["AP"] == 0
    assert compute_coco_metrics(samples, CLASSES, results, "segm", class_agnostic=True)["AP"] == pytest.approx(100)


def test_precision_curve_ends_at_the_achieved_recall():
    samples = [make_sample(make_box_lumps(BOXES))]
    curves = compute_precision_curves(samples, CLASSES, to_coco_results(make_box_lumps(BOXES[:1]), 1), "segm")
    assert list(curves) == ["coal"]  # gangue has no ground truth
    assert curves["coal"][0].tolist() == pytest.approx([100] * 51 + [0] * 50)
