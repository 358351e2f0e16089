"""Metrics over time, as a table and as a plot, for both `measure` and the service."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.visualization.plots import Plot, plot_panels


def build_trend_table(
    key_columns: Sequence[str],
    periods: Sequence[tuple[Sequence[Any], IntervalStatistics]],
    unit: str = "mm",
    gangue_classes: Sequence[str] = (),
) -> tuple[list[str], list[list[Any]]]:
    """Return a header and one row for each period. With several classes, each class has a column of its percentage.

    Args:
        key_columns: the names of the leading columns, which identify a period.
        periods: for each period, its values of `key_columns` and its statistics.
        unit: the belt unit.
        gangue_classes: see `Batch`.
    """
    metric_names = [name for name in IntervalStatistics().compute_metrics(unit) if name != "class_percent"]
    class_names = sorted({name for _, statistics in periods for name in statistics.class_tonnes})
    if len(class_names) == 1:
        class_names = []
    header = [*key_columns, *metric_names, *(f"class_percent_{name}" for name in class_names)]

    rows = []
    for keys, statistics in periods:
        metrics = statistics.compute_metrics(unit, gangue_classes)
        class_percentages = metrics["class_percent"]
        missing_class_value = 0.0 if class_percentages else None
        row = list(keys)
        row += [metrics[name] for name in metric_names]
        row += [class_percentages.get(name, missing_class_value) for name in class_names]
        rows.append(row)
    return header, rows


def plot_trend(
    times: Sequence[Any],
    periods: Sequence[IntervalStatistics],
    x_label: str,
    unit: str = "mm",
    gangue_classes: Sequence[str] = (),
) -> Plot:
    """Plot sizes, percentages and throughput over time. A metric that was not measured leaves a gap.

    Args:
        times: the start of each period, as numbers or datetimes.
        periods: the statistics of each period.
        x_label: the label of the time axis.
        unit: the belt unit.
        gangue_classes: see `Batch`.
    """
    all_metrics = [statistics.compute_metrics(unit, gangue_classes) for statistics in periods]

    def get_series(key: str) -> np.ndarray:
        return np.array([metrics[key] for metrics in all_metrics], float)  # None becomes NaN

    panels = {
        f"Size ({unit})": {name: get_series(f"{name.lower()}_{unit}") for name in ("D80", "D50", "D10")},
        "Fraction (%)": {
            "Load": get_series("load_area_percent"),
            "Fines": get_series("fines_area_percent"),
            "Gangue": get_series("gangue_percent"),
        },
        "Throughput (t/h)": {"Estimate": get_series("tonnes_per_hour")},
    }
    return plot_panels(times, panels, x_label)
