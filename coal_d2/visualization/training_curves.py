"""Loss, learning rate and validation curves from Detectron2's metrics.json."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coal_d2.io.files import write_bytes
from coal_d2.visualization.plots import render_figure

# Maps an iteration to the value of one metric.
type History = dict[int, float]

_VALIDATION_METRICS = {"segm/AP": "mask AP", "bbox/AP": "box AP"}
_MAX_MARKED_POINTS = 30


def read_metric_histories(metrics_json_path: Path) -> dict[str, History]:
    """Return the history of each metric in a file that Detectron2's JSONWriter wrote.

    A resumed run repeats the iterations since its checkpoint, and the later record takes precedence. A missing file,
    as after a run of 0 iterations, has no metrics.
    """
    if not metrics_json_path.exists():
        return {}
    histories: dict[str, History] = defaultdict(dict)
    for line in metrics_json_path.read_text(encoding="utf-8").splitlines():
        try:
            record = json.loads(line)
            iteration = record.pop("iteration")
        except (json.JSONDecodeError, KeyError):  # a killed process can leave a truncated line
            continue
        for name, value in record.items():
            histories[name][iteration] = value
    return dict(histories)


def write_training_curves(metrics_json_path: Path, png_path: Path) -> None:
    """Plot a run's metrics.json as a PNG file."""
    figure = plot_training_curves(read_metric_histories(metrics_json_path))
    write_bytes(png_path, render_figure(figure))


def plot_training_curves(histories: Mapping[str, History]) -> Figure:
    """Plot the total loss, its terms, the learning rate and validation AP in four panels."""
    # Each panel maps the names of its metrics to their legend labels.
    panels = {
        "Total loss": {"total_loss": ""},
        "Loss terms": {name: name for name in sorted(histories) if name.startswith("loss_")},
        "Learning rate": {"lr": ""},
        "Validation AP (%)": _VALIDATION_METRICS,
    }
    figure = Figure((11, 7), dpi=100, layout="constrained")
    axes_grid = figure.subplots(2, 2, sharex=True)
    for axes, (title, labels) in zip(axes_grid.flat, panels.items()):
        _draw_panel(axes, title, {label: histories[name] for name, label in labels.items() if name in histories})
    for axes in axes_grid[-1]:
        axes.set_xlabel("Iteration")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure


def _draw_panel(axes: Axes, title: str, histories: Mapping[str, History]) -> None:
    for label, history in histories.items():
        iterations = sorted(history)
        values = [history[iteration] for iteration in iterations]
        marker = "o" if len(iterations) <= _MAX_MARKED_POINTS else None
        axes.plot(iterations, values, marker=marker, markersize=4, label=label)
    if not histories:
        axes.text(0.5, 0.5, "Not recorded", ha="center", va="center", transform=axes.transAxes)
    if any(label for label in histories):
        axes.legend(frameon=False, fontsize=9)
    axes.set_title(title, fontsize=11)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
