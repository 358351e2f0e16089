"""The history as CSV files and as an HTML report, with times in the plant's time zone."""

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.service.plant import Plant
from coal_d2.service.shifts import to_local_time
from coal_d2.service.web import history
from coal_d2.service.web.history import TrendRange
from coal_d2.visualization.html import render_template, to_data_url
from coal_d2.visualization.plots import plot_passing_curves
from coal_d2.visualization.spreadsheet import encode_csv
from coal_d2.visualization.trend import build_trend_table, plot_trend

MAX_CSV_ROWS = 50_000
_MAX_REPORT_ALARMS = 200


def render_trend_csv(plant: Plant, camera_name: str, trend_range: TrendRange) -> bytes:
    periods = []
    for start, statistics in plant.store.get_trend(camera_name, trend_range.boundaries).items():
        labels = (camera_name, _format_time(plant, start))
        periods.append((labels, statistics))
    header, rows = build_trend_table(("camera", "time"), periods)
    return encode_csv(header, rows)


def render_shifts_csv(plant: Plant, camera_name: str, count: int) -> bytes:
    periods = []
    for shift, total in history.get_shift_totals(plant, camera_name, count):
        labels = (camera_name, shift.name, _format_time(plant, shift.start), _format_time(plant, shift.end))
        periods.append((labels, total))
    header, rows = build_trend_table(("camera", "shift", "start", "end"), periods)
    return encode_csv(header, rows)


def render_alarms_csv(plant: Plant, camera_name: str | None, start: int, end: int) -> bytes:
    header = ("id", "camera", "kind", "message", "count", "raised", "cleared", "acknowledged")
    rows = []
    for alarm in plant.store.get_alarms(MAX_CSV_ROWS, camera_name, start, end):
        timestamps = (alarm.raised_at, alarm.cleared_at, alarm.acknowledged_at)
        times = [_format_time(plant, timestamp) for timestamp in timestamps]
        rows.append([alarm.id, alarm.camera, alarm.kind, alarm.message, alarm.count, *times])
    return encode_csv(header, rows)


def render_report(plant: Plant, camera_name: str, trend_range: TrendRange) -> bytes:
    """Return a self-contained HTML report of one camera over `trend_range`."""
    camera_config = plant.cameras[camera_name].config
    steps = plant.store.get_trend(camera_name, trend_range.boundaries)
    total = history.exclude_downtime(IntervalStatistics.merge(steps.values()))
    distribution = history.build_distribution_json(total)

    passing_plot_url = None
    if distribution["passing"]:
        target = sorted((point.size_mm, point.low, point.high) for point in camera_config.target)
        passing_plot_url = to_data_url(plot_passing_curves({**distribution, "unit": "mm"}, target=target), "png")
    local_times = [to_local_time(plant.config, start).replace(tzinfo=None) for start in steps]
    trend_plot_url = to_data_url(plot_trend(local_times, list(steps.values()), "Time"), "png")
    alarms = plant.store.get_alarms(_MAX_REPORT_ALARMS, camera_name, trend_range.start, trend_range.end)
    return render_template(
        "period.html.jinja",
        plant=plant.config.name,
        camera=camera_config,
        start=_format_time(plant, trend_range.start),
        end=_format_time(plant, trend_range.end),
        total=distribution,
        measured_percent=100 * distribution["seconds"] / trend_range.duration,
        passing=passing_plot_url,
        trend=trend_plot_url,
        alarms=[(_format_time(plant, alarm.raised_at), alarm.to_json()) for alarm in alarms],
        alarms_are_cut=len(alarms) == _MAX_REPORT_ALARMS,
    )


def _format_time(plant: Plant, timestamp: float | None) -> str | None:
    if timestamp is None:
        return None
    return to_local_time(plant.config, timestamp).isoformat(sep=" ")
