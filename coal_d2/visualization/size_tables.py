"""The tables of `measure`, which are stored in lumps.csv, images.csv and the workbook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.comparison import ComparedSample
from coal_d2.belt.sizing.summary import (
    build_percentile_fields,
    summarize_classes,
    summarize_coverage,
    summarize_percentiles,
)

type Table = dict[str, list[Any]]  # the columns by name

_NESTED_SUMMARY_KEYS = ("gangue_percent", "rosin_rammler", "swebrec", "window", "oversize")


@dataclass(frozen=True)
class SourceResult:
    """The result of one image or video.

    Attributes:
        image_size: (height, width), or None if it could not be read.
        batch: its own measurements, or None if it is excluded.
        first_lump_id: the id of the first lump of `batch`.
        error_message: the reason why it is excluded, or why only a part of a video is measured.
    """

    source: str
    image_size: tuple[int, int] | None = None
    batch: Batch | None = None
    first_lump_id: int = 1
    error_message: str | None = None


def build_lump_table(batch: Batch) -> Table:
    """Return a row for every lump, including the truncated ones. The ids count from 1."""
    unit = batch.calibration.unit
    mass_model = batch.mass_model
    lumps = batch.lumps
    shapes = [lump.shape for lump in lumps]
    masses: list[float | None] = [None] * len(lumps)
    if unit == "mm":
        masses = [mass_model.compute_grams(lump.shape, lump.class_name) for lump in lumps]
    return {
        "id": list(range(1, len(lumps) + 1)),
        "source": [lump.source for lump in lumps],
        "class": [lump.class_name for lump in lumps],
        "score": [lump.score for lump in lumps],
        f"x_{unit}": [shape.x for shape in shapes],
        f"y_{unit}": [shape.y for shape in shapes],
        f"area_{unit}2": [shape.area for shape in shapes],
        f"feret_min_{unit}": [shape.feret_min for shape in shapes],
        f"feret_max_{unit}": [shape.feret_max for shape in shapes],
        f"equivalent_diameter_{unit}": [shape.equivalent_diameter for shape in shapes],
        f"sieve_size_{unit}": [batch.correction(shape.feret_min) for shape in shapes],
        "elongation": [shape.elongation for shape in shapes],
        "solidity": [shape.solidity for shape in shapes],
        f"volume_{unit}3": [mass_model.compute_volume(shape) for shape in shapes],
        "mass_g": masses,
        "cut_by_border": [not lump.weight for lump in lumps],
        "weight": [lump.weight for lump in lumps],
        "time_s": [lump.time for lump in lumps],
    }


def build_image_table(sources: Sequence[SourceResult], unit: str, percentiles: Sequence[float]) -> Table:
    """Return a row for every image and video, with the results that it would give if it were measured alone.

    Args:
        sources: the inputs, including the excluded ones.
        unit: the belt unit.
        percentiles: the D values, in percent.
    """
    column_names = [
        *("source", "measured", "width_px", "height_px", "frames", "count", "count_whole", "first_id", "last_id"),
        *build_percentile_fields(None, 0, 0, unit, percentiles),
        *("load_area_percent", "fines_area_percent", "gangue_percent", "foreign", "error"),
    ]
    rows = [_summarize_source(source, percentiles) for source in sources]
    return {name: [row.get(name) for row in rows] for name in column_names}


def build_summary_tables(
    summary: Mapping[str, Any],
    description: Mapping[str, str],
    sieve_names: Mapping[float, str],
    compared_samples: Sequence[ComparedSample],
) -> dict[str, Table]:
    """Return the workbook's tables of pooled results, by the name of the sheet. Some may be empty.

    Args:
        summary: the content of summary.json.
        description: the date, source, scale and density, by their label.
        sieve_names: the text of each sieve that was given with a unit, by its aperture.
        compared_samples: the rows of the comparison.
    """
    unit = summary["unit"]
    passing_rows = []
    for row in summary.get("passing_at_sieves", []):
        name_cell = {"sieve": sieve_names.get(row["size"])} if sieve_names else {}
        percentages = {f"passing_{key}": value for key, value in row.items() if key != "size"}
        passing_rows.append(name_cell | {f"size_{unit}": row["size"]} | percentages)
    class_rows = []
    for name, percentages in summary["class_percent"].items():
        class_rows.append({"class": name} | {f"{basis}_percent": value for basis, value in percentages.items()})
    comparison_rows = []
    for sample in compared_samples:
        row = {"sample": sample.name, "count": sample.lump_count, "gangue_percent": sample.gangue_percent}
        comparison_rows.append(row | sample.percentile_fields)
    entries = [*description.items(), *_flatten_summary(summary)]
    return {
        "Summary": _convert_to_columns([{"quantity": name, "value": value} for name, value in entries]),
        "Passing": _convert_to_columns(passing_rows),
        "Size classes": _convert_to_columns(summary.get("size_classes", [])),
        "Classes": _convert_to_columns(class_rows),
        "Comparison": _convert_to_columns(comparison_rows),
        "Foreign objects": _convert_to_columns(summary["foreign_objects"]),
    }


def _summarize_source(result: SourceResult, percentiles: Sequence[float]) -> dict[str, Any]:
    batch = result.batch
    row: dict[str, Any] = {"source": result.source, "measured": batch is not None, "error": result.error_message}
    if result.image_size is not None:
        row["height_px"], row["width_px"] = result.image_size
    if batch is None:
        return row
    row["frames"] = batch.frame_count
    row["count"] = len(batch.lumps)
    row["count_whole"] = len(batch.complete_lumps)
    row["foreign"] = len(batch.foreign_objects)
    if batch.lumps:
        row["first_id"] = result.first_lump_id
        row["last_id"] = result.first_lump_id + len(batch.lumps) - 1
    if gangue_percent := summarize_classes(batch)["gangue_percent"]:
        row["gangue_percent"] = gangue_percent["mass"]
    return row | summarize_percentiles(batch, percentiles) | summarize_coverage(batch)


def _flatten_summary(summary: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the scalars of summary.json, its intervals and its warnings, each with a name."""
    entries = [(key, value) for key, value in summary.items() if isinstance(value, str | int | float)]
    for key in _NESTED_SUMMARY_KEYS:
        entries += [(f"{key}_{name}", value) for name, value in (summary.get(key) or {}).items()]
    intervals = summary.get("intervals_95", {}) | {"gangue": summary["gangue_interval_95"]}
    for name, interval in intervals.items():
        if interval is not None:
            entries += zip((f"{name}_interval_95_lower", f"{name}_interval_95_upper"), interval)
    return entries + [("warning", warning) for warning in summary["warnings"]]


def _convert_to_columns(rows: Sequence[Mapping[str, Any]]) -> Table:
    return {name: [row[name] for row in rows] for name in rows[0]} if rows else {}
