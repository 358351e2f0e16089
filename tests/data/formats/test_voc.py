import pytest
from label_files import BOX_IMAGE, assert_has_two_boxes, build_voc_boxes, get_only_sample, write_files

from coal_d2.data.reader import read_dataset

VOC_FILES = {"images/a.png": BOX_IMAGE, "Annotations/a.xml": build_voc_boxes()}


def build_voc_box(corners=(11, 21, 40, 30), class_name="coal", declaration=""):
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners))
    return f"{declaration}<annotation><object><name>{class_name}</name><bndbox>{box}</bndbox></object></annotation>"


def list_images_by_split(directory, files):
    dataset = read_dataset(write_files(directory, files))
    assert dataset.problems == []
    return {
        split: [sample.path.relative_to(directory).as_posix() for sample in samples]
        for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize(("label_path", "encoding"), [("Annotations/a.xml", "utf-8"), ("images/a.xml", "utf-16")])
def test_boxes(label_path, encoding, tmp_path):
    write_files(tmp_path, {"images/a.png": BOX_IMAGE, label_path: build_voc_boxes(encoding)})
    assert_has_two_boxes(read_dataset(tmp_path))


def test_image_sets_determine_the_split(tmp_path):
    image_sets = {"ImageSets/Main/val.txt": "a\r\n", "ImageSets/Main/coal_train.txt": "a -1\n"}
    assert list(read_dataset(write_files(tmp_path, VOC_FILES | image_sets)).splits) == ["val"]


def test_truncated_file_is_named_in_the_error(tmp_path):
    dataset = read_dataset(write_files(tmp_path, VOC_FILES | {"Annotations/b.xml": build_voc_boxes()[:-30]}))
    assert "b.xml: not a valid Pascal VOC" in str(dataset.problems.errors[0])


@pytest.mark.parametrize(
    ("corners", "expected_xywh"),
    [
        pytest.param((1, 1, 100, 50), [0, 0, 100, 50], id="entire image"),
        pytest.param((5, 7, 5, 7), [4, 6, 1, 1], id="one pixel"),
        pytest.param((0, 0, 10, 10), [0, 0, 10, 10], id="index 0"),
        pytest.param((40, 30, 11, 21), [10, 20, 30, 10], id="swapped corners"),
        pytest.param((10.5, 20, 40, 30), [10.5, 20, 29.5, 10], id="continuous coordinates"),
    ],
)
def test_integer_corners_are_inclusive(corners, expected_xywh, tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"a.png": BOX_IMAGE, "a.xml": build_voc_box(corners)}))
    assert [annotation.xywh for annotation in get_only_sample(dataset).annotations] == [expected_xywh]


@pytest.mark.parametrize(
    ("class_name", "declared_encoding", "encoding"),
    [
        pytest.param("煤", "gb2312", "gb2312", id="bytes that are also valid UTF-8"),
        ("石炭", "Shift_JIS", "shift_jis"),
        ("węgiel", "windows-1250", "cp1250"),
        ("矸石", "utf-8", "gbk"),
        ("矸石", None, "gbk"),
        ("矸石", "gb2312", "utf-8-sig"),
        ("矸石", "utf-16", "utf-8"),
    ],
)
def test_class_name_is_decoded(class_name, declared_encoding, encoding, tmp_path):
    declaration = f'<?xml version="1.0" encoding="{declared_encoding}"?>' if declared_encoding else ""
    content = build_voc_box(class_name=class_name, declaration=declaration).encode(encoding)
    assert read_dataset(write_files(tmp_path, {"a.png": BOX_IMAGE, "a.xml": content})).classes == (class_name,)


@pytest.mark.parametrize("entry", ["a \r\n", "\ta\n\n", "a.png", r"D:\voc\JPEGImages\a.png"])
def test_image_set_entry_variants(entry, tmp_path):
    assert list_images_by_split(tmp_path, VOC_FILES | {"ImageSets/Main/val.txt": entry}) == {"val": ["images/a.png"]}


def test_trainval_is_train_unless_val_lists_the_image(tmp_path):
    files = VOC_FILES | {"images/b.png": BOX_IMAGE, "Annotations/b.xml": build_voc_box()}
    files |= {"ImageSets/Main/trainval.txt": "a\nb\n", "ImageSets/Main/val.txt": "b\n"}
    assert list_images_by_split(tmp_path, files) == {"train": ["images/a.png"], "val": ["images/b.png"]}


def test_image_set_entry_without_label_file_is_reported(tmp_path):
    (problem,) = read_dataset(write_files(tmp_path, VOC_FILES | {"ImageSets/Main/val.txt": "a\nb\n"})).problems
    assert "val.txt: 1 of its entries have no XML file, such as 'b'" in str(problem)


@pytest.mark.parametrize(
    "label_paths_by_image",
    [
        {"day1/a.jpg": "day1/a.xml", "day2/a.png": "day2/a.xml"},
        {"day1/images/a.jpg": "day1/xml/a.xml", "day2/images/a.jpg": "day2/xml/a.xml"},
        {"JPEGImages/day1/a.jpg": "Annotations/day1/a.xml", "JPEGImages/day2/a.jpg": "Annotations/day2/a.xml"},
    ],
)
def test_label_files_with_the_same_stem_have_their_nearest_images(label_paths_by_image, tmp_path):
    files = dict.fromkeys(label_paths_by_image, BOX_IMAGE)
    files |= dict.fromkeys(label_paths_by_image.values(), build_voc_box())
    assert list_images_by_split(tmp_path, files) == {"all": list(label_paths_by_image)}


@pytest.fixture
def two_datasets():
    files = {}
    for site, split in (("north", "train"), ("south", "val")):
        files[f"{site}/JPEGImages/a.jpg"] = BOX_IMAGE
        files[f"{site}/Annotations/a.xml"] = build_voc_box()
        files[f"{site}/ImageSets/Main/{split}.txt"] = "a\n"
    return files


def test_each_dataset_has_its_own_image_sets(two_datasets, tmp_path):
    expected = {"train": ["north/JPEGImages/a.jpg"], "val": ["south/JPEGImages/a.jpg"]}
    assert list_images_by_split(tmp_path, two_datasets) == expected


def test_missing_image_is_not_taken_from_another_dataset(two_datasets, tmp_path):
    del two_datasets["north/JPEGImages/a.jpg"]
    (error,) = read_dataset(write_files(tmp_path, two_datasets)).problems.errors
    assert "north" in error.location
