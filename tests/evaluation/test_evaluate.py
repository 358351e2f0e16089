import numpy as np
import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2 import CoalError, Segmenter
from coal_d2.data.formats.coco import to_coco_results
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import align_classes, evaluate_segmenter, ignore_instances_outside_roi, score_results
from coal_d2.processing.preprocessing import Preprocessing


def test_report_equals_detectron2_coco_evaluator(belt_data, finetuned_run, tmp_path):
    from detectron2.data import MetadataCatalog
    from detectron2.evaluation import COCOEvaluator

    samples = read_dataset(belt_data).splits["val"]
    segmenter = Segmenter.load(finetuned_run)
    MetadataCatalog.get("reference").set(
        json_file=str(belt_data / "val.json"),
        thing_classes=list(CLASSES),
        thing_dataset_id_to_contiguous_id={1: 0, 2: 1},
    )
    evaluator = COCOEvaluator("reference", output_dir=str(tmp_path), use_fast_impl=False)
    evaluator.reset()
    for sample in samples:
        instances = segmenter(sample.read_image(), 0.05).to_instances()
        evaluator.process([{"image_id": sample.image_id}], [{"instances": instances}])
    reference = evaluator.evaluate()

    report, _ = evaluate_segmenter(segmenter, samples, CLASSES, 0.5)
    for task in ("bbox", "segm"):
        actual = {name: np.nan if report[task][name] is None else report[task][name] for name in reference[task]}
        assert reference[task]["AP"] > 30
        assert actual == pytest.approx(reference[task], nan_ok=True)


def test_perfect_predictions_of_1000_instances_score_100():
    boxes = [(x, y, x + 8, y + 8) for x in range(0, 400, 10) for y in range(0, 250, 10)]
    lumps = make_box_lumps(boxes, size=(250, 400))
    report = score_results([make_sample(lumps)], CLASSES, to_coco_results(lumps, 1), 0.5)
    assert report["max_detections"] == 1500
    assert report["segm"]["AP"] == pytest.approx(100)
    assert report["bbox"]["AP"] == pytest.approx(100)
    assert report["lumps"]["F1"] == pytest.approx(100)
    assert report["pixels"]["mIoU"] == pytest.approx(100)


def test_empty_results_score_zero():
    report = score_results([make_sample(make_box_lumps([(0, 0, 9, 9)]))], CLASSES, [], None)
    assert report["segm"]["AP"] == 0
    assert report["lumps"]["recall"] == 0
    assert report["lumps"]["precision"] is None


def test_classes_are_aligned_by_normalized_name():
    classes, lookup = align_classes(["Gangue", "wood", "coal"], CLASSES)
    assert classes == ["coal", "gangue", "wood"]
    assert lookup.tolist() == [1, 2, 0, 3]


def test_model_without_a_labeled_class_is_rejected():
    with pytest.raises(CoalError, match=r"predicts lump but the labels have coal, gangue.*--agnostic"):
        evaluate_segmenter(Segmenter.load(), [make_sample(make_box_lumps([]))], CLASSES, 0.5)


def test_instances_mostly_outside_the_roi_become_crowds():
    sample = make_sample(make_box_lumps([(44, 0, 54, 10), (47, 20, 57, 30)]))
    preprocessing = Preprocessing(roi_polygon=[[0, 0], [49, 0], [49, 99], [0, 99]])
    (sample,) = ignore_instances_outside_roi([sample], preprocessing)
    assert [annotation.crowd for annotation in sample.annotations] == [False, True]
