"""Evaluation and training on data sets that have only boxes."""

import shutil

import pytest
from helpers import QUICK, make_box_lumps, read_json_file, run_command
from label_files import BOX_IMAGE, BOXES_XYXY, build_voc_boxes, write_files

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import score_results
from coal_d2.evaluation.tables import format_report


def test_box_labels_are_scored_by_box_iou(tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"images/a.png": BOX_IMAGE, "Annotations/a.xml": build_voc_boxes()}))
    lumps = make_box_lumps(BOXES_XYXY.values(), [0, 1], size=BOX_IMAGE.shape[:2])
    for mask in lumps.masks:
        mask[1:-1, 1:-1] = False  # the mask IoU with the filled box is low
    report = score_results(list(dataset), dataset.classes, to_coco_results(lumps, 1), None)
    assert report["bbox"]["AP"] == pytest.approx(100)
    assert report["lumps"]["F1"] == pytest.approx(100)
    assert "segm" not in report
    assert "box IoU" in format_report(report)


@pytest.mark.usefixtures("teacher")
def test_training_on_box_labels(belt_data, tmp_path):
    data_directory = shutil.copytree(belt_data, tmp_path / "data")
    for name in ("train.json", "val.json"):
        coco = read_json_file(data_directory / name)
        for annotation in coco["annotations"]:
            annotation["segmentation"] = []
        write_files(data_directory, {name: coco})
    run_command("train", "--data", data_directory, "--output", tmp_path / "run", "SOLVER.MAX_ITER", 2, *QUICK)
    report = read_json_file(tmp_path / "run/inference/report.json")
    assert report["bbox_agnostic"]["AP50"] > 80
    assert "segm" not in report
