import numpy as np
import pytest
from helpers import read_json_file
from label_files import (
    BOX_IMAGE,
    BOXES_XYXY,
    LUMP_CLASSES,
    LUMP_IMAGE,
    POLYGONS,
    assert_has_six_lumps,
    assert_has_two_boxes,
    get_only_sample,
    write_files,
)

from coal_d2.data.reader import read_dataset
from coal_d2.data.writer import write_dataset

HOLE = np.array([[18, 17], [26, 17], [26, 23], [18, 23]])  # inside the first lump
HOLE_AREA = 48


def make_shape(label, shape_type, points, group_id=None):
    return {"label": label, "shape_type": shape_type, "points": points, "group_id": group_id}


def read_polygons(directory, labels, group_ids=None, polygons=POLYGONS):
    group_ids = group_ids or [None] * len(labels)
    shapes = [
        {"label": label, "group_id": group_id, "points": polygon.tolist()}
        for label, group_id, polygon in zip(labels, group_ids, polygons, strict=True)
    ]
    write_files(directory, {"a.png": LUMP_IMAGE, "a.json": {"shapes": shapes, "imagePath": "a.png"}})
    return read_dataset(directory)


def get_first_area(dataset):
    return get_only_sample(dataset).instances[0].area


@pytest.fixture
def mixed_shapes(tmp_path):
    shapes = [
        make_shape("coal", "rectangle", [[10, 10], [2, 4]], group_id=0),
        make_shape("Coal ", "polygon", [[20, 0], [24, 0], [24, 5], [20, 5]], group_id=0),
        make_shape("gangue", "circle", [[30, 25], [40, 25]]),
        make_shape("__ignore__", "rectangle", [[0, 30], [5, 40]]),
        make_shape("coal", "line", [[0, 0], [5, 5]]),
    ]
    content = {"shapes": shapes, "imagePath": "..\\old\\a.png"}
    return read_dataset(write_files(tmp_path, {"a.png": BOX_IMAGE, "unlabeled.png": BOX_IMAGE, "a.json": content}))


@pytest.fixture
def dataset_with_hole(tmp_path):
    return read_polygons(tmp_path / "hole", [*LUMP_CLASSES, "_background_"], polygons=[*POLYGONS, HOLE])


def test_grouped_shapes_and_circles_are_instances(mixed_shapes):
    assert mixed_shapes.count_instances() == {"coal": 1, "gangue": 1}
    areas = [annotation.area for annotation in get_only_sample(mixed_shapes).instances]
    assert areas == [68, pytest.approx(314, abs=4)]


def test_ignore_shape_is_a_crowd_of_every_class(mixed_shapes):
    annotations = get_only_sample(mixed_shapes).annotations
    crowds = [(annotation.class_id, annotation.area) for annotation in annotations if annotation.crowd]
    assert crowds == [(0, 50), (1, 50)]


def test_line_and_unlabeled_image_are_reported(mixed_shapes):
    line_problem, image_problem = mixed_shapes.problems
    assert line_problem.message.startswith("a line has no area")
    assert image_problem.message.startswith("has no labels")


def test_rectangles_are_boxes(tmp_path):
    shapes = [make_shape(name, "rectangle", [[x1, y0], [x0, y1]]) for name, (x0, y0, x1, y1) in BOXES_XYXY.items()]
    write_files(tmp_path, {"images/a.png": BOX_IMAGE, "images/a.json": {"shapes": shapes}})
    assert_has_two_boxes(read_dataset(tmp_path))


def test_instance_numbers_are_stripped_from_labels(tmp_path):
    dataset = read_polygons(tmp_path, ["coal1", "coal2", "Coal 3", "coal_04", "gangue-1", "gangue-2"])
    assert_has_six_lumps(dataset)
    assert "coal1" in str(dataset.problems)


def test_repeated_numbered_labels_are_classes(tmp_path):
    dataset = read_polygons(tmp_path, ["seam1"] * 4 + ["seam2"] * 2)
    assert dataset.count_instances() == {"seam1": 4, "seam2": 2}


def test_group_id_per_class_does_not_merge_instances(tmp_path):
    dataset = read_polygons(tmp_path, LUMP_CLASSES, group_ids=[1, 1, 1, 1, 2, 2])
    assert_has_six_lumps(dataset)
    assert "group_id" in str(dataset.problems)


def test_group_of_distant_shapes_is_reported(tmp_path):
    dataset = read_polygons(tmp_path, LUMP_CLASSES, group_ids=[5, None, 5, None, None, None])
    assert "group_id 5" in str(dataset.problems)


def test_background_shape_is_subtracted(dataset_with_hole, tmp_path):
    full_area = get_first_area(read_polygons(tmp_path / "full", LUMP_CLASSES))
    assert get_first_area(dataset_with_hole) == full_area - HOLE_AREA


def test_hole_is_written_as_a_polygon(dataset_with_hole, tmp_path):
    write_dataset(dataset_with_hole, tmp_path / "output", "labelme")
    shapes = read_json_file(tmp_path / "output/train/a.json")["shapes"]
    assert {shape["shape_type"] for shape in shapes} == {"polygon"}
    assert get_first_area(read_dataset(tmp_path / "output")) == get_first_area(dataset_with_hole)
