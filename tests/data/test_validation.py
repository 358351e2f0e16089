import shutil

import cv2
import pytest
from helpers import read_json_file
from label_files import write_files

from coal_d2.data.reader import read_dataset
from coal_d2.data.validation import check_dataset


@pytest.fixture(scope="module")
def problem_report(belt_data, tmp_path_factory):
    """The text of all problems of one data set with many defects."""
    directory = shutil.copytree(belt_data, tmp_path_factory.mktemp("defects") / "data")
    (directory / "val/00000.jpg").unlink()  # train has an image of this name, which must not be used instead
    write_files(directory, {"val/00001.jpg": (directory / "val/00001.jpg").read_bytes()[:2000]})
    near_duplicate = cv2.imread(str(directory / "train/00005.jpg")) + 5
    cv2.imwrite(str(directory / "val/00003.jpg"), near_duplicate, [cv2.IMWRITE_JPEG_QUALITY, 70])

    coco = read_json_file(directory / "val.json")
    coco["images"][2]["width"] = 300
    coco["categories"].append({"id": 9, "name": "木"})
    template = coco["annotations"][-1]
    coco["annotations"] += [
        template | {"id": 901, "segmentation": []},
        template | {"id": 902, "category_id": 9, "segmentation": [[0, 0, 9, 0, 9, 9]]},
        template | {"id": 903, "segmentation": [[0, 0, 1e12, 0, 5, 5]]},
        template | {"id": 904, "segmentation": {"size": [192, 256], "counts": [5, 5]}},
    ]
    write_files(directory, {"val.json": coco})
    return "\n".join(map(str, check_dataset(read_dataset(directory))))


@pytest.mark.parametrize(
    "expected",
    [
        "00000.jpg: image not found",
        "00001.jpg: the image is damaged",
        "labels say 300x192",
        "00003.jpg: in val, but the same or nearly as",
        "lumps have only a box",
        "'木' is absent from train",
        "903: the mask cannot be read",
        "904: the mask cannot be read",
    ],
)
def test_all_problems_are_reported_in_one_pass(expected, problem_report):
    assert expected in problem_report


def test_valid_dataset_has_no_problems(belt_data):
    assert check_dataset(read_dataset(belt_data)) == []
