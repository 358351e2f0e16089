"""Locates the header, the sieves and the result columns in a laboratory's table of a sieve analysis."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from coal_d2.belt.sizing.apertures import MESH_UNITS, find_unit, parse_aperture, parse_number
from coal_d2.belt.sizing.sieve_file import Row, Sheet, read_sheets
from coal_d2.utils.errors import CoalError

PAN = 0  # the aperture that represents the pan
MIN_SIEVE_COUNT = 3

_SIZE_HEADER = re.compile(r"size|aperture|opening|\bmm\b|sieve|screen|mesh|fraction|粒度|粒级|筛孔|孔径")
# A column has the first kind whose pattern matches its header.
_COLUMN_KINDS = {
    "ignored": re.compile(r"spec|limit|\bmin|\bmax|target|required|\bash\b|moist|sul[fp]|灰分"),
    "gross": re.compile(r"gross|(sieve|screen|tare|pan) ?(\+|&|and|with|plus)|(\+|&|with) ?(sieve|screen|tare)|毛重"),
    "tare": re.compile(
        r"\btare|empty|(mass|weight|wt\.?) of (the )?(sieve|screen)|(sieve|screen) (mass|weight|wt)|皮重"
    ),
    "passing": re.compile(r"pass|finer|undersize|通过|筛下"),
    "cumulative": re.compile(r"\bcum|accum|running|oversize|coarser|累计"),
    "retained": re.compile(r"retain|mass|weight|\bwt\b|\bnet\b|yield|筛余|质量|产率"),
}
_UNIT_CELL = re.compile(r"[(\[]?(|%|k?g|grams?|lbs?|mm|cm|[μu]m|microns?|in\.?|inch(es)?|mesh|no\.?|-)[)\]]?")
_SIEVE_CELL = re.compile(r"(no|mesh)?\W*\d")
_TOTAL_ROW = re.compile(r"(grand )?total|sum\b|合计|总计")
_PAN_CELL = re.compile(
    r"(pan|base|bottom|receiver|fines|底盘|筛底)\b.*|(<|≤|-|minus|under|below|passing) ?(no\.?|#)? ?[\d.,/⁄ ]+[^\d+]*"
)


@dataclass
class ResultColumn:
    """One column of results.

    Attributes:
        header: its header, in lower case.
        kind: "gross", "tare", "passing", "cumulative" or "retained".
        values: its numbers, by aperture in millimeters.
        total: its number in the row of totals, if there is one.
    """

    header: str
    kind: str
    values: dict[float, float]
    total: float | None = None


@dataclass(frozen=True)
class _Table:
    """A header, and the rows below it by their line number."""

    sheet: Sheet
    header: Row
    rows: dict[int, Row]

    def get_cell(self, line_number: int, column_index: int) -> str:
        row = self.rows[line_number]
        return row[column_index] if column_index < len(row) else ""

    def count_sieve_rows(self) -> int:
        """Return the number of rows with an aperture and a result, up to the next row that resembles a header."""
        size_indices = [index for index, header in enumerate(self.header) if _is_size_column(header)]
        value_indices = [index for index, header in enumerate(self.header) if _classify_column(header)]
        row_count = 0
        for line_number, row in self.rows.items():
            if _is_header(row):
                break
            has_aperture = any(_SIEVE_CELL.match(self.get_cell(line_number, index)) for index in size_indices)
            has_values = any(self.get_cell(line_number, index) for index in value_indices)
            row_count += has_aperture and has_values
        return row_count


def read_result_columns(path: Path) -> list[ResultColumn]:
    """Return the result columns of a CSV file or a workbook, from left to right."""
    table = _read_table(path)
    apertures = _parse_apertures(table)
    columns = []
    for column_index, header in enumerate(table.header):
        kind = _classify_column(header)
        if kind is not None and kind != "ignored":
            columns.append(_parse_column(table, column_index, kind, apertures))
    return columns


def _classify_column(header: str) -> str | None:
    for kind, pattern in _COLUMN_KINDS.items():
        if pattern.search(header):
            return kind
    return None


def _is_size_column(header: str) -> bool:
    return bool(_SIZE_HEADER.search(header)) and _classify_column(header) is None


def _is_header(row: Row) -> bool:
    has_result_column = any(_classify_column(cell) not in (None, "ignored") for cell in row)
    return has_result_column and any(map(_is_size_column, row))


def _read_table(path: Path) -> _Table:
    """Return the table under the first header that sieves follow. A title can have a header's words, but no sieves."""
    candidates = []
    for sheet in read_sheets(path):
        candidates += [_build_table(sheet, index) for index, row in enumerate(sheet.rows) if _is_header(row)]
    if not candidates:
        raise CoalError(
            f"{path}: no header with a size column and a passing or retained column; see docs/measurement.md"
        )
    tables = [table for table in candidates if table.count_sieve_rows() >= MIN_SIEVE_COUNT]
    sheet_names = list(dict.fromkeys(str(table.sheet.name) for table in tables))
    if len(sheet_names) > 1:
        raise CoalError(f"{path}: the sheets {', '.join(sheet_names)} each have an analysis; keep one sample in a file")
    return tables[0] if tables else max(candidates, key=_Table.count_sieve_rows)


def _build_table(sheet: Sheet, header_index: int) -> _Table:
    """Return the table whose header is that row of `sheet`. A row of units is merged into the header."""
    rows = sheet.rows
    header = rows[header_index]
    body_start = header_index + 1
    if body_start < len(rows) and _is_unit_row(header, rows[body_start]):
        units = rows[body_start][: len(header)]
        header = [f"{cell} ({unit})" if unit else cell for cell, unit in zip_longest(header, units, fillvalue="")]
        body_start += 1
    return _Table(sheet, header, dict(enumerate(rows[body_start:], start=body_start + 1)))


def _is_unit_row(header: Row, row: Row) -> bool:
    cells = [cell for name, cell in zip(header, row) if _is_size_column(name) or _classify_column(name)]
    return any(cells) and all(map(_UNIT_CELL.fullmatch, cells))


def _select_size_column(header: Row, size_indices: list[int]) -> int:
    """Prefer millimeters, then any other length, then the rightmost column: "Sieve no." can precede "Opening (mm)"."""

    def rank_column(column_index: int) -> tuple[bool, bool, int]:
        unit = find_unit(header[column_index])
        is_length = unit is not None and unit not in MESH_UNITS
        return unit == "mm", is_length, column_index

    return max(size_indices, key=rank_column)


def _parse_apertures(table: _Table) -> dict[int, float | None]:
    """Return the aperture in millimeters of each data row by line number: PAN for the pan, and None for totals."""
    size_indices = [index for index, header in enumerate(table.header) if _is_size_column(header)]
    value_indices = [index for index, header in enumerate(table.header) if _classify_column(header)]
    size_index = _select_size_column(table.header, size_indices)
    unit = find_unit(table.header[size_index])

    apertures: dict[int, float | None] = {}
    for line_number, row in table.rows.items():
        size_text = table.get_cell(line_number, size_index)
        if _TOTAL_ROW.match(size_text) or _TOTAL_ROW.match(" ".join(row).strip()):
            apertures[line_number] = None
            continue
        is_pan = any(_PAN_CELL.fullmatch(table.get_cell(line_number, index)) for index in size_indices)
        starts_with_number = size_text.lstrip("+.,")[:1].isdigit()
        has_values = any(table.get_cell(line_number, index) for index in value_indices)
        if not (is_pan or starts_with_number or has_values):
            continue
        location = table.sheet.format_location(line_number)
        if any(row[len(table.header) :]):
            raise CoalError(f"{location}: more cells than the header has; with decimal commas, separate cells by ';'")
        aperture = PAN if is_pan else parse_aperture(size_text, unit, location)
        if aperture in apertures.values():
            raise CoalError(f"{location}: duplicate row for the size {size_text}; keep one sample in a file")
        apertures[line_number] = aperture

    if unit is None and _has_ambiguous_sizes(table, size_index, apertures):
        raise CoalError(
            f"{table.sheet.path}: its sizes may be mesh numbers or lengths; write 'mesh' or the unit in the header"
        )
    return apertures


def _has_ambiguous_sizes(table: _Table, size_index: int, apertures: dict[int, float | None]) -> bool:
    """Return whether the sizes in a column whose header has no unit could be mesh numbers."""
    sieve_cells = [table.get_cell(line_number, size_index) for line_number, size in apertures.items() if size]
    unitless_flags = [cell.replace(".", "").isdigit() for cell in sieve_cells]
    if not any(unitless_flags):
        return False
    if not all(unitless_flags):
        return True
    # The pan follows the finest sieve. If it follows the largest number, that number is a mesh and not a length.
    sizes = [size for size in apertures.values() if size is not None]
    return sizes[-1] == PAN and sizes[-2] == max(sizes) > sizes[0]


def _parse_column(table: _Table, column_index: int, kind: str, apertures: dict[int, float | None]) -> ResultColumn:
    column = ResultColumn(table.header[column_index], kind, {})
    for line_number, aperture in apertures.items():
        text = table.get_cell(line_number, column_index)
        location = table.sheet.format_location(line_number)
        is_blank = not text.strip("-")
        if aperture is None:
            column.total = parse_number(text, location) if text[:1].isdigit() else None
        elif aperture != PAN or not is_blank:
            column.values[aperture] = parse_number(text, location)
        elif kind in ("tare", "gross", "retained"):
            column.values[PAN] = 0
    return column
