"""Parsers for the cells of a sieve analysis: numbers, and apertures such as 12.5, 1 1/2 in., No. 4 or -50+25.

The parsers of cells expect the result of `normalize_cell`.
"""

import re
import unicodedata

from coal_d2.utils.errors import CoalError

MESH_UNITS = ("mesh", "tyler")
_UNIT_PATTERNS = {
    "mm": r"(?<![a-z])mm\b|millimet|毫米",
    "um": r"(?<![a-z])[μu]m\b|micro",
    "cm": r"(?<![a-z])cm\b",
    "inch": r"(?<![a-z])(inch(es)?\b|in\b\.?(?! ?[a-z]))|[\"”]|''|′′",
    "tyler": r"tyler",
    "mesh": r"mesh|\bno\b\.?|\bnos\b|number|#|目",
}
_ANY_UNIT = re.compile("|".join(_UNIT_PATTERNS.values()))
_MM_PER_UNIT = {None: 1.0, "mm": 1.0, "um": 0.001, "cm": 10.0, "inch": 25.4}

# The apertures of the numbered sieves of ASTM E11, and their numbers in that standard and in the Tyler series.
_MESH_APERTURES_MM = (
    *(5.6, 4.75, 4, 3.35, 2.8, 2.36, 2, 1.7, 1.4, 1.18, 1, 0.85, 0.71, 0.6, 0.5),
    *(0.425, 0.355, 0.3, 0.25, 0.212, 0.18, 0.15, 0.125, 0.106, 0.09, 0.075, 0.063, 0.053, 0.045, 0.038),
)
_MESH_NUMBERS = {
    "mesh": "3.5 4 5 6 7 8 10 12 14 16 18 20 25 30 35 40 45 50 60 70 80 100 120 140 170 200 230 270 325 400",
    "tyler": "3.5 4 5 6 7 8 9 10 12 14 16 20 24 28 32 35 42 48 60 65 80 100 115 150 170 200 250 270 325 400",
}

_MAX_NUMBER = 1e12
_NUMBER = re.compile(r"\+?(?P<digits>\d+[.,]?\d*(?:e[+-]?\d+)?|[.,]\d+)\s*(?:%|k?g)?")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_FRACTION = re.compile(r"(?:(?P<integer>\d+)[\s-]+)?(?P<numerator>\d+)\s*[/⁄]\s*(?P<denominator>2|4|8|16|32)")
_BEFORE_VULGAR_FRACTION = re.compile("(?=[¼-¾⅛-⅞])")
_RANGE = re.compile(r"-?\s*([\d.,]+)\s*(?:[-–~+x×]|to)\s*\+?([\d.,]+)")
_TWO_NOTATIONS = re.compile(r"(?P<primary>.+?)\s*\((?P<alternative>.+)\)")  # 12.5 mm (1/2 in.), or No. 4 (4.75 mm)


def find_unit(text: str) -> str | None:
    """Return the unit that `text` names ("mm", "um", "cm", "inch", "tyler" or "mesh"), or None."""
    for unit, pattern in _UNIT_PATTERNS.items():
        if re.search(pattern, text):
            return unit
    return None


def parse_number(text: str, location: str) -> float:
    """Parse a non-negative number with a decimal point or comma. `location` is the prefix of error messages."""
    match = _NUMBER.fullmatch(text)
    syntax_error = CoalError(f"{location}: '{text}' is not a plain number; write it like 12.5")
    if match is None:
        raise syntax_error
    value = float(match["digits"].replace(",", "."))
    if value > _MAX_NUMBER:
        raise syntax_error
    if _AMBIGUOUS_COMMA.fullmatch(match["digits"]):
        raise CoalError(f"{location}: the comma in '{text}' could mark thousands or decimals; write it without one")
    return value


def parse_aperture(text: str, column_unit: str | None, location: str) -> float:
    """Return a sieve's aperture in millimeters. For a size range, that is the lower limit, which retains the range.

    Args:
        text: the cell. A unit in it overrides `column_unit`.
        column_unit: the unit in the column's header, as `find_unit` returns it.
        location: the prefix of error messages.
    """
    if notations := _TWO_NOTATIONS.fullmatch(text):
        is_alternative_metric = find_unit(notations["alternative"]) in ("mm", "um")
        text = notations["alternative"] if is_alternative_metric else notations["primary"]
    cell_unit = find_unit(text)
    unit = cell_unit or column_unit
    if cell_unit == "mesh" and column_unit == "tyler":
        unit = "tyler"
    value_text = _ANY_UNIT.sub("", text).strip(" >+")

    if fraction := _FRACTION.fullmatch(value_text):
        value = int(fraction["integer"] or 0) + int(fraction["numerator"]) / int(fraction["denominator"])
        fraction_unit = cell_unit if cell_unit in ("mm", "cm") else "inch"
        return value * _MM_PER_UNIT[fraction_unit]

    size_range = _RANGE.fullmatch(value_text)
    tokens = size_range.groups() if size_range else (value_text,)
    values = [parse_number(token, location) for token in tokens]
    if unit not in MESH_UNITS:
        return min(values) * _MM_PER_UNIT[unit]

    mesh_numbers = map(float, _MESH_NUMBERS[unit].split())
    apertures = dict(zip(mesh_numbers, _MESH_APERTURES_MM, strict=True))
    finest_mesh = max(values)
    if finest_mesh not in apertures:
        raise CoalError(f"{location}: '{text}' is not a standard mesh number; add a column of apertures in mm")
    return apertures[finest_mesh]


def parse_sieve(text: str, location: str) -> float:
    """Return the aperture in millimeters of one sieve that is written with its unit, such as 1/2in, 25mm or #4.

    Args:
        text: in any letter case. A fraction is in inches.
        location: the prefix of error messages.
    """
    text = normalize_cell(text)
    if find_unit(text) is None and not _FRACTION.fullmatch(text):
        raise CoalError(f"{location}: '{text}' has no unit; write the unit after every size, such as 1/2in,1in,50mm")
    return parse_aperture(text, None, location)


def normalize_cell(text: str) -> str:
    """Return a cell in the form that the parsers expect."""
    # NFKC expands "½" to "1⁄2", so "1½" needs a space to stay a mixed number.
    text = _BEFORE_VULGAR_FRACTION.sub(" ", text)
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("_", " ").split())
