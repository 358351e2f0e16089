from dataclasses import replace

from helpers import CLASSES, make_box_lumps, make_sample, read_json_file

from coal_d2.data.dataset import Dataset
from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.evaluate import score_results
from coal_d2.evaluation.report_files import write_report_files


def test_results_are_written_with_the_ids_of_the_scored_split(tmp_path):
    lumps = make_box_lumps([(0, 0, 9, 9)])
    sample = make_sample(lumps)
    splits = {"val": [replace(sample, image_id=10)], "test": [replace(sample, image_id=20)]}
    dataset = Dataset("labels", CLASSES, splits, category_ids={"val": {"1": "coal"}, "test": {"7": "coal"}})
    results = to_coco_results(lumps, 1)
    report = score_results(splits["test"], CLASSES, results, None) | {"split": "test"}
    write_report_files(tmp_path, report, results, dataset)
    (result,) = read_json_file(tmp_path / "inference/coco_instances_results.json")
    assert result["image_id"] == 20
    assert result["category_id"] == 7
