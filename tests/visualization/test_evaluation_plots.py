from dataclasses import replace

import numpy as np
import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.evaluate import make_class_agnostic, score_results
from coal_d2.visualization import evaluation_plots
from coal_d2.visualization.evaluation_plots import plot_confusion_matrix, plot_precision_recall, write_evaluation_plots

BOXES = [(0, 0, 10, 10), (20, 0, 30, 10)]
SAMPLE = make_sample(make_box_lumps(BOXES, [0, 1]))
BOX_SAMPLE = replace(SAMPLE, annotations=[replace(annotation, is_box=True) for annotation in SAMPLE.annotations])
RESULTS = to_coco_results(make_box_lumps(BOXES, [0, 0]), 1)  # the gangue is misclassified
BOX_RESULTS = [{key: value for key, value in result.items() if key != "segmentation"} for result in RESULTS]


@pytest.fixture
def saved_axes(monkeypatch):
    """The main axes of each figure that is saved, by file name."""
    axes = {}
    monkeypatch.setattr(evaluation_plots, "_save_figure", lambda figure, path: axes.update({path.name: figure.axes[0]}))
    return axes


def get_cell_counts(axes):
    return [int(text.get_text()) for text in axes.texts]


@pytest.mark.parametrize(
    ("sample", "results", "iou_type", "expected_counts"),
    [
        (SAMPLE, RESULTS, "mask", [1, 0, 0, 1, 0, 0, 0, 0]),
        (SAMPLE, BOX_RESULTS, "box", [1, 0, 0, 1, 0, 0, 0, 0]),
        (BOX_SAMPLE, RESULTS, "box", [1, 0, 0, 1, 0, 0, 0, 0]),
        (SAMPLE, [], "mask", [0, 0, 1, 0, 0, 1, 0, 0]),
    ],
    ids=["masks", "box_results", "box_labels", "empty_results"],
)
def test_confusion_matrix_shows_the_counts(sample, results, iou_type, expected_counts, saved_axes, tmp_path):
    write_evaluation_plots(tmp_path, [sample], CLASSES, results, score_results([sample], CLASSES, results, None))
    assert f"{iou_type} IoU" in saved_axes["pr_curve.png"].get_title()
    assert get_cell_counts(saved_axes["confusion_matrix.png"]) == expected_counts


def test_class_agnostic_report_is_plotted_as_one_class(saved_axes, tmp_path):
    samples, results = make_class_agnostic([SAMPLE], RESULTS)
    write_evaluation_plots(tmp_path, [SAMPLE], CLASSES, results, score_results(samples, ["lump"], results, None))
    legend = saved_axes["pr_curve.png"].get_legend()
    assert [text.get_text() for text in legend.texts] == ["lump: AP50 100.0, AP75 100.0"]


@pytest.mark.parametrize("sample", [SAMPLE, make_sample(make_box_lumps([]))], ids=["instances", "no_instances"])
def test_png_files_are_written_for_any_class_name(sample, tmp_path):
    classes = ["$\\coal$", "_gangue"]
    write_evaluation_plots(tmp_path, [sample], classes, RESULTS, score_results([sample], classes, RESULTS, None))
    assert (tmp_path / "pr_curve.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")


def test_many_classes_are_averaged_into_one_curve():
    curves = {f"class{index}": np.full((10, 101), float(index)) for index in range(11)}
    (label,) = plot_precision_recall(curves, "mask").axes[0].get_legend().texts
    assert label.get_text() == "mean of 11 classes: AP50 5.0, AP75 5.0"


def test_confusion_matrix_is_normalized_by_row():
    metrics = {"threshold": 0.5, "confusion": {"classes": ["lump", "none"], "matrix": [[3, 1], [2, 0]]}}
    (image,) = plot_confusion_matrix(metrics, "mask").axes[0].images
    assert image.get_array().tolist() == [[75, 25], [100, None]]
