"""The service's core: it consumes the workers' messages, and maintains the history, alarms and live values."""

import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.tracking.health import HEALTHY_STATES
from coal_d2.service import messages
from coal_d2.service.alarms import NO_CAMERA, Alarm, AlarmKey, AlarmManager, is_outside_band
from coal_d2.service.camera import Camera
from coal_d2.service.camera_setup import CalibrationOverride
from coal_d2.service.config import PlantConfig
from coal_d2.service.config.camera import BandConfig
from coal_d2.service.config.fields import format_key
from coal_d2.service.saved_frames import SavedFrames
from coal_d2.service.shifts import Shift, iter_shifts_backward
from coal_d2.service.store import Store
from coal_d2.service.store.recovery import is_lock_error
from coal_d2.service.supervisor import Supervisor
from coal_d2.service.tags import BAD_READING, TAGS_BY_NAME, CameraReadings, PlantReadings
from coal_d2.utils.cpu import get_cpu_count
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_MAX_QUEUED_MESSAGES = 1000  # when the queue is full, workers block and skip frames
_UPDATE_PERIOD_SECONDS = 1
_FLUSH_PERIOD_SECONDS = 10
_PRUNE_PERIOD_SECONDS = 600
_STALL_TIMEOUT_SECONDS = 10
_PREVIEW_REQUEST_SECONDS = 5  # how long one request keeps previews at the full rate
_MAX_REPORT_DELAY_SECONDS = 10
_CAMERA_ALARM_ON_DELAY_SECONDS = 1.0  # long enough for a preview of the fault to arrive
_CAMERA_ALARM_OFF_DELAY_SECONDS = 3.0
_MAX_BAND_ALARM_OFF_DELAY_SECONDS = 10
_LOCKED_DATABASE_ON_DELAY_SECONDS = 60  # a backup locks the database temporarily
_DAMAGE_ALARM_KEY = AlarmKey(NO_CAMERA, "storage", "damage")


class Plant:
    """Owns the cameras and their supervisors.

    One internal thread calls `handle_message` and `update`, which change the cameras' state. The other public members
    may be used from any thread. Every `now` argument is a Unix timestamp.

    Attributes:
        pick_listeners, alarm_listeners: callbacks that the protocols register. They are called synchronously, and
            must not block.
    """

    def __init__(self, config: PlantConfig, store: Store, load_model: messages.ModelLoader) -> None:
        self.config = config
        self.store = store
        self.pick_listeners: list[Callable[[Camera, messages.PickReport], None]] = []
        self.alarm_listeners: list[Callable[[Alarm], None]] = []
        self.cameras = _build_cameras(config, store, load_model)
        self._supervisors = {
            name: Supervisor(partial(self._prepare_worker, camera), partial(self._dispatch_message, camera))
            for name, camera in self.cameras.items()
        }
        self._message_queue: queue.Queue[tuple[Camera, object] | None] = queue.Queue(_MAX_QUEUED_MESSAGES)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._pending_background_resets: set[str] = set()
        self._shift = Shift("", 0, 0)
        self._has_shift_totals = False
        self._readings = PlantReadings(time=0, watchdog=0, service_alarm_count=0, cameras=[])
        # Times on the monotonic clock.
        self._next_flush_time = 0.0
        self._next_prune_time = 0.0
        self._last_update_time = 0.0

        self.alarms = AlarmManager(self._on_alarm_change, store.get_last_alarm_id())
        self.alarms.restore(store.get_open_alarms(), time.time())
        self.update(time.time())

    def start(self) -> None:
        self._thread.start()
        for supervisor in self._supervisors.values():
            supervisor.start()

    def stop(self) -> None:
        """Stop the workers, wait for their final reports, and write the history."""
        for supervisor in self._supervisors.values():
            supervisor.stop()
        if self._thread.is_alive():
            for supervisor in self._supervisors.values():
                supervisor.join()
            self._message_queue.put(None)
            self._thread.join()
        self._flush_store(time.time())
        self._update_damage_alarm(time.time())

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_update_time > _STALL_TIMEOUT_SECONDS

    @property
    def readings(self) -> PlantReadings:
        """The live values. All are bad if they are no longer being updated."""
        readings = self._readings
        if self.is_stalled:
            return readings._replace(cameras=[_mark_stalled(camera) for camera in readings.cameras])
        return readings

    def request_preview(self, camera_name: str) -> messages.PreviewFrame | None:
        """Return the latest preview, or None if the camera is offline, and raise the preview rate temporarily."""
        self._supervisors[camera_name].frame_requests.preview_until = time.time() + _PREVIEW_REQUEST_SECONDS
        camera = self.cameras[camera_name]
        return None if camera.is_offline else camera.preview

    def request_saved_frames(self, camera_name: str, frame_count: int) -> None:
        self._supervisors[camera_name].frame_requests.save_count += frame_count

    def set_calibration_override(self, camera_name: str, override: CalibrationOverride | None) -> None:
        """Store the override, or remove it if None, and restart the camera's worker."""
        self.cameras[camera_name].setup.set_override(override)
        self._schedule_flush()
        self._supervisors[camera_name].restart()

    def reset_background_model(self, camera_name: str) -> None:
        """Restart the camera's worker, so that it learns a new background model."""
        self._pending_background_resets.add(camera_name)
        self._supervisors[camera_name].restart()

    def handle_message(self, camera: Camera, message: object, now: float) -> None:
        previous_state = camera.state
        match message:
            case messages.IntervalReport():
                self._update_shift(message.time)
                self.store.add_statistics(camera.name, message.time, message.statistics)
                camera.add_report(message)
            case messages.StateUpdate(state, connection_error):
                camera.set_state(state, connection_error)
            case messages.WorkerFailed(reason):
                camera.set_state("down", reason)
                logger.warning("%s: the worker failed and will be restarted: %s", camera.name, reason)
            case messages.WorkerStarting(background_model):
                camera.save_background_model(background_model)
                if previous_state != "down":
                    camera.set_state("starting")
            case messages.PreviewFrame():
                camera.preview = message
            case messages.DetectionReport():
                key = AlarmKey(camera.name, message.kind, message.subtype)
                self.alarms.record_detection(key, now, message.size, message.message, message.snapshot)
            case messages.BackgroundUpdate(background_model):
                camera.save_background_model(background_model)
            case messages.FrameToSave(jpeg):
                self._save_frame(camera, jpeg)
        if camera.state != previous_state or isinstance(message, messages.IntervalReport | messages.DetectionReport):
            self._publish_readings(now, self._readings.watchdog)

    def update(self, now: float) -> None:
        """Evaluate the alarm conditions, write the history if it is due, and increment the watchdog."""
        self._last_update_time = time.monotonic()
        self._update_shift(now)
        self.alarms.expire_detections(now)
        for camera in self.cameras.values():
            camera.check_worker_timeout()
            readings = camera.compute_readings(open_alarms=[])
            self._update_camera_alarm(camera, readings, now)
            self._update_band_alarms(camera, readings, now)
        if self._last_update_time >= self._next_flush_time:
            self._flush_store(now)
            self._load_shift_totals()
        self._update_damage_alarm(now)
        self._publish_readings(now, self._readings.watchdog + 1)

    def _run(self) -> None:
        while True:
            timeout = max(0, self._last_update_time + _UPDATE_PERIOD_SECONDS - time.monotonic())
            with suppress(queue.Empty):
                item = self._message_queue.get(timeout=timeout)
                if item is None:
                    return
                camera, message = item
                self.handle_message(camera, message, time.time())
            if time.monotonic() - self._last_update_time >= _UPDATE_PERIOD_SECONDS:
                self.update(time.time())

    def _prepare_worker(self, camera: Camera) -> messages.WorkerSpec:
        spec = camera.build_worker_spec()
        if camera.name in self._pending_background_resets:
            self._pending_background_resets.remove(camera.name)
            spec = replace(spec, background_model=None)
        self._message_queue.put((camera, messages.WorkerStarting(spec.background_model)))
        return spec

    def _dispatch_message(self, camera: Camera, message: object) -> None:
        # Picks bypass the queue, whose consumer may be blocked on the disk.
        if isinstance(message, messages.PickReport):
            for listener in self.pick_listeners:
                listener(camera, message)
        else:
            self._message_queue.put((camera, message))

    def _save_frame(self, camera: Camera, jpeg: bytes) -> None:
        try:
            SavedFrames(self.config.data, camera.name).add(jpeg)
        except OSError as error:
            logger.warning("%s: cannot save a frame: %s", camera.name, error.strerror)

    def _publish_readings(self, now: float, watchdog: int) -> None:
        open_alarms = self.alarms.get_open_alarms()
        camera_readings = []
        for camera in self.cameras.values():
            camera_alarms = [alarm for alarm in open_alarms if alarm.camera == camera.name]
            camera_readings.append(camera.compute_readings(camera_alarms))
        service_alarm_count = sum(alarm.camera == NO_CAMERA and alarm.is_active for alarm in open_alarms)
        self._readings = PlantReadings(now, watchdog, service_alarm_count, camera_readings)

    def _update_camera_alarm(self, camera: Camera, readings: CameraReadings, now: float) -> None:
        has_fault = camera.state not in HEALTHY_STATES or camera.has_frame_gaps
        self.alarms.update_condition(
            AlarmKey(camera.name, "camera"),
            None if camera.state == "starting" else has_fault,
            now,
            readings.message,
            on_delay=_CAMERA_ALARM_ON_DELAY_SECONDS,
            off_delay=_CAMERA_ALARM_OFF_DELAY_SECONDS,
            snapshot=camera.preview.jpeg if camera.preview else None,
        )

    def _update_band_alarms(self, camera: Camera, readings: CameraReadings, now: float) -> None:
        good_values = {name: value if quality == "good" else None for name, (value, quality) in readings.tags.items()}
        for index, band in enumerate(camera.config.bands):
            key = AlarmKey(camera.name, "band", str(index))
            self.alarms.update_condition(
                key,
                is_outside_band(band, good_values, self.alarms.is_active(key)),
                now,
                _format_band_message(band, good_values[band.figure]),
                on_delay=band.seconds,
                off_delay=min(band.seconds, _MAX_BAND_ALARM_OFF_DELAY_SECONDS),
                snapshot=camera.preview.jpeg if camera.preview else None,
            )

    def _update_shift(self, now: float) -> None:
        # A report arrives shortly after its timestamp, and must not switch back to the previous shift.
        if self._shift.start - _MAX_REPORT_DELAY_SECONDS <= now < self._shift.end:
            return
        self._shift = next(iter_shifts_backward(self.config, now))
        for camera in self.cameras.values():
            camera.shift_start = self._shift.start
            camera.shift_statistics = IntervalStatistics()
        self._has_shift_totals = False
        self._load_shift_totals()

    def _load_shift_totals(self) -> None:
        """Read the current shift's totals, unless that has succeeded before. Until then, they count from zero."""
        if self._has_shift_totals:
            return
        with suppress(sqlite3.Error):
            for camera in self.cameras.values():
                camera.shift_statistics = self.store.get_total(camera.name, self._shift.start, self._shift.end)
            self._has_shift_totals = True

    def _update_damage_alarm(self, now: float) -> None:
        self.alarms.clear_acknowledged_event(_DAMAGE_ALARM_KEY, now)
        if message := self.store.pop_damage_message():
            self.alarms.record_event(_DAMAGE_ALARM_KEY, now, message)
            self._schedule_flush()

    def _schedule_flush(self) -> None:
        """Make the next `update` write the history."""
        self._next_flush_time = 0

    def _flush_store(self, now: float) -> None:
        self._next_flush_time = time.monotonic() + _FLUSH_PERIOD_SECONDS
        write_error = None
        try:
            if time.monotonic() >= self._next_prune_time:  # before the flush, because pruning frees space
                self._next_prune_time = time.monotonic() + _PRUNE_PERIOD_SECONDS
                self.store.prune(self.config.keep, now)
            self.store.flush()
        except sqlite3.Error as error:
            write_error = error
        self.alarms.update_condition(
            AlarmKey(NO_CAMERA, "storage"),
            write_error is not None,
            now,
            f"The history cannot be written ({write_error}). It waits in memory meanwhile.",
            on_delay=_LOCKED_DATABASE_ON_DELAY_SECONDS if is_lock_error(write_error) else 0,
        )

    def _on_alarm_change(self, alarm: Alarm, snapshot: bytes | None) -> None:
        self.store.put_alarm(alarm, snapshot)
        if alarm.kind != "storage":
            self._schedule_flush()
        if alarm.count == 1 and alarm.is_active and not alarm.is_acknowledged:
            logger.warning("%s: %s", alarm.camera or self.config.name, alarm.message)
        for listener in self.alarm_listeners:
            listener(alarm)


def _build_cameras(config: PlantConfig, store: Store, load_model: messages.ModelLoader) -> dict[str, Camera]:
    thread_count = max(1, get_cpu_count() // len(config.cameras))
    cameras = {}
    for index, camera_config in enumerate(config.cameras):
        try:
            cameras[camera_config.name] = Camera(camera_config, store, load_model, thread_count)
        except CoalError as error:
            raise CoalError(f"{format_key(('cameras', index))}.{error}") from None
    return cameras


def _format_band_message(band: BandConfig, value: float | None) -> str:
    tag = TAGS_BY_NAME[band.figure]
    value_text = "among the fines" if value is None else f"{value:.4g} {tag.unit}"
    limits = []
    if band.low is not None:
        limits.append(f"at least {band.low:g}")
    if band.high is not None:
        limits.append(f"at most {band.high:g}")
    return f"{tag.label} is {value_text}, and should be {' and '.join(limits)}."


def _mark_stalled(readings: CameraReadings) -> CameraReadings:
    return replace(
        readings,
        state="down",
        message="The service is stuck.",
        tags=dict.fromkeys(readings.tags, BAD_READING),
        class_percent=dict.fromkeys(readings.class_percent, BAD_READING),
    )
