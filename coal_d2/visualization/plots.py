"""Plots, rendered as PNG files in memory. They use no global pyplot state."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from coal_d2.belt.sizing.comparison import ComparedSample
from coal_d2.belt.sizing.curves import PassingCurve, evaluate_rosin_rammler, evaluate_swebrec
from coal_d2.belt.sizing.sieve import SieveAnalysis
from coal_d2.structures.fonts import find_font_file
from coal_d2.visualization.html import format_number

# From the Okabe-Ito palette.
_BLUE = "#0072b2"
_SKY_BLUE = "#56b4e9"
_GRAY = "#999999"
_VERMILION = "#d55e00"
_GREEN = "#009e73"
_PURPLE = "#cc79a7"
_ORANGE = "#e69f00"

_BASIS_STYLES = {
    "mass": {"color": _BLUE, "linewidth": 2.5},
    "area": {"color": _SKY_BLUE, "linewidth": 1.2},
    "count": {"color": _GRAY, "linewidth": 1.2},
}
_LEGEND_STYLE = {"frameon": False, "fontsize": 9}
_SAMPLE_COLORS = (_BLUE, _VERMILION, _GREEN, _PURPLE, _ORANGE, _SKY_BLUE, _GRAY)
_SAMPLE_LINE_STYLES = ("-", "--", "-.", ":")  # they tell the curves apart in a grayscale print
_MARKED_PERCENTILES = (50, 80)
_MAX_SIZE_RATIO_FOR_DENSE_TICKS = 100
_HISTOGRAM_BIN_COUNT = 20
_MAX_POINTS_WITH_MARKERS = 14


class Plot(bytes):
    """The content of a PNG file. A Jupyter notebook displays it as an image, and `Path.write_bytes` saves it."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"<Plot: PNG, {len(self)} bytes>"


def plot_passing_curves(
    summary: Mapping[str, Any],
    sieve_analysis: SieveAnalysis | None = None,
    corrected_curve: PassingCurve | None = None,
    target: Sequence[tuple[float, float, float]] = (),
) -> Plot:
    """Plot the passing percentage over size, on a logarithmic axis.

    Args:
        summary: has the keys `unit` and `passing` of summary.json, and optionally the fits, D50 and D80.
        sieve_analysis: a laboratory's curve.
        corrected_curve: the camera's curve by mass, with the correction that was fitted to `sieve_analysis`.
        target: the specified envelope, as (size, minimum percentage, maximum percentage) in ascending order.
    """
    passing = summary["passing"]
    sizes = np.array(passing["size"])
    axes = _create_axes(f"Sieve size ({summary['unit']})", "Passing (%)")
    for basis, style in _BASIS_STYLES.items():
        if basis in passing:
            axes.plot(sizes, passing[basis], label=f"By {basis}", **style)
    if fit := summary.get("rosin_rammler"):
        fractions = evaluate_rosin_rammler(sizes, fit["xc"], fit["n"])
        axes.plot(sizes, 100 * fractions, "--", color=_VERMILION, label="Rosin-Rammler fit")
    if fit := summary.get("swebrec"):
        fractions = evaluate_swebrec(sizes, fit["xmax"], fit["x50"], fit["b"])
        axes.plot(sizes, 100 * fractions, ":", color=_GREEN, label="Swebrec fit")
    if target:
        target_sizes, lower_limits, upper_limits = zip(*target)
        axes.fill_between(target_sizes, lower_limits, upper_limits, color=_GREEN, alpha=0.2, label="Target")
    if sieve_analysis is not None:
        axes.plot(sieve_analysis.sizes, 100 * sieve_analysis.passing, "ko-", linewidth=1, label="Laboratory sieves")
    if corrected_curve is not None:
        fractions = np.linspace(corrected_curve.unresolved_fraction, 1, num=101)
        axes.plot(
            corrected_curve.compute_quantile(fractions), 100 * fractions, color=_PURPLE, label="By mass, corrected"
        )
    _set_passing_scales(axes)
    _mark_percentiles(axes, summary)
    axes.legend(**_LEGEND_STYLE)
    return render_figure(axes.figure)


def plot_compared_samples(samples: Sequence[ComparedSample], unit: str) -> Plot:
    """Plot the passing curves by mass of several samples on one chart."""
    axes = _create_axes(f"Sieve size ({unit})", "Passing (% by mass)")
    for sample, color, style in zip(samples, cycle(_SAMPLE_COLORS), cycle(_SAMPLE_LINE_STYLES)):
        axes.plot(sample.sizes, sample.passing, color=color, linestyle=style, linewidth=2)
    _set_passing_scales(axes)
    legend = axes.legend(axes.lines, [sample.name for sample in samples], **_LEGEND_STYLE)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return render_figure(axes.figure)


def plot_size_histogram(mass_curve: PassingCurve, unit: str) -> Plot:
    """Plot the percentage of the mass by size, with one bar for all of the fines."""
    axes = _create_axes(f"Sieve size ({unit})", "Mass fraction (%)")
    percentages = 100 * mass_curve.weights / mass_curve.total_weight
    axes.hist(mass_curve.sizes, _HISTOGRAM_BIN_COUNT, weights=percentages, color=_BLUE, rwidth=0.9, label="Lumps")
    if mass_curve.fines_weight:
        fines_percentage = 100 * mass_curve.fines_weight / mass_curve.total_weight
        axes.bar(0, fines_percentage, mass_curve.max_fines_size, align="edge", color=_ORANGE, alpha=0.7, label="Fines")
        axes.legend(**_LEGEND_STYLE)
    return render_figure(axes.figure)


def plot_lines(series: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str) -> Plot:
    """Plot a line for each entry of `series`, which maps a legend label to x and y values."""
    axes = _create_axes(x_label, y_label)
    for name, (x, y) in series.items():
        marker = "o" if len(x) <= _MAX_POINTS_WITH_MARKERS else None
        label = name.replace("$", r"\$")  # matplotlib would parse the text between two of them as math
        axes.plot(x, y, marker=marker, label=label)
    axes.legend(**_LEGEND_STYLE)
    return render_figure(axes.figure)


def plot_panels(x: Sequence[Any], panels: Mapping[str, Mapping[str, np.ndarray]], x_label: str) -> Plot:
    """Plot vertically stacked panels with a common x axis.

    Args:
        x: N numbers or datetimes.
        panels: (N,) y values, by the label of the panel and then of the line. A line that is all NaN is omitted.
        x_label: the label under the last panel.
    """
    figure = Figure(figsize=(11, 6), dpi=100, layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True)
    for axes, (y_label, lines) in zip(all_axes, panels.items()):
        for name, y in lines.items():
            if np.isfinite(y).any():
                axes.plot(x, y, marker=".", markersize=3, label=name)
        axes.set(ylabel=y_label, ylim=(0, None))
        _apply_style(axes)
        if axes.lines:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), **_LEGEND_STYLE)
    x_limits = (x[0], x[-1]) if len(x) > 1 else None
    all_axes[-1].set(xlabel=x_label, xlim=x_limits)
    return render_figure(figure)


def render_figure(figure: Figure) -> Plot:
    """Render a figure. Each text gets a font that has its glyphs, since class and file names can be in any script."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_text(text.get_text().encode(errors="replace").decode())  # a file name may not be valid UTF-8
            font = text.get_fontproperties().copy()
            font.set_file(find_font_file(frozenset(text.get_text().replace("\n", ""))))
            text.set_fontproperties(font)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Plot(buffer.getvalue())


def _set_passing_scales(axes: Axes) -> None:
    axes.set(xscale="log", ylim=(0, 101))
    min_size, max_size = axes.get_xlim()
    multiples = (1, 2, 3, 5, 7) if max_size < _MAX_SIZE_RATIO_FOR_DENSE_TICKS * min_size else (1, 2, 5)
    axes.xaxis.set(
        major_locator=LogLocator(subs=multiples), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter()
    )


def _mark_percentiles(axes: Axes, summary: Mapping[str, Any]) -> None:
    """Mark D50 and D80 on the curve, with a line to the size axis. One that lies within the fines has no position."""
    unit = summary["unit"]
    min_size, max_size = axes.get_xlim()
    axes.set_xlim(min_size, max_size)
    for percentile in _MARKED_PERCENTILES:
        size = summary.get(f"d{percentile}_{unit}")
        if size is None:
            continue
        axes.plot([size, size], [0, percentile], color="black", linewidth=0.7)
        axes.plot(size, percentile, "o", color="black", markerfacecolor="white", zorder=3)
        is_in_left_half = size**2 < min_size * max_size
        axes.annotate(
            f"D{percentile} = {format_number(size)} {unit}",
            (size, percentile),
            xytext=(8, -12) if is_in_left_half else (-8, 5),
            textcoords="offset points",
            horizontalalignment="left" if is_in_left_half else "right",
            fontweight="bold",
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
        )


def _create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(6.4, 4), dpi=120)
    axes = figure.subplots()
    figure.subplots_adjust(left=0.11, bottom=0.13, right=0.98, top=0.97)
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    _apply_style(axes)
    return axes


def _apply_style(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
