import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2 import CoalError
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.result_ids import IdConventions
from coal_d2.evaluation.results_file import read_results

NAMED_STEMS = ("belt_a", "belt_b")
SWAPPED_STEMS = (2, 1)  # the labels give these images the ids 1 and 2
# The (image_id, category_id) pairs that `read_results` should return.
EXPECTED_IDS = [(1, 1), (2, 2)]


def make_dataset(stems, category_ids=(1, 2)):
    """Return two images with one instance each: coal in the first, and gangue elsewhere in the second."""
    samples = []
    for index, stem in enumerate(stems):
        lumps = make_box_lumps([(50 * index, 0, 50 * index + 10, 10)], [index])
        samples.append(replace(make_sample(lumps, Path(f"{stem}.png")), image_id=index + 1))
    category_names = dict(zip(map(str, category_ids), CLASSES))
    return Dataset("labels", CLASSES, {"val": samples}, category_ids={"val": category_names})


def make_entries(image_ids, category_ids, with_file_names=False):
    """Return exact predictions for `make_dataset`, under the specified ids."""
    entries = []
    for index, (image_id, category_id) in enumerate(zip(image_ids, category_ids)):
        entry = {"image_id": image_id, "category_id": category_id, "bbox": [50 * index, 0, 10, 10], "score": 0.9}
        if with_file_names:
            entry["file_name"] = f"{image_id}.png"
        entries.append(entry)
    return entries


@pytest.fixture
def read_ids(tmp_path):
    def read(content, dataset, **conventions):
        path = tmp_path / "predictions.json"
        path.write_text(json.dumps(content))
        results, _ = read_results(path, dataset, "val", dataset.splits["val"], IdConventions(**conventions))
        return [(result["image_id"], result["category_id"]) for result in results]

    return read


@pytest.mark.parametrize("category_ids", [(1, 2), (0, 1), (5, 9)])
def test_ids_of_the_label_file(category_ids, read_ids):
    assert read_ids(make_entries((1, 2), category_ids), make_dataset(NAMED_STEMS, category_ids)) == EXPECTED_IDS


def test_label_ids_are_unambiguous_when_a_class_is_absent(read_ids):
    assert read_ids(make_entries([1], [1]), make_dataset(NAMED_STEMS)) == [(1, 1)]


@pytest.mark.parametrize("category_ids", [(0, 1), (1, 2)])
@pytest.mark.parametrize(
    ("stems", "with_file_names"), [(NAMED_STEMS, False), (NAMED_STEMS, True), (SWAPPED_STEMS, True), ((7, 8), False)]
)
def test_ultralytics_ids(stems, with_file_names, category_ids, read_ids):
    assert read_ids(make_entries(stems, category_ids, with_file_names), make_dataset(stems)) == EXPECTED_IDS


@pytest.mark.parametrize("image_ids", [(1, 2), SWAPPED_STEMS])
def test_ambiguous_image_ids_are_rejected_even_if_one_mapping_scores_100(image_ids, read_ids):
    with pytest.raises(CoalError, match=r"image_id is ambiguous.*--image-ids labels or --image-ids stems"):
        read_ids(make_entries(image_ids, (1, 2)), make_dataset(SWAPPED_STEMS))


@pytest.mark.parametrize(("convention", "expected"), [("stems", EXPECTED_IDS), ("labels", [(2, 1), (1, 2)])])
def test_explicit_image_convention_is_followed(convention, expected, read_ids):
    entries = make_entries(SWAPPED_STEMS, (1, 2))
    assert read_ids(entries, make_dataset(SWAPPED_STEMS), image_ids=convention) == expected


def test_ambiguous_category_ids_are_rejected(read_ids):
    with pytest.raises(CoalError, match=r"category_id is ambiguous.*--category-ids labels or --category-ids from-0"):
        read_ids(make_entries(NAMED_STEMS, (1, 1)), make_dataset(NAMED_STEMS))


@pytest.mark.parametrize(("convention", "expected"), [("labels", 1), ("from-1", 1), ("from-0", 2)])
def test_explicit_category_convention_is_followed(convention, expected, read_ids):
    assert read_ids(make_entries(["belt_a"], [1]), make_dataset(NAMED_STEMS), category_ids=convention) == [
        (1, expected)
    ]


def test_file_names_imply_class_numbers_from_1(read_ids):
    assert read_ids(make_entries(["belt_a"], [1], with_file_names=True), make_dataset(NAMED_STEMS)) == [(1, 1)]


def test_complete_coco_file_is_matched_by_name(read_ids):
    content = {
        "images": [{"id": 2, "file_name": "belt_a.png"}, {"id": 1, "file_name": "belt_b.png"}],
        "categories": [{"id": 1, "name": "wood"}, {"id": 2, "name": "Coal"}],
        "annotations": make_entries((2, 1), (2, 1)),
    }
    assert read_ids(content, make_dataset(NAMED_STEMS)) == [(1, 1), (2, 3)]


def test_empty_list_is_valid(read_ids):
    assert read_ids([], make_dataset(SWAPPED_STEMS)) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_entries(("belt_a", "belt_c"), (1, 2)), "image belt_c is not in the val labels"),
        (make_entries((1, 2), (1, 7)), "category 7 is not in the val labels"),
        ([{"image_id": 1}], "not COCO results"),
        ([1, 2], "not COCO results"),
    ],
)
def test_invalid_results_are_rejected(content, message, read_ids):
    with pytest.raises(CoalError, match=message):
        read_ids(content, make_dataset(NAMED_STEMS))


def test_unknown_convention_is_rejected():
    with pytest.raises(CoalError, match="--category-ids must be one of labels, from-1, from-0, got 0"):
        IdConventions(category_ids="0")
