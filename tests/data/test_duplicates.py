import pytest
from label_files import (
    BOX_IMAGE,
    LUMP_IMAGE,
    POLYGONS,
    YOLO_BOXES,
    assert_has_six_lumps,
    assert_has_two_boxes,
    build_lump_coco,
    build_voc_boxes,
    write_files,
)

from coal_d2.data.reader import read_dataset
from coal_d2.data.writer import write_dataset

YOLO_FILES = {"images/a.png": BOX_IMAGE, "labels/a.txt": YOLO_BOXES}
SEGMENTATIONS = [[polygon.ravel().tolist()] for polygon in POLYGONS]


def build_via_export(*widths):
    regions = [{"shape_attributes": {"name": "rect", "x": 5, "y": 5, "width": width, "height": 9}} for width in widths]
    return {"a.png1": {"filename": "a.png", "regions": regions}}


def test_copy_of_a_label_file_counts_once(tmp_path):
    files = {"images/a.png": BOX_IMAGE, "Annotations/a.xml": build_voc_boxes(), "backup/a.xml": build_voc_boxes()}
    dataset = read_dataset(write_files(tmp_path, files))
    assert_has_two_boxes(dataset)
    assert "1 entries repeat an image" in dataset.problems[0].message


def test_repeated_line_of_an_image_list_counts_once(tmp_path):
    files = {"data.yaml": "train: train.txt\nnames: [coal, gangue]", "train.txt": "images/a.png\n./images/a.png\n"}
    assert_has_two_boxes(read_dataset(write_files(tmp_path, YOLO_FILES | files)))


def test_image_stays_in_each_named_split(tmp_path):
    files = {"data.yaml": "train: images\nval: images\nnames: [coal, gangue]"}
    assert len(list(read_dataset(write_files(tmp_path, YOLO_FILES | files)))) == 2


def test_named_split_is_preferred_to_none(tmp_path):
    files = {"a.png": BOX_IMAGE, "project.json": build_via_export(10), "val.json": build_via_export(10)}
    assert list(read_dataset(write_files(tmp_path, files)).splits) == ["val"]


def test_labeled_entry_is_preferred_to_an_empty_one(tmp_path):
    other_entry = {"b.png1": build_via_export(10)["a.png1"] | {"filename": "b.png"}}
    files = {"a.png": BOX_IMAGE, "b.png": BOX_IMAGE}
    files |= {"first.json": build_via_export() | other_entry, "second.json": build_via_export(10)}
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.problems.errors == []
    assert [len(sample.annotations) for sample in dataset] == [1, 1]


def test_conflicting_labels_are_an_error_that_names_both_files(tmp_path):
    files = {"a.png": BOX_IMAGE, "monday.json": build_via_export(10), "tuesday.json": build_via_export(10, 20)}
    (error,) = read_dataset(write_files(tmp_path, files)).problems.errors
    assert "monday.json" in error.message
    assert "tuesday.json" in error.message


def test_file_with_two_coco_ids_is_reported(tmp_path):
    coco = build_lump_coco(SEGMENTATIONS)
    coco["images"].append(coco["images"][0] | {"id": 2})
    dataset = read_dataset(write_files(tmp_path, {"a.png": LUMP_IMAGE, "labels.json": coco}))
    assert [sample.image_id for sample in dataset] == [1, 2]
    assert "has the ids 1 and 2" in dataset.problems[0].message


@pytest.mark.parametrize("image_path", ["a.png", "originals/a.png"])
def test_conversion_inside_its_source_counts_once(image_path, tmp_path):
    write_files(tmp_path, {image_path: LUMP_IMAGE, "labels.json": build_lump_coco(SEGMENTATIONS)})
    write_dataset(read_dataset(tmp_path), tmp_path / "converted")
    dataset = read_dataset(tmp_path)
    assert_has_six_lumps(dataset)
    assert [sample.path for sample in dataset] == [tmp_path / image_path]
