import pytest
from helpers import require_shared
from label_files import LUMP_IMAGE, POLYGONS, assert_has_six_lumps, build_lump_coco, write_files

from coal_d2.data.reader import read_dataset
from coal_d2.data.validation import check_dataset, compute_statistics
from coal_d2.utils.errors import CoalError


@pytest.mark.parametrize(
    ("path", "image_count", "instance_count", "class_count", "error_count"),
    [
        ("labelme/instance_segmentation", 3, 12, 6, 0),
        ("labelme/labelme2coco_output", 3, 12, 6, None),
        ("labelme/primitives", 1, 5, 4, 0),
        ("labelme/tutorial", 1, 4, 4, 0),
        ("labelme-exif", 1, 6, 1, 0),
        ("roboflow-coco-dummy-class", 4, 230, 3, 0),
        ("label-studio", 136, 427, 5, 131),
        ("label-studio-boxes", 11, 11, 8, 0),
        ("via-clods", 9, 26, 1, 0),
        ("yolo-seg-coco8", 8, 30, 12, 0),
        ("datumaro/yolov8_segmentation", 1, 2, 2, 0),
        ("datumaro/coco_instances/annotations/instances_val.json", 1, 2, 2, 0),
    ],
)
def test_exports_of_annotation_tools(path, image_count, instance_count, class_count, error_count):
    dataset = read_dataset(require_shared(f"formats/{path}"))
    statistics = compute_statistics(dataset)
    assert statistics["images"] == image_count
    assert statistics["instances"] == instance_count
    assert len(statistics["classes"]) == class_count
    if error_count is not None:
        assert len(check_dataset(dataset).errors) == error_count


def test_directory_without_labels_is_rejected(tmp_path):
    with pytest.raises(CoalError, match="no COCO, LabelMe"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "fields", [{"supercategory": "shapes"}, {"supercategory": "shape_attributes"}, {"shapes": ["polygon"]}]
)
def test_coco_file_with_the_words_of_another_format_is_coco(fields, tmp_path):
    coco = build_lump_coco([[polygon.ravel().tolist()] for polygon in POLYGONS])
    coco["categories"][0] |= fields
    assert_has_six_lumps(read_dataset(write_files(tmp_path, {"a.png": LUMP_IMAGE, "labels.json": coco})))
