from pathlib import Path

import pytest
from label_files import (
    BOX_IMAGE,
    IMAGE_SIZE,
    LUMP_CLASSES,
    LUMP_IMAGE,
    POLYGONS,
    YOLO_BOXES,
    assert_has_six_lumps,
    assert_has_two_boxes,
    get_only_sample,
    write_files,
)

from coal_d2.data.reader import read_dataset


def format_row(class_name, polygon):
    coordinates = (polygon / IMAGE_SIZE[::-1]).ravel()
    return " ".join(map(str, [["coal", "gangue"].index(class_name), *coordinates]))


ROWS = list(map(format_row, LUMP_CLASSES, POLYGONS))


def read_rows(directory, rows_by_file, image_stems=("a",)):
    write_files(directory, {"classes.txt": "\ufeffcoal\r\ngangue\r\n"})
    write_files(directory, {f"images/{stem}.png": LUMP_IMAGE for stem in image_stems})
    write_files(directory, {f"labels/{name}": "\n".join(rows) for name, rows in rows_by_file.items()})
    return read_dataset(directory)


@pytest.fixture
def splits_without_class_names(tmp_path):
    for split in ("train", "val", "test"):
        write_files(tmp_path, {f"images/{split}/a.png": BOX_IMAGE, f"labels/{split}/a.txt": YOLO_BOXES})
    return tmp_path


@pytest.fixture
def dataset_with_invalid_rows(tmp_path):
    files = {
        "train/images/a.jpg": BOX_IMAGE,
        "train/labels/a.txt": "0 .5 .5\n3 0 0 1 0 1 1\n0 0 0 40 0 40 30\n0 0 0 .5 0 .5 .5 0 .5\n",
        "data.yaml": "train: ../train/images\nnames: [coal]\n",
    }
    return read_dataset(write_files(tmp_path, files))


@pytest.mark.parametrize(
    "rows_by_file",
    [
        pytest.param({"a.txt": ROWS}, id="Label Studio"),
        pytest.param({"a.png.txt": ROWS}, id="name includes the image suffix"),
        pytest.param({"a.txt": ROWS + ROWS[:3]}, id="duplicate rows"),
        pytest.param({"a.txt": [f"{row} 0.93" for row in ROWS]}, id="trailing scores"),
    ],
)
def test_polygon_file_variants(rows_by_file, tmp_path):
    assert_has_six_lumps(read_rows(tmp_path, rows_by_file))


def test_boxes(tmp_path):
    write_files(tmp_path, {"images/a.png": BOX_IMAGE, "labels/a.txt": YOLO_BOXES, "classes.txt": "coal\ngangue\n"})
    assert_has_two_boxes(read_dataset(tmp_path))


def test_missing_class_names_are_generated_with_a_warning(splits_without_class_names):
    dataset = read_dataset(splits_without_class_names)
    assert dataset.classes == ("class0", "class1")
    assert "--classes" in dataset.problems[0].message


def test_classes_option_names_ids_from_zero(splits_without_class_names):
    assert read_dataset(splits_without_class_names, "coal,gangue").classes == ("coal", "gangue")


def test_directories_determine_the_splits(splits_without_class_names):
    assert set(read_dataset(splits_without_class_names).splits) == {"train", "val", "test"}


def test_invalid_rows_are_reported_by_line(dataset_with_invalid_rows):
    first, second, third = sorted(map(str, dataset_with_invalid_rows.problems))
    assert "line 1: has neither" in first
    assert "line 2: class 3 is not" in second
    assert "line 3: coordinates exceed 1" in third


def test_valid_row_is_read_among_invalid_rows(dataset_with_invalid_rows):
    assert [annotation.area for annotation in get_only_sample(dataset_with_invalid_rows).annotations] == [1250]


def test_unpaired_files_are_reported(tmp_path):
    problems = read_rows(tmp_path, {"a.txt": ROWS, "B2.txt": ROWS}, image_stems=("a", "b")).problems
    reported = [(problem.severity, Path(problem.location).name) for problem in problems]
    assert reported == [("warning", "b.png"), ("error", "B2.txt")]


def read_box_rows(directory, suffixes, config="names: [coal, gangue]\ntrain: images\n"):
    rows = [f"{box} {suffix}" for box, suffix in zip(("0 .25 .5 .3 .2", "1 .6 .5 .2 .8"), suffixes)]
    files = {"images/a.png": BOX_IMAGE, "labels/a.txt": "\n".join(rows), "data.yaml": config}
    return read_dataset(write_files(directory, files))


def test_declared_keypoints_are_ignored(tmp_path):
    config = "names: [coal, gangue]\ntrain: images\nkpt_shape: [2, 2]\n"
    assert_has_two_boxes(read_box_rows(tmp_path, [".9 .9 .9 .1", ".1 .1 .1 .9"], config))


@pytest.mark.parametrize(
    "suffixes",
    [
        pytest.param([".2 .5 .3 .55", ".6 .2 0 0"], id="x y"),
        pytest.param([".2 .5 2 .3 .55 1", ".6 .2 2 0 0 0"], id="x y visibility"),
        pytest.param([".2 .5 1", ".6 .2 1"], id="one occluded keypoint"),
        pytest.param(["7", "12"], id="track ids"),
    ],
)
def test_undeclared_values_after_a_box_are_ignored(suffixes, tmp_path):
    assert_has_two_boxes(read_box_rows(tmp_path, suffixes))
