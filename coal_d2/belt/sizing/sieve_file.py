"""Reads a laboratory's CSV file or workbook as rows of normalized text."""

import csv
import io
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coal_d2.belt.sizing.apertures import normalize_cell
from coal_d2.io.files import read_text
from coal_d2.utils.errors import CoalError

_DELIMITERS = ";\t,"
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".pdf")
_MAX_WORKBOOK_COLUMNS = 256  # formatting alone can extend a sheet to the last row and column
_MAX_WORKBOOK_ROWS = 2000

type Row = list[str]


@dataclass(frozen=True)
class Sheet:
    """The cells of one worksheet, or of a CSV file that is split at one delimiter.

    Attributes:
        name: the worksheet's name, or None for a CSV file.
    """

    path: Path
    name: str | None
    rows: list[Row]

    def format_location(self, line_number: int) -> str:
        """Return the prefix of an error message about a row."""
        if self.name is None:
            return f"{self.path}, line {line_number}"
        return f"{self.path}, sheet {self.name}, row {line_number}"


def read_sheets(path: Path) -> list[Sheet]:
    """Return each visible sheet of a workbook, or a CSV file once for each delimiter that it may have."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise CoalError(f"{path}: the format {path.suffix} is not supported; save it as .xlsx or CSV")
    if path.suffix.lower() == ".xlsx" or zipfile.is_zipfile(path):
        return _read_workbook(path)
    text = read_text(path)
    sheets = []
    for delimiter in _DELIMITERS:
        try:
            rows = list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter))
        except csv.Error as error:
            raise CoalError(f"{path}: not a CSV file ({error}); save it as .xlsx or CSV") from None
        sheets.append(Sheet(path, None, [list(map(normalize_cell, row)) for row in rows]))
    return sheets


def _read_workbook(path: Path) -> list[Sheet]:
    import openpyxl  # slow to import

    content = io.BytesIO(path.read_bytes())  # openpyxl rejects a path with another suffix
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            workbook = openpyxl.load_workbook(content, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError):
        raise CoalError(f"{path}: not a readable workbook; save it again as .xlsx, without a password") from None
    sheets = []
    for worksheet in workbook.worksheets:
        if worksheet.sheet_state == "visible":
            row_count = min(worksheet.max_row, _MAX_WORKBOOK_ROWS)
            column_count = min(worksheet.max_column, _MAX_WORKBOOK_COLUMNS)
            rows = worksheet.iter_rows(max_row=row_count, max_col=column_count)
            sheets.append(Sheet(path, worksheet.title, [list(map(_format_cell, row)) for row in rows]))
    return sheets


def _format_cell(cell: Any) -> str:
    if cell.value is None:
        return ""
    # A cell that is displayed as 40% holds 0.4. A quoted or escaped percent sign is only a suffix.
    number_format = cell.number_format.replace('"%"', "").replace("\\%", "")
    if cell.data_type == "n" and "%" in number_format:
        return f"{100 * cell.value:.12g}%"
    return normalize_cell(str(cell.value))
