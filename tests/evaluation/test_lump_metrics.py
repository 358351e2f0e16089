import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.lump_metrics import compute_lump_metrics
from coal_d2.evaluation.matching import match_results


@pytest.fixture(scope="module")
def metrics():
    """The metrics of three exact masks, one merge, one split and one false positive with a low score."""
    exact_boxes = [(0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)]
    gt_boxes = [*exact_boxes, (0, 20, 10, 30), (11, 20, 21, 30), (40, 20, 70, 30)]
    pred_boxes = [*exact_boxes, (0, 20, 21, 30), (40, 20, 52, 30), (56, 20, 70, 30), (80, 80, 90, 90)]
    sample = make_sample(make_box_lumps(gt_boxes, [0, 0, 1, 0, 1, 0]))
    predictions = make_box_lumps(pred_boxes, [0, 1, 1, 0, 0, 0, 0], [0.9] * 6 + [0.1])
    return compute_lump_metrics(match_results([sample], to_coco_results(predictions, 1)), CLASSES, threshold=None)


def test_selected_threshold_excludes_the_false_positive(metrics):
    assert 0.1 < metrics["threshold"] <= 0.9


def test_confusion_matrix(metrics):
    assert metrics["confusion"]["classes"] == ["coal", "gangue", "none"]
    assert metrics["confusion"]["matrix"] == [[1, 1, 2], [0, 1, 1], [3, 0, 0]]


def test_merge_and_split_counts(metrics):
    assert metrics["merged"] == 1
    assert metrics["split"] == 1


def test_sorting_error_rates(metrics):
    assert metrics["gangue_missed"] == 50
    assert metrics["coal_rejected"] == 25


def test_precision_and_recall_require_the_correct_class(metrics):
    assert metrics["precision"] == pytest.approx(100 / 3)
    assert metrics["recall"] == pytest.approx(100 / 3)
