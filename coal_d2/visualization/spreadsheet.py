"""CSV files and workbooks that a spreadsheet application opens safely."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from coal_d2.io.files import write_bytes

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_CONTROL_PREFIXES = ("\t", "\r")
_MIN_COLUMN_WIDTH = 10  # characters
_MAX_COLUMN_WIDTH = 60


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Return the content of a CSV file. Floats have six significant digits, and no text can be run as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_format_cell, header))
    for row in rows:
        writer.writerow(map(_format_cell, row))
    text = buffer.getvalue()
    encoding = "ascii" if text.isascii() else "utf-8-sig"  # Excel detects UTF-8 only by its byte order mark
    return text.encode(encoding, "backslashreplace")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write the result of `encode_csv` atomically."""
    write_bytes(path, encode_csv(header, rows))


def write_workbook(path: Path, sheets: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
    """Write an .xlsx file atomically. Text is stored as text, and never as a formula or a link.

    Args:
        path: the file.
        sheets: the columns by the name of the sheet, and then by their header. None is an empty cell.
    """
    import xlsxwriter  # slow to import

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        bold = workbook.add_format({"bold": True})
        for sheet_name, columns in sheets.items():
            sheet = workbook.add_worksheet(sheet_name)
            sheet.freeze_panes(1, 0)
            sheet.add_write_handler(str, _write_text_cell)
            sheet.add_write_handler(float, _write_float_cell)
            for column_index, (header, values) in enumerate(columns.items()):
                text_length = max(len(value) for value in (header, *values) if isinstance(value, str))
                width = min(max(text_length + 2, _MIN_COLUMN_WIDTH), _MAX_COLUMN_WIDTH)
                sheet.set_column(column_index, column_index, width)
                sheet.write(0, column_index, header, bold)
                sheet.write_column(1, column_index, values)
    write_bytes(path, buffer.getvalue())


def _write_text_cell(sheet: Any, row: int, column: int, text: str, cell_format: Any = None) -> int:
    text = text.encode(errors="backslashreplace").decode()  # a file name may not be valid UTF-8
    return sheet.write_string(row, column, text, cell_format)


def _write_float_cell(sheet: Any, row: int, column: int, value: float, cell_format: Any = None) -> int:
    return sheet.write_number(row, column, float(_format_cell(value)), cell_format)


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(_CONTROL_PREFIXES)):
        return f"'{value}"
    return value
