import pytest

from coal_d2.belt.sizing.composition import compute_class_percentages, get_gangue_percentage


def test_class_percentages_are_normalized_and_sorted_by_name():
    percentages = compute_class_percentages({"gangue": 1, "coal": 3})
    assert list(percentages.items()) == [("coal", 75), ("gangue", 25)]


def test_class_percentages_are_empty_for_a_total_of_zero():
    assert compute_class_percentages({"coal": 0}) == {}


@pytest.mark.parametrize(
    ("percentages", "expected"),
    [
        ({"coal": 70, "Gangue": 30}, 30),
        ({"Coal": 100}, 0),
        ({"lump": 100}, None),
        ({"coal": 70, "shale": 30}, None),
        ({}, None),
    ],
)
def test_gangue_percentage_is_defined_only_if_the_classes_imply_it(percentages, expected):
    assert get_gangue_percentage(percentages) == expected


def test_gangue_percentage_sums_its_names():
    assert get_gangue_percentage({"煤": 60, "矸石": 30, "gangue": 10}) == 40


@pytest.mark.parametrize(("percentages", "expected"), [({"ore": 70, "Shale": 30}, 30), ({"ore": 100}, 0), ({}, None)])
def test_gangue_percentage_of_an_explicit_class(percentages, expected):
    assert get_gangue_percentage(percentages, ["shale"]) == expected
