"""The state and live values of one camera, in the service process."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics, Quality
from coal_d2.belt.sizing.mass import build_mass_model
from coal_d2.belt.tracking.health import HEALTHY_STATES
from coal_d2.belt.tracking.monitor import INTERVAL_SECONDS
from coal_d2.service.alarms import Alarm
from coal_d2.service.camera_setup import CameraSetup
from coal_d2.service.config import CameraConfig
from coal_d2.service.messages import IntervalReport, ModelLoader, PreviewFrame, WorkerSpec
from coal_d2.service.store import Store
from coal_d2.service.tags import BAD_READING, STATE_MESSAGES, STATES, TAGS, CameraReadings, Reading
from coal_d2.structures.classes import normalize_class_name
from coal_d2.utils.errors import CoalError
from coal_d2.utils.imports import get_custom_modules

_BACKGROUND_SETTING_NAME = "usual_view"  # the row in the `settings` table
_WORKER_TIMEOUT_SECONDS = 4 * INTERVAL_SECONDS
_MATERIAL_TAG_NAMES = [tag.name for tag in TAGS if tag.unit == "mm"] + ["gangue_percent", "fines_area_percent"]
_SCALE_DEPENDENT_TAG_NAMES = [tag.name for tag in TAGS if tag.unit in ("mm", "m/s", "t/h", "t")]
_NO_SCALE_MESSAGE = "There is no scale yet, so there are no sizes."
_FRAME_GAP_MESSAGE = "The frames do not overlap, so tonnes are missed. The machine or the camera is too slow."


class Camera:
    """Accumulates a worker's reports, and computes the camera's tags from them.

    The constructor loads every file that `config` names, so that a mistake is reported at startup, in a `CoalError`
    whose message starts with the config key.

    Attributes:
        state: one of `tags.STATES`.
        total_statistics: the sum since the service started.
        shift_statistics: the sum since the Unix time `shift_start`.
        window_statistics: the sum over the last `config.window_seconds`.
        last_material_statistics: the most recent window in which material passed.
    """

    def __init__(self, config: CameraConfig, store: Store, load_model: ModelLoader, thread_count: int) -> None:
        self.config = config
        self.name = config.name
        self._store = store
        self._load_model = load_model
        self._thread_count = thread_count
        with _wrap_config_errors("camera_file"):
            self.setup = CameraSetup(config, store)
        with _wrap_config_errors("correction"):
            self._correction = Correction.read(config.correction) if config.correction else Correction()
        with _wrap_config_errors("model"):
            model = load_model(config, thread_count)
        self._mass_model = build_mass_model(
            config.densities,
            getattr(model, "classes", None),
            thickness=config.thickness,
            tonnes_factor=config.tonnes_factor,
            option_name="densities",
        )
        _validate_class_names(config, model)
        self._class_names = _get_lump_class_names(model)

        self.state = "starting"
        self.preview: PreviewFrame | None = None
        self.last_report: IntervalReport | None = None
        self.total_statistics = IntervalStatistics()
        self.shift_statistics = IntervalStatistics()
        self.shift_start = 0
        self.window_statistics = IntervalStatistics()
        self.last_material_statistics = IntervalStatistics()
        self._window_intervals: deque[IntervalStatistics] = deque(maxlen=config.window_seconds // INTERVAL_SECONDS)
        self._failure_reason = ""
        self._last_message_time = time.monotonic()

    @property
    def is_offline(self) -> bool:
        return self.state in ("lost", "down")

    @property
    def has_scale(self) -> bool:
        return self.setup.calibration.unit == "mm"

    @property
    def has_frame_gaps(self) -> bool:
        """Whether consecutive frames do not overlap, so that material passes unmeasured."""
        return self.last_report is not None and not self.last_report.frames_overlap

    @property
    def _is_measuring(self) -> bool:
        return self.state in HEALTHY_STATES and self.window_statistics.seconds > 0

    def build_worker_spec(self) -> WorkerSpec:
        return WorkerSpec(
            camera=self.config,
            calibration=self.setup.calibration,
            correction=self._correction,
            mass_model=self._mass_model,
            background_model=self._store.get_setting(self.name, _BACKGROUND_SETTING_NAME),
            load_model=self._load_model,
            custom_modules=get_custom_modules(),
            thread_count=self._thread_count,
        )

    def save_background_model(self, background_model: bytes | None) -> None:
        self._store.put_setting(self.name, _BACKGROUND_SETTING_NAME, background_model)

    def set_state(self, state: str, failure_reason: str = "") -> None:
        self.state = state
        self._failure_reason = failure_reason
        self._last_message_time = time.monotonic()
        if state not in HEALTHY_STATES:
            self._window_intervals.clear()
            self.window_statistics = IntervalStatistics()
            self.last_material_statistics = IntervalStatistics()
        if self.is_offline:
            self.last_report = None

    def add_report(self, report: IntervalReport) -> None:
        statistics = report.statistics
        self.last_report = report
        self._last_message_time = time.monotonic()
        self.total_statistics = IntervalStatistics.merge([self.total_statistics, statistics])
        if report.time >= self.shift_start:
            self.shift_statistics = IntervalStatistics.merge([self.shift_statistics, statistics])
        if self.state in HEALTHY_STATES and statistics.seconds:
            self._window_intervals.append(replace(statistics, bad_seconds=0))
            self.window_statistics = IntervalStatistics.merge(self._window_intervals)
            if _has_material(statistics):
                self.last_material_statistics = self.window_statistics

    def check_worker_timeout(self) -> None:
        """Change the state to "down" if a running worker has stopped reporting."""
        if self.state in ("starting", "down"):
            return
        if time.monotonic() - self._last_message_time > _WORKER_TIMEOUT_SECONDS:
            self.set_state("down", f"the worker process has not reported for {_WORKER_TIMEOUT_SECONDS} s")

    def compute_readings(self, open_alarms: Sequence[Alarm]) -> CameraReadings:
        """Return the live values. `open_alarms` are those of this camera."""
        window_metrics = self.window_statistics.compute_metrics()
        window_quality: Quality = "good" if self._is_measuring else "bad"
        if _has_material(self.window_statistics):
            material_metrics = window_metrics
            material_quality = window_quality
        else:  # sizes and class fractions keep the values of the last material
            material_metrics = self.last_material_statistics.compute_metrics()
            material_quality = "stale" if self._is_measuring else "bad"

        tags = {name: Reading(material_metrics[name], material_quality) for name in _MATERIAL_TAG_NAMES}
        tags["state_code"] = Reading(STATES.index(self.state), "good")
        tags["load_area_percent"] = Reading(window_metrics["load_area_percent"], window_quality)
        tags["tonnes_per_hour"] = Reading(window_metrics["tonnes_per_hour"], window_quality)
        tags["speed_m_s"] = self._get_speed_reading(is_loaded=bool(window_metrics["load_area_percent"]))
        tags.update(self._get_total_readings())
        tags.update(_count_alarms(open_alarms))
        if self._is_measuring and self.has_frame_gaps:
            tags["speed_m_s"] = BAD_READING
            tags["tonnes_per_hour"] = BAD_READING
        if not self.has_scale:
            tags.update(dict.fromkeys(_SCALE_DEPENDENT_TAG_NAMES, BAD_READING))

        return CameraReadings(
            name=self.name,
            state=self.state,
            message=self._get_status_message(),
            tags={tag.name: tags[tag.name] for tag in TAGS},
            class_percent=self._get_class_readings(material_metrics["class_percent"], material_quality),
        )

    def _get_speed_reading(self, is_loaded: bool) -> Reading:
        report = self.last_report
        if report is None or not self._is_measuring:
            return BAD_READING
        is_stopped = is_loaded and report.speed_m_s == 0
        return Reading(report.speed_m_s, "good" if report.is_speed_recent or is_stopped else "stale")

    def _get_total_readings(self) -> dict[str, Reading]:
        quality: Quality = "good" if self._is_measuring else "stale"
        return {
            "shift_tonnes": Reading(self.shift_statistics.tonnes, quality),
            "lumps": Reading(self.total_statistics.lump_count, quality),
            "oversize": Reading(self.total_statistics.oversize_count, quality),
            "foreign": Reading(self.total_statistics.foreign_count, quality),
        }

    def _get_class_readings(self, class_percent: dict[str, float], quality: Quality) -> dict[str, Reading]:
        if not class_percent:
            return dict.fromkeys(self._class_names, Reading(None, quality))
        class_names = self._class_names or list(class_percent)
        return {name: Reading(class_percent.get(name, 0.0), quality) for name in class_names}

    def _get_status_message(self) -> str:
        if self._is_measuring and not self.has_scale:
            return _NO_SCALE_MESSAGE
        if self._is_measuring and self.has_frame_gaps:
            return _FRAME_GAP_MESSAGE
        if self._failure_reason and self.state == "lost":
            return f"The camera cannot be opened: {self._failure_reason}."
        if self._failure_reason:
            return f"{STATE_MESSAGES[self.state]} The cause: {self._failure_reason}"
        return STATE_MESSAGES[self.state]


@contextmanager
def _wrap_config_errors(config_key: str) -> Iterator[None]:
    try:
        yield
    except (CoalError, OSError) as error:
        raise CoalError(f"{config_key}: {error}") from None


def _has_material(statistics: IntervalStatistics) -> bool:
    return statistics.quality == "good" or statistics.lump_count > 0


def _count_alarms(open_alarms: Sequence[Alarm]) -> dict[str, Reading]:
    counts = {"unacknowledged": sum(not alarm.is_acknowledged for alarm in open_alarms)}
    for kind in ("camera", "oversize", "foreign", "band"):
        counts[f"{kind}_alarm"] = sum(alarm.kind == kind and alarm.is_active for alarm in open_alarms)
    return {name: Reading(count, "good") for name, count in counts.items()}


def _get_lump_class_names(model: Any) -> list[str]:
    """Return the model's classes other than foreign objects. A custom model need not declare any."""
    class_names = getattr(model, "classes", None) or ()
    foreign_class_names = model.spec.foreign_classes if hasattr(model, "spec") else ()
    return [name for name in class_names if name not in foreign_class_names]


def _validate_class_names(config: CameraConfig, model: Any) -> None:
    """Check that the model has the classes that the sorter and the bands refer to, if it declares its classes."""
    model_class_names = getattr(model, "classes", None)
    if model_class_names is None:
        return
    has_gangue_band = any(band.figure == "gangue_percent" for band in config.bands)
    class_names_by_key = {
        "sorter.classes": config.sorter.classes if config.sorter else [],
        "bands": ["gangue"] if has_gangue_band else [],
    }
    known_names = {normalize_class_name(name) for name in model_class_names}
    for key, class_names in class_names_by_key.items():
        for name in class_names:
            if normalize_class_name(name) not in known_names:
                raise CoalError(f"{key}: the model has no class '{name}'; it has {', '.join(model_class_names)}")
