"""Sending picks to a sorter and receiving its encoder readings, over MQTT or the standard streams."""

import json
import math
import os
import queue
import threading
import time
from contextlib import suppress
from functools import partial

from coal_d2.belt.tracking.health import HEALTHY_STATES
from coal_d2.belt.tracking.sorter import Encoder
from coal_d2.service.camera import Camera
from coal_d2.service.messages import PickReport
from coal_d2.service.plant import Plant
from coal_d2.service.protocols.mqtt import MqttClient

_MAX_QUEUED_LINES = 1000  # later picks are dropped while stdout's reader is this far behind
_MAX_READING_BYTES = 1000
_MAX_ENCODER_COUNT = 2**62
_MAX_CLOCK_SKEW_SECONDS = 5
# The file descriptors are used directly: a daemon thread blocked in `sys.stdin` or `sys.stdout` would hold the
# stream's lock when the interpreter exits.
_STDIN_FD = 0
_STDOUT_FD = 1


class SorterGateway:
    """Connects every camera that has a `sorter` config to its transport."""

    def __init__(self, plant: Plant, mqtt_client: MqttClient | None) -> None:
        self._plant = plant
        self._mqtt_client = mqtt_client
        self._sorter_configs = {camera.name: camera.sorter for camera in plant.config.cameras if camera.sorter}
        self._encoders: dict[str, Encoder] = {}
        self._stdout_queue: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_LINES)

    def start(self) -> None:
        """Subscribe to the picks and the encoder readings. Call this before the MQTT client connects."""
        stdin_camera_names = []
        for camera_name, config in self._sorter_configs.items():
            if config.encoder is None:
                continue
            self._encoders[camera_name] = Encoder(config.encoder.counts_per_mm, config.encoder.wrap)
            if self._mqtt_client and config.encoder.topic:
                self._mqtt_client.subscribe(config.encoder.topic, partial(self._record_reading, [camera_name]))
            else:
                stdin_camera_names.append(camera_name)
        if stdin_camera_names:
            threading.Thread(target=self._read_stdin, args=(stdin_camera_names,), daemon=True).start()
        if any(config.to == "stdout" for config in self._sorter_configs.values()):
            threading.Thread(target=self._write_stdout, daemon=True).start()
        self._plant.pick_listeners.append(self._send_pick)

    def _send_pick(self, camera: Camera, report: PickReport) -> None:
        pick = report.pick
        if camera.name in self._encoders:
            pick = self._encoders[camera.name].add_counts(pick)
        content = pick.to_json(time.time())
        content["camera"] = camera.name
        content["received"] = round(report.received_at, 4)
        content["quality"] = "good" if camera.state in HEALTHY_STATES else "bad"
        if self._mqtt_client and self._sorter_configs[camera.name].to == "mqtt":
            self._mqtt_client.publish(camera.name, "pick", content)
        else:
            with suppress(queue.Full):
                self._stdout_queue.put_nowait(f"{json.dumps(content)}\n".encode())

    def _record_reading(self, camera_names: list[str], payload: bytes) -> None:
        """Pass an encoder reading to the encoders of `camera_names`, or ignore it if it is invalid.

        `payload` is JSON: a count, or an object with `count`, and optionally `time` and `camera`.
        """
        now = time.time()
        with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
            reading = json.loads(payload[:_MAX_READING_BYTES])
            if not isinstance(reading, dict):
                reading = {"count": reading}
            count = float(reading["count"])
            timestamp = float(reading.get("time", now))
            is_count_valid = math.isfinite(count) and abs(count) < _MAX_ENCODER_COUNT
            is_time_valid = abs(timestamp - now) < _MAX_CLOCK_SKEW_SECONDS
            if not (is_count_valid and is_time_valid):
                return
            for camera_name in camera_names:
                if reading.get("camera", camera_name) == camera_name:
                    self._encoders[camera_name].record_reading(timestamp, count)

    def _read_stdin(self, camera_names: list[str]) -> None:
        with suppress(OSError), open(_STDIN_FD, "rb", buffering=0, closefd=False) as stdin:
            while line := stdin.readline(_MAX_READING_BYTES):
                self._record_reading(camera_names, line)

    def _write_stdout(self) -> None:
        while True:
            remaining = self._stdout_queue.get()
            with suppress(OSError):
                while remaining:
                    written_count = os.write(_STDOUT_FD, remaining)
                    remaining = remaining[written_count:]
