import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from helpers import read_json_file

from coal_d2 import CoalError, CoalEvaluator


@pytest.fixture
def evaluator(belt_data, tmp_path):
    register_coco_instances("evaluator_val", {}, str(belt_data / "val.json"), str(belt_data / "val"))
    yield CoalEvaluator("evaluator_val", tmp_path)
    DatasetCatalog.remove("evaluator_val")
    MetadataCatalog.remove("evaluator_val")


def process_ground_truth(evaluator, *, masks=True, class_offset=0):
    for sample in evaluator.samples:
        instances = sample.to_lumps().to_instances(masks)
        instances.pred_classes += class_offset
        evaluator.process([{"file_name": str(sample.path)}], [{"instances": instances}])


def test_evaluate_returns_scalars_and_writes_the_complete_report(evaluator, tmp_path):
    process_ground_truth(evaluator)
    scalars = evaluator.evaluate()
    assert scalars["segm"]["AP"] == pytest.approx(100)
    assert "confusion" not in scalars["lumps"]
    assert "confusion" in read_json_file(tmp_path / "inference/report.json")["lumps"]


def test_instances_without_masks_get_only_box_ap(evaluator):
    process_ground_truth(evaluator, masks=False)
    scalars = evaluator.evaluate()
    assert list(scalars) == ["bbox"]
    assert scalars["bbox"]["AP50"] == pytest.approx(100)


def test_class_index_outside_the_catalog_is_rejected(evaluator):
    with pytest.raises(CoalError, match="set NUM_CLASSES to 2"):
        process_ground_truth(evaluator, class_offset=2)


def test_unregistered_dataset_is_rejected():
    with pytest.raises(CoalError, match="'missing_val' is not registered"):
        CoalEvaluator("missing_val")
