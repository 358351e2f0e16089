import json
import shutil

import pytest
from helpers import read_json_file
from label_files import (
    BOX_IMAGE,
    BOXES_XYWH,
    IMAGE_SIZE,
    INSTANCE_MASKS,
    LUMP_IMAGE,
    assert_has_two_boxes,
    build_lump_coco,
    get_only_sample,
    write_files,
)

from coal_d2.data.formats.coco import build_coco_file, normalize_id
from coal_d2.data.reader import read_dataset
from coal_d2.structures import rle
from coal_d2.structures.masks import crop_mask
from coal_d2.utils.errors import CoalError

LUMP_RLES = [rle.encode(crop_mask(mask), IMAGE_SIZE) for mask in INSTANCE_MASKS]


@pytest.fixture
def data_directory(belt_data, tmp_path):
    return shutil.copytree(belt_data, tmp_path / "data")


def summarize_annotations(dataset):
    return [
        (split, sample.path.name, dataset.classes[annotation.class_id], annotation.rle["counts"], annotation.xywh)
        for split, samples in dataset.splits.items()
        for sample in samples
        for annotation in sample.annotations
    ]


def transform_fields(entries, **transforms):
    for entry in entries:
        for key, transform in transforms.items():
            entry[key] = transform(entry[key])


def swap_and_respell_categories(coco):
    transform_fields(coco["categories"], id=lambda value: 3 - value, name=lambda name: f" {name.upper()} ")
    transform_fields(coco["annotations"], category_id=lambda value: 3 - value)


def make_ids_sparse_and_zero_based(coco):
    transform_fields(coco["images"], id=lambda value: 10 * value - 10)
    transform_fields(coco["annotations"], id=lambda value: value - 1, image_id=lambda value: 10 * value - 10)


def convert_ids_to_strings(coco):
    transform_fields(coco["annotations"], image_id=str, category_id=str, iscrowd=str)


def add_unused_category(coco):
    coco["categories"].insert(0, {"id": 0, "name": "lumps"})


def remove_optional_fields(coco):
    for annotation in coco["annotations"]:
        del annotation["area"], annotation["bbox"], annotation["iscrowd"]


def set_wrong_boxes(coco):
    transform_fields(coco["annotations"], bbox=lambda _: [0, 0, 1, 1])


def set_windows_paths(coco):
    transform_fields(coco["images"], file_name=lambda name: f"D:\\煤\\photos\\{name}")


def add_two_vertex_polygon(coco):
    coco["annotations"].append(coco["annotations"][0] | {"segmentation": [[1, 1, 5, 5]]})


@pytest.mark.parametrize(
    "modify",
    [
        swap_and_respell_categories,
        make_ids_sparse_and_zero_based,
        convert_ids_to_strings,
        add_unused_category,
        remove_optional_fields,
        set_wrong_boxes,
        set_windows_paths,
        add_two_vertex_polygon,
    ],
)
def test_nonstandard_file_equals_the_standard_file(modify, belt_data, data_directory):
    coco = read_json_file(data_directory / "val.json")
    modify(coco)
    (data_directory / "val.json").write_text(json.dumps(coco, ensure_ascii=False), encoding="utf-8-sig")
    dataset = read_dataset(data_directory)
    assert dataset.problems.errors == []
    assert dataset.classes == ("coal", "gangue")
    assert summarize_annotations(dataset) == summarize_annotations(read_dataset(belt_data))


def test_detectron2_cache_file_is_not_read(belt_data, data_directory):
    cache = read_json_file(data_directory / "val.json") | {"annotations": []}
    dataset = read_dataset(write_files(data_directory, {"val_coco_format.json": cache}))
    assert summarize_annotations(dataset) == summarize_annotations(read_dataset(belt_data))


@pytest.mark.parametrize(
    ("label_pattern", "image_pattern"),
    [
        ("annotations/instances_{}.json", "images/{}"),
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}2017.json", "{}2017"),
    ],
)
def test_directory_layouts(label_pattern, image_pattern, belt_data, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(belt_data / split, tmp_path / image_pattern.format(split))
        write_files(tmp_path, {label_pattern.format(split): (belt_data / f"{split}.json").read_bytes()})
    dataset = read_dataset(tmp_path)
    assert summarize_annotations(dataset) == summarize_annotations(read_dataset(belt_data))
    assert dataset.splits["val"][0].path.parent == tmp_path / image_pattern.format("val")


def test_annotations_without_segmentation_are_boxes(tmp_path):
    coco = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": name, "name": name} for name in BOXES_XYWH],
        "annotations": [{"image_id": 1, "category_id": name, "bbox": box} for name, box in BOXES_XYWH.items()],
    }
    assert_has_two_boxes(read_dataset(write_files(tmp_path, {"images/a.png": BOX_IMAGE, "labels.json": coco})))


@pytest.mark.parametrize(("fields", "expected_count"), [({"attributes": {"occluded": False}}, 6), ({}, 0)])
def test_only_cvat_crowds_are_instances(fields, expected_count, tmp_path):
    write_files(tmp_path, {"a.png": LUMP_IMAGE, "labels.json": build_lump_coco(LUMP_RLES, iscrowd=1, **fields)})
    assert len(get_only_sample(read_dataset(tmp_path)).instances) == expected_count


@pytest.mark.parametrize(("need_images", "expected_error_count"), [(True, 1), (False, 0)])
def test_missing_image_is_an_error_only_if_images_are_needed(need_images, expected_error_count, tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"val.json": build_lump_coco(LUMP_RLES)}), need_images=need_images)
    assert len(dataset.problems.errors) == expected_error_count
    assert len(get_only_sample(dataset).instances) == 6


@pytest.mark.parametrize("name", [None, " "])
def test_class_without_a_name_is_an_error(name, data_directory):
    coco = read_json_file(data_directory / "val.json")
    coco["categories"][0]["name"] = name
    dataset = read_dataset(write_files(data_directory, {"val.json": coco}))
    assert "has no name" in str(dataset.problems.errors[0])


def test_truncated_file_is_named_in_the_error(data_directory):
    write_files(data_directory, {"val.json": (data_directory / "val.json").read_text()[:300]})
    with pytest.raises(CoalError, match=r"val\.json: not valid JSON"):
        read_dataset(data_directory)


def test_instance_limit(data_directory):
    coco = read_json_file(data_directory / "val.json")
    coco["annotations"] = coco["annotations"][:1] * 20_001
    dataset = read_dataset(write_files(data_directory, {"val.json": coco}))
    assert "limit of 20000" in str(dataset.problems.errors[0])


def test_file_size_limit(data_directory):
    with (data_directory / "val.json").open("wb") as stream:
        stream.truncate(2**30 + 1)
    with pytest.raises(CoalError, match="1024 MiB"):
        read_dataset(data_directory)


@pytest.mark.parametrize(("value", "expected"), [(7, "7"), (7.0, "7"), ("007", "7"), ("00", "0"), ("0a", "0a")])
def test_id_normalization(value, expected):
    assert normalize_id(value) == expected


def test_built_file_numbers_annotations_and_categories_from_one():
    images = [{"id": 4}, {"id": 9}]
    assert build_coco_file(images, [{"image_id": 4}, {"image_id": 9}], ["coal", "gangue"]) == {
        "images": images,
        "categories": [{"id": 1, "name": "coal"}, {"id": 2, "name": "gangue"}],
        "annotations": [{"id": 1, "image_id": 4}, {"id": 2, "image_id": 9}],
    }
