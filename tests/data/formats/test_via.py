import math

import pytest
from label_files import BOX_IMAGE, BOXES_XYWH, assert_has_two_boxes, get_only_sample, write_files

from coal_d2.data.reader import read_dataset
from coal_d2.utils.errors import CoalError

ELLIPSE = {"shape_attributes": {"name": "ellipse", "cx": 50, "cy": 25, "rx": 20, "ry": 10, "theta": math.pi / 2}}


def read_regions(directory, regions):
    project = {"_via_img_metadata": {"a.png1": {"filename": "a.png", "regions": regions}}}
    return read_dataset(write_files(directory, {"images/a.png": BOX_IMAGE, "project.json": project}))


def test_rectangles_with_check_box_classes_are_boxes(tmp_path):
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": width, "height": height},
            "region_attributes": {"Type": {name: True}, "note": "wet"},
        }
        for name, (x, y, width, height) in BOXES_XYWH.items()
    ]
    assert_has_two_boxes(read_regions(tmp_path, regions))


def test_rotated_ellipse(tmp_path):
    (annotation,) = get_only_sample(read_regions(tmp_path, [ELLIPSE])).annotations
    assert annotation.xywh == pytest.approx([40, 5, 20, 40], rel=0.01)


def test_regions_without_attributes_have_the_default_class(tmp_path):
    assert read_regions(tmp_path, [ELLIPSE]).classes == ("lump",)


def test_ambiguous_class_attribute_is_rejected(tmp_path):
    with pytest.raises(CoalError, match="any of a, b"):
        read_regions(tmp_path, [ELLIPSE | {"region_attributes": {"a": "x", "b": "y"}}])


def build_export(value):
    return {"a.png1": {"filename": "a.png", "regions": [ELLIPSE | {"region_attributes": {"material": value}}]}}


def build_project(value, options, attribute_type="dropdown"):
    attributes = {"region": {"material": {"type": attribute_type, "options": options}}}
    return {"_via_img_metadata": build_export(value), "_via_attributes": attributes}


def read_files(directory, files):
    return read_dataset(write_files(directory, {"a.png": BOX_IMAGE} | files))


@pytest.mark.parametrize(
    ("attribute_type", "options", "value"),
    [
        ("dropdown", {"1": "coal", "2": "gangue"}, "2"),
        ("radio", {"c": "coal", "g": "gangue"}, "g"),
        ("checkbox", {"1": "coal", "2": "gangue"}, {"1": False, "2": True}),
        ("dropdown", {"gangue": "Any rock that is not coal"}, "gangue"),
        ("dropdown", {"gangue": ""}, "gangue"),
    ],
)
def test_option_codes_are_replaced_by_their_descriptions(attribute_type, options, value, tmp_path):
    assert read_files(tmp_path, {"project.json": build_project(value, options, attribute_type)}).classes == ("gangue",)


def test_project_and_its_export_count_once(tmp_path):
    dataset = read_files(
        tmp_path, {"project.json": build_project("1", {"1": "coal"}), "export.json": build_export("1")}
    )
    assert dataset.problems.errors == []
    assert dataset.count_instances() == {"coal": 1}


def test_export_with_only_option_ids_has_a_warning(tmp_path):
    (problem,) = read_files(tmp_path, {"export.json": build_export("1")}).problems
    assert "option ids" in problem.message


def test_each_file_labels_its_nearest_image(tmp_path):
    for day in ("day1", "day2"):
        write_files(tmp_path / day, {"images/a.png": BOX_IMAGE, "export.json": build_export("coal")})
    assert [sample.path.parent.parent.name for sample in read_dataset(tmp_path)] == ["day1", "day2"]
