"""Loss and validation curves, averaged over the runs of each row."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from coal_d2.io.files import write_bytes
from coal_d2.visualization.plots import plot_lines
from coal_d2.visualization.training_curves import History, read_metric_histories
from coal_d2.workflows.compare.runs import Run

LOSS_FILE = "loss.png"
METRIC_FILE = "metric.png"


def write_curves(directory: Path, rows: Mapping[str, Sequence[Run]], is_semantic: bool) -> None:
    """Write loss.png and metric.png, with one curve per row."""
    _write_plot(directory / LOSS_FILE, rows, "total_loss", "Training loss")
    if is_semantic:
        _write_plot(directory / METRIC_FILE, rows, "pixels/F1", "Pixel F1 on val (%)")
    else:
        _write_plot(directory / METRIC_FILE, rows, "segm/AP", "Mask AP on val (%)")


def compute_mean_curve(histories: Sequence[History]) -> tuple[list[int], list[float]]:
    """Return the iterations and the mean values over the range that every history covers.

    Runs may validate at different iterations, so each history is interpolated.
    """
    if not all(histories):
        return [], []
    first_iteration = max(min(history) for history in histories)
    last_iteration = min(max(history) for history in histories)
    if first_iteration > last_iteration:  # runs with a time limit, each validated only at its last iteration
        final_values = [history[max(history)] for history in histories]
        return [first_iteration], [float(np.mean(final_values))]

    all_iterations = sorted(set().union(*histories))
    iterations = [iteration for iteration in all_iterations if first_iteration <= iteration <= last_iteration]
    curves = []
    for history in histories:
        recorded_iterations, recorded_values = zip(*sorted(history.items()))
        curves.append(np.interp(iterations, recorded_iterations, recorded_values))
    return iterations, np.mean(curves, axis=0).tolist()


def _write_plot(path: Path, rows: Mapping[str, Sequence[Run]], metric: str, y_label: str) -> None:
    curves = {}
    for title, runs in rows.items():
        histories = [read_metric_histories(run.directory / "metrics.json").get(metric, {}) for run in runs]
        curves[title] = compute_mean_curve(histories)
    write_bytes(path, plot_lines(curves, "Iteration", y_label))
