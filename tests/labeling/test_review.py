import csv

import pytest
from label_files import LUMP_IMAGE, POLYGONS, write_files

from coal_d2.data.reader import read_dataset
from coal_d2.labeling.labelme_directory import LabeledFrame
from coal_d2.labeling.review import write_review


@pytest.fixture
def frames(tmp_path):
    frames = []
    for class_name, confidence in [("shale", None), ("coal", 0.9), ("gangue", 0.4)]:
        shapes = [{"label": class_name, "points": polygon.tolist()} for polygon in POLYGONS]
        write_files(tmp_path, {f"{class_name}.png": LUMP_IMAGE, f"{class_name}.json": {"shapes": shapes}})
        frames.append(LabeledFrame(tmp_path / f"{class_name}.json", confidence, is_new=False))
    return frames


def test_table_is_sorted_by_confidence_with_manual_labels_last(frames, tmp_path):
    assert write_review(tmp_path, frames) == 18
    rows = list(csv.reader((tmp_path / "review.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows == [
        ["frame", "certainty", "lumps"],
        ["gangue.png", "0.4", "6"],
        ["coal.png", "0.9", "6"],
        ["shale.png", "", "6"],
    ]


def test_review_image_is_not_reported_as_unlabeled(frames, tmp_path):
    write_review(tmp_path, frames)
    assert (tmp_path / "review.jpg").is_file()
    assert read_dataset(tmp_path).problems == []
