"""Aggregates the reports of several runs into one table, in Markdown, CSV and LaTeX."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from coal_d2.evaluation.evaluate import Report
from coal_d2.io.files import write_bytes
from coal_d2.visualization.spreadsheet import write_csv
from coal_d2.workflows.compare.paper_tables import Column

TABLE_FILES = ("table.md", "table.csv", "table.tex", "seeds.csv")
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"([\\|<\[*`])")

# The reports of one row, indexed by fold and then by seed. Without cross-validation there is one fold.
type RowReports = Sequence[Sequence[Report]]


class _Statistics(NamedTuple):
    mean: float | None
    deviation: float | None


def write_table(directory: Path, rows: Mapping[str, RowReports], columns: Sequence[Column]) -> str:
    """Write the files in TABLE_FILES, and return the Markdown.

    Each cell has the mean and the sample standard deviation over seeds. With several folds, the seeds of each fold are
    averaged first, and the statistics are over folds.
    """
    has_folds = any(len(row_reports) > 1 for row_reports in rows.values())
    row_header = ["Model", "Folds", "Seeds"] if has_folds else ["Model", "Seeds"]
    csv_rows = []
    text_rows = []
    for title, row_reports in rows.items():
        seed_count = len(row_reports[0])
        run_counts = [len(row_reports), seed_count] if has_folds else [seed_count]
        cells = [_compute_statistics(row_reports, column) for column in columns]
        csv_rows.append([title, *run_counts, *(value for cell in cells for value in cell)])
        text_rows.append([title, *map(str, run_counts), *map(_format_cell, cells)])

    csv_titles = [title for column in columns for title in (column.title, f"{column.title} sd")]
    write_csv(directory / "table.csv", [*row_header, *csv_titles], csv_rows)
    _write_run_metrics(directory / "seeds.csv", rows, columns, has_folds)

    header = [*row_header, *(column.title for column in columns)]
    latex = tabulate(text_rows, header, "latex_booktabs", disable_numparse=True)
    write_bytes(directory / "table.tex", latex.replace("±", r"$\pm$").encode())
    escaped_rows = [[_MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\1", title), *texts] for title, *texts in text_rows]
    markdown = tabulate(escaped_rows, header, "github", disable_numparse=True)
    write_bytes(directory / "table.md", markdown.encode() + b"\n")
    return markdown


def _write_run_metrics(path: Path, rows: Mapping[str, RowReports], columns: Sequence[Column], has_folds: bool) -> None:
    csv_rows = []
    for title, row_reports in rows.items():
        for fold_index, fold_reports in enumerate(row_reports):
            for seed, report in enumerate(fold_reports):
                run_key = [fold_index, seed] if has_folds else [seed]
                csv_rows.append([title, *run_key, *(_get_value(report, column) for column in columns)])
    run_header = ["Fold", "Seed"] if has_folds else ["Seed"]
    write_csv(path, ["Model", *run_header, *(column.title for column in columns)], csv_rows)


def _get_value(report: Report, column: Column) -> float | None:
    value = report.get(column.section, {}).get(column.metric)
    return None if value is None else value * column.scale


def _compute_statistics(row_reports: RowReports, column: Column) -> _Statistics:
    fold_values = []
    for fold_reports in row_reports:
        seed_values = [_get_value(report, column) for report in fold_reports]
        fold_values.append([value for value in seed_values if value is not None])
    if len(fold_values) == 1:
        values = fold_values[0]
    else:
        values = [float(np.mean(defined_values)) for defined_values in fold_values if defined_values]
    if not values:
        return _Statistics(None, None)
    deviation = float(np.std(values, ddof=1)) if column.has_deviation and len(values) > 1 else None
    return _Statistics(float(np.mean(values)), deviation)


def _format_cell(cell: _Statistics) -> str:
    if cell.mean is None:
        return "n/a"
    decimals = 2 if cell.mean < 10 else 1
    text = f"{cell.mean:.{decimals}f}"
    return text if cell.deviation is None else f"{text} ± {cell.deviation:.1f}"
