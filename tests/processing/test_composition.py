from dataclasses import replace

import pytest
from helpers import make_box_lumps

from coal_d2.processing.composition import compose_specs, get_foreign_threshold, merge_foreign_objects
from coal_d2.processing.model_spec import ModelSpec
from coal_d2.processing.preprocessing import Preprocessing

LUMP_SPEC = ModelSpec(("coal", "gangue"), False, Preprocessing(), 32, threshold=0.3)
SPEC = compose_specs(LUMP_SPEC, replace(LUMP_SPEC, classes=("wood",), threshold=0.6))
PLANK_BOX = (10, 40, 90, 60)


def test_foreign_classes_follow_the_lump_classes():
    merged = merge_foreign_objects(
        make_box_lumps([(0, 0, 20, 20)], [1], [0.5]), make_box_lumps([PLANK_BOX], [0], [0.9]), SPEC
    )
    assert merged.names == ["wood", "gangue"]
    assert merged.is_foreign.tolist() == [True, False]


@pytest.mark.parametrize(
    ("lump_box", "object_score", "expected_count"),
    [((12, 42, 88, 58), 0.9, 0), ((12, 42, 88, 58), 0.5, 1), ((12, 42, 28, 58), 0.9, 1)],
    ids=["covered", "object below its threshold", "small lump in a box-shaped mask"],
)
def test_lump_on_a_confident_foreign_object_is_dropped(lump_box, object_score, expected_count):
    merged = merge_foreign_objects(make_box_lumps([lump_box]), make_box_lumps([PLANK_BOX], [0], [object_score]), SPEC)
    assert merged.names.count("coal") == expected_count


def test_foreign_threshold_applies_unless_all_detections_are_requested():
    assert get_foreign_threshold(SPEC, 0.3) == 0.6
    assert get_foreign_threshold(SPEC, SPEC.min_score) == SPEC.min_score


@pytest.mark.parametrize(("class_names", "expected"), [(["Wood"], 0.6), (["wood", "coal"], 0.3), ([], 0.3)])
def test_dataset_of_foreign_objects_is_evaluated_at_the_foreign_threshold(class_names, expected):
    assert SPEC.get_threshold(class_names) == expected
