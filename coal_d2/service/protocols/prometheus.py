"""The tags as Prometheus metrics. A bad or undefined value is omitted, so that it appears as a gap."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from coal_d2.service.camera import Camera
from coal_d2.service.plant import Plant
from coal_d2.service.tags import (
    CLASS_PERCENT_TAG,
    QUALITIES,
    SERVICE_ALARMS_TAG,
    STATES,
    TAGS,
    WATCHDOG_TAG,
    CameraReadings,
    Tag,
)


def render_metrics(plant: Plant) -> bytes:
    """Return all metrics in the Prometheus text format."""
    return generate_latest(_PlantCollector(plant))  # type: ignore[arg-type]


class _PlantCollector:
    def __init__(self, plant: Plant) -> None:
        self._plant = plant

    def collect(self) -> Iterator[Metric]:
        readings = self._plant.readings
        for tag, value in ((WATCHDOG_TAG, readings.watchdog), (SERVICE_ALARMS_TAG, readings.service_alarm_count)):
            family = _create_family(tag, labels=[])
            family.add_metric([], value)
            yield family
        for tag in TAGS:
            yield _build_tag_metric(tag, readings.cameras)
        yield _build_quality_metric(readings.cameras)
        yield _build_class_metric(readings.cameras)
        yield _build_state_metric(readings.cameras)
        yield _build_frame_metric(self._plant.cameras.values())


def _create_family(tag: Tag, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    family_type = CounterMetricFamily if tag.is_counter else GaugeMetricFamily
    return family_type(f"coal_d2_{tag.name}", tag.label, labels=labels)


def _build_tag_metric(tag: Tag, cameras: Sequence[CameraReadings]) -> Metric:
    family = _create_family(tag, labels=["camera"])
    for camera in cameras:
        value = camera.tags[tag.name].value
        if value is not None:
            family.add_metric([camera.name], value)
    return family


def _build_quality_metric(cameras: Sequence[CameraReadings]) -> Metric:
    family = GaugeMetricFamily("coal_d2_quality", "0 is good, 1 stale and 2 bad", labels=["camera", "tag"])
    for tag in TAGS:
        for camera in cameras:
            family.add_metric([camera.name, tag.name], QUALITIES.index(camera.tags[tag.name].quality))
    return family


def _build_class_metric(cameras: Sequence[CameraReadings]) -> Metric:
    family = _create_family(CLASS_PERCENT_TAG, labels=["camera", "class"])
    for camera in cameras:
        for class_name, reading in camera.class_percent.items():
            if reading.value is not None:
                family.add_metric([camera.name, class_name], reading.value)
    return family


def _build_state_metric(cameras: Sequence[CameraReadings]) -> Metric:
    family = GaugeMetricFamily("coal_d2_state", "1 for the state that a camera is in", labels=["camera", "state"])
    for camera in cameras:
        for state in STATES:
            family.add_metric([camera.name, state], state == camera.state)
    return family


def _build_frame_metric(cameras: Iterable[Camera]) -> Metric:
    family = CounterMetricFamily("coal_d2_frames", "Frames measured and skipped", labels=["camera", "outcome"])
    for camera in cameras:
        report = camera.last_report
        if report is not None:
            family.add_metric([camera.name, "measured"], report.measured_frame_count)
            family.add_metric([camera.name, "skipped"], report.skipped_frame_count)
    return family
