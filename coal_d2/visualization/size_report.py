"""The size report, which is one self-contained HTML file, and its plots."""

import heapq
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from coal_d2 import __version__
from coal_d2.belt.calibration_resolution import format_image_size
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.comparison import ComparedSample
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.sizing.sieve import SieveAnalysis
from coal_d2.belt.sizing.summary import format_percentile
from coal_d2.visualization.html import render_template, to_data_url
from coal_d2.visualization.plots import Plot, plot_passing_curves, plot_size_histogram
from coal_d2.visualization.size_overlays import OverlayGallery
from coal_d2.visualization.size_tables import SourceResult, Table
from coal_d2.visualization.trend import plot_trend

_MAX_TREND_PLOTS = 4
_MIN_TREND_PERIODS = 3
_MAX_LISTED_INPUTS = 5
_LARGEST_LUMP_COUNT = 10


@dataclass(frozen=True)
class RunMetadata:
    """What a report states about its run, besides the measurements.

    Attributes:
        start_time: with its time zone.
        inputs: the paths that the user gave.
        mask_source: the origin of the masks, such as "labels" or "model rt".
        camera_file: the path of the camera file, if there is one.
        percentiles: the D values to show, in percent.
        sieve_names: the text of each sieve that was given with a unit, by its aperture in millimeters.
    """

    start_time: datetime
    inputs: Sequence[str]
    mask_source: str
    camera_file: str | None
    percentiles: Sequence[float]
    sieve_names: Mapping[float, str]


def describe_run(batch: Batch, sources: Sequence[SourceResult], metadata: RunMetadata) -> dict[str, str]:
    """Return the date, source, scale and density of a run as text, by their label."""
    inputs = ", ".join(metadata.inputs[:_MAX_LISTED_INPUTS])
    if len(metadata.inputs) > _MAX_LISTED_INPUTS:
        inputs += f" and {len(metadata.inputs) - _MAX_LISTED_INPUTS} more"
    description = {
        "Date": metadata.start_time.strftime("%Y-%m-%d %H:%M UTC%:z"),
        "Source": inputs,
        "Scale": _describe_scale(batch, sources, metadata.camera_file),
    }
    if batch.lumps:
        description["Density"] = _describe_densities(batch)
    if batch.correction != Correction():
        description["Sieve correction"] = f"{batch.correction.factor:.3f} × size ^ {batch.correction.exponent:.3f}"
    description["Segmentation"] = f"{metadata.mask_source}, coal-d2 {__version__}"
    return description


def plot_size_distribution(
    batch: Batch,
    summary: Mapping[str, Any],
    sieve_analysis: SieveAnalysis | None = None,
    fitted_correction: Correction | None = None,
) -> dict[str, Plot]:
    """Return the plots "passing" and "histogram", or an empty dict if there is no complete lump.

    Args:
        batch: the measurements.
        summary: the result of `summarize` for them.
        sieve_analysis: a laboratory's curve, to plot with the camera's.
        fitted_correction: the correction that was fitted to `sieve_analysis`.
    """
    curves = batch.compute_curves()
    if not curves:
        return {}
    corrected_curve = None
    if fitted_correction is not None:
        corrected_curve = batch.compute_curves(corrected=False)["mass"].map_sizes(fitted_correction)
    return {
        "passing": plot_passing_curves(summary, sieve_analysis, corrected_curve),
        "histogram": plot_size_histogram(curves["mass"], batch.calibration.unit),
    }


def plot_video_trends(trends: Mapping[str, Mapping[int, IntervalStatistics]], batch: Batch) -> dict[str, Plot]:
    """Return a plot for each of the first few videos that are long enough, by the name of the video.

    Args:
        trends: the statistics of each period, by video and then by start time in seconds.
        batch: gives the unit and the gangue classes.
    """
    unit = batch.calibration.unit
    plots: dict[str, Plot] = {}
    for source, periods in trends.items():
        if len(periods) >= _MIN_TREND_PERIODS and len(plots) < _MAX_TREND_PLOTS:
            plots[source] = plot_trend(list(periods), list(periods.values()), "Time (s)", unit, batch.gangue_classes)
    return plots


def render_size_report(
    batch: Batch,
    summary: Mapping[str, Any],
    *,
    metadata: RunMetadata,
    description: Mapping[str, str],
    image_table: Table,
    compared_samples: Sequence[ComparedSample],
    plots: Mapping[str, Plot],
    trend_plots: Mapping[str, Plot],
    gallery: OverlayGallery,
) -> bytes:
    """Return the content of report.html.

    Args:
        batch: the measurements.
        summary: the content of summary.json.
        metadata: gives the percentiles and the names of the sieves.
        description: the result of `describe_run`.
        image_table: the columns of images.csv.
        compared_samples: the rows of the comparison, which may be none.
        plots: the result of `plot_size_distribution`, and optionally "comparison".
        trend_plots: the result of `plot_video_trends`.
        gallery: the overlays.
    """
    return render_template(
        "report.html.jinja",
        summary=summary,
        unit=batch.calibration.unit,
        batch=batch,
        description=description,
        percentile_names=list(map(format_percentile, metadata.percentiles)),
        sieve_names=metadata.sieve_names,
        images=[dict(zip(image_table, row)) for row in zip(*image_table.values())],
        source_prefix=_find_common_directory(image_table["source"]),
        largest_lumps=heapq.nlargest(
            _LARGEST_LUMP_COUNT, enumerate(batch.lumps, 1), key=lambda entry: entry[1].shape.feret_min
        ),
        compared_samples=compared_samples,
        plots=plots,
        trend_plots=trend_plots,
        gallery=gallery,
        to_data_url=to_data_url,
    )


def _find_common_directory(paths: Sequence[str]) -> str:
    """Return the directory that contains all of `paths`, with a trailing separator, or "" if there is none."""
    try:
        return os.path.join(os.path.commonpath(list(map(os.path.dirname, paths))), "")
    except ValueError:  # absolute and relative paths, or several drives
        return ""


def _describe_scale(batch: Batch, sources: Sequence[SourceResult], camera_file: str | None) -> str:
    calibration = batch.calibration
    if calibration.unit != "mm":
        return "none; sizes are in pixels"
    image_sizes = {source.image_size for source in sources if source.batch is not None and source.image_size}
    image_size = calibration.image_size or min(image_sizes, default=(1, 1))
    text = f"{calibration.compute_center_scale(image_size):.4g} mm per pixel"
    if len(image_sizes) == 1:
        text += f" at {format_image_size(image_size)}"
    return text if camera_file is None else f"{text} (image center), from {camera_file}"


def _describe_densities(batch: Batch) -> str:
    entries = []
    for name in sorted({lump.class_name for lump in batch.lumps}):
        suffix = "" if batch.mass_model.has_density(name) else " (assumed)"
        entries.append(f"{name} {batch.mass_model.get_density(name):g} t/m³{suffix}")
    return ", ".join(entries)
