"""Parsers for the text of option values."""

import math
import re

from coal_d2.utils.errors import CoalError


def parse_numbers(text: str, option_name: str, separators: str = ",", count: int | None = None) -> list[float]:
    """Parse a list of finite numbers above 0, such as 6,13,25 or 9x6.

    Args:
        text: the option's value.
        option_name: the flag, for the error message.
        separators: the characters that separate the numbers, in addition to whitespace.
        count: the required number of values, or None for any.
    """
    spaced_text = text
    for separator in separators:
        spaced_text = spaced_text.replace(separator, " ")
    try:
        values = [float(token) for token in spaced_text.split()]
    except ValueError:
        values = []
    has_valid_count = len(values) > 0 if count is None else len(values) == count
    if not has_valid_count or not all(0 < value < math.inf for value in values):
        quantity = count or "one or more"
        raise CoalError(f"{option_name} {text}: expected {quantity} numbers above 0, separated by '{separators[0]}'")
    return values


def parse_sieves(text: str) -> list[float] | list[str]:
    """Parse `--sieves` as plain numbers or, if it has units or fractions, split it into the text of each sieve."""
    if re.fullmatch(r"[\d\s.,e+-]*", text, re.ASCII):
        return parse_numbers(text, "--sieves")
    return [entry.strip() for entry in text.split(",") if entry.strip()]
