import json

from coal_d2.visualization.training_curves import plot_training_curves, read_metric_histories, write_training_curves


def test_resumed_run_overrides_repeated_iterations(tmp_path):
    lines = [
        json.dumps({"iteration": 20, "total_loss": 3}),
        json.dumps({"iteration": 40, "total_loss": 2}),
        '{"iteration": 60, "tot',
        json.dumps({"iteration": 40, "total_loss": 1, "segm/AP": 50}),
    ]
    (tmp_path / "metrics.json").write_text("\n".join(lines))
    assert read_metric_histories(tmp_path / "metrics.json") == {"total_loss": {20: 3, 40: 1}, "segm/AP": {40: 50}}


def test_each_metric_is_plotted_in_its_panel():
    histories = {
        "total_loss": {40: 1, 20: 3},
        "loss_cls": {20: 2},
        "loss_mask": {20: 1},
        "lr": {20: 0.1},
        "bbox/AP": {40: 60},
        "data_time": {20: 9},
    }
    panels = [[list(line.get_ydata()) for line in axes.lines] for axes in plot_training_curves(histories).axes]
    assert panels == [[[3, 1]], [[2], [1]], [[0.1]], [[60]]]


def test_run_without_metrics_still_gets_a_plot(tmp_path):
    write_training_curves(tmp_path / "metrics.json", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
