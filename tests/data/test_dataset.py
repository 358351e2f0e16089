import pytest

from coal_d2.data.dataset import Problem, Problems
from coal_d2.utils.errors import CoalError


def test_problem_has_the_released_json_keys():
    expected = {"severity": "error", "where": "a.json", "message": "is damaged"}
    assert Problem("error", "a.json", "is damaged").to_dict() == expected


def test_exception_is_split_into_location_and_message():
    problems = Problems()
    problems.add_exception(CoalError("a.json: not valid JSON: line 3"))
    assert problems == [Problem("error", "a.json", "not valid JSON: line 3")]


def test_report_raises_the_first_error_and_counts_the_others():
    problems = Problems()
    problems.add_warning("a.png", "has no labels")
    problems.add_error("b.png", "is damaged")
    problems.add_error("c.png", "is damaged")
    with pytest.raises(CoalError, match=r"^b\.png: is damaged \(and 1 more"):
        problems.report()
