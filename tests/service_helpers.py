"""Services, servers and clients that tests run on the loopback interface."""

import getpass
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote

import pytest
from anyio.from_thread import start_blocking_portal
from disc_belt import load_disc_segmenter, make_interval_statistics
from helpers import COAL_D2

from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.service.config import PlantConfig
from coal_d2.service.messages import IntervalReport, StateUpdate
from coal_d2.service.plant import Plant
from coal_d2.service.run import serve
from coal_d2.service.store import DATABASE_FILE_NAME, Store

# A camera name that needs escaping in HTML, CSV, URLs, MQTT topics and OPC UA node ids.
SPECIAL_NAME = '=<img src=x onerror="window.injected=1">/+#'
SPECIAL_NAME_QUERY = f"camera={quote(SPECIAL_NAME)}"
PASSWORD = "hunter2hunter2"
START_TIME = int(datetime.fromisoformat("2030-03-01T00:00+05:30").timestamp())  # midnight in `make_plant`'s zone


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def wait_until(condition, description, timeout=90):
    """Return the first truthy result of `condition`. The timeout only ends a test that would otherwise hang."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := condition():
                return result
        time.sleep(0.1)
    raise AssertionError(f"Timed out after {timeout} s waiting for {description}")


def require_program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


class HttpResponse(NamedTuple):
    status: int
    content: bytes


class ApiClient:
    def __init__(self, port, ssl_context=None):
        self.port = port
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{port}"
        no_proxy = urllib.request.ProxyHandler({})
        self._opener = urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=ssl_context))

    def request(self, path, method="GET", body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=30) as response:
                return HttpResponse(response.status, response.read())
        except urllib.error.HTTPError as error:
            return HttpResponse(error.code, error.read())

    def get_json(self, path):
        response = self.request(path)
        assert response.status == 200, response.content
        return json.loads(response.content)

    def get_camera(self, index=0):
        return self.get_json("/api/cameras")[index]

    def get_oversize_alarm(self):
        return next(alarm for alarm in self.get_json("/api/alarms") if alarm["kind"] == "oversize")

    def wait_for_camera(self, predicate, description, index=0):
        """Return the camera's first live values that satisfy `predicate`."""

        def get_matching_values():
            values = self.get_camera(index)
            return values if predicate(values) else None

        return wait_until(get_matching_values, description)

    def wait_for_lumps(self, previous_count=0):
        """Wait for the first camera's lump count to exceed `previous_count`, and return it."""
        values = self.wait_for_camera(lambda values: values["lumps"] > previous_count, f"lumps > {previous_count}")
        return values["lumps"]


@contextmanager
def run_service_thread(data_directory, *, web=None, **settings):
    """Run the service in a thread with the disc segmenter as its model, and yield an `ApiClient`."""
    port = find_free_port()
    config = PlantConfig(name="plant", data=data_directory, web={"port": port, **(web or {})}, **settings)
    stop_event = threading.Event()
    thread = threading.Thread(target=serve, args=(config, load_disc_segmenter, stop_event))
    thread.start()
    try:
        wait_until(lambda: not thread.is_alive() or is_listening(port), "the web server")
        yield ApiClient(port)
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def run_service_process(*arguments, **popen_options):
    """Run `coal-d2 serve` in a new process group, and yield the process and an `ApiClient`."""
    api = ApiClient(find_free_port())
    command = [*COAL_D2, "serve", *map(str, arguments), "--port", str(api.port)]
    process = subprocess.Popen(command, start_new_session=True, text=True, stderr=subprocess.PIPE, **popen_options)
    with process:
        try:
            wait_until(lambda: process.poll() is not None or api.request("/healthz"), "the web server")
            assert process.poll() is None, process.stderr.read()
            yield process, api
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_in_event_loop(async_context_manager):
    """Enter an asynchronous context in the event loop of another thread."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(async_context_manager):
        yield


@contextmanager
def run_mqtt_broker(directory, port, extra_settings=()):
    # Under root, mosquitto would change to a user that cannot read the tests' files.
    settings = ["per_listener_settings true", f"user {getpass.getuser()}", "log_dest none"]
    settings += [f"listener {port} 127.0.0.1", "allow_anonymous true", *extra_settings]
    config_path = directory / "mosquitto.conf"
    config_path.write_text("\n".join(settings) + "\n")
    with subprocess.Popen([require_program("mosquitto"), "-c", config_path]) as process:
        try:
            wait_until(lambda: is_listening(port), "the MQTT broker")
            yield
        finally:
            process.kill()


class MqttMessage(NamedTuple):
    topic: str
    payload: str


def receive_mqtt_messages(port, topic, count=1):
    """Receive messages with mosquitto's client, which is independent of the service's MQTT library."""
    command = [require_program("mosquitto_sub"), "-h", "127.0.0.1", "-p", str(port), "-t", topic]
    command += ["-C", str(count), "-W", "60", "-F", "%t\t%p"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return [MqttMessage(*line.split("\t")) for line in result.stdout.splitlines()]


def make_plant(data_directory, **camera_settings):
    """Return a `Plant` with one camera, "a", whose worker is not started."""
    camera = {"name": "a", "source": 0, "mm_per_pixel": 1, "window_seconds": 4, **camera_settings}
    config = PlantConfig(data=data_directory, timezone="Asia/Kolkata", cameras=[camera])
    return Plant(config, Store(data_directory / DATABASE_FILE_NAME), load_disc_segmenter)


@contextmanager
def lock_database(data_directory):
    """Hold an exclusive lock on the history, as another program's transaction does."""
    with closing(sqlite3.connect(data_directory / DATABASE_FILE_NAME)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


class FakeWorker:
    """Sends the messages of camera "a" to a plant, on a simulated clock."""

    INTERVAL_SECONDS = 2

    def __init__(self, plant):
        self.plant = plant
        self.now = START_TIME

    def send(self, message):
        self.plant.handle_message(self.plant.cameras["a"], message, self.now)

    def run(self, seconds, size_mm=None, state="ok"):
        """Report lumps of `size_mm`, or an empty belt, for `seconds`, and return the camera's live values."""
        if state != "ok":
            statistics = IntervalStatistics(bad_seconds=self.INTERVAL_SECONDS)
        elif size_mm is None:
            statistics = IntervalStatistics(seconds=self.INTERVAL_SECONDS)
        else:
            statistics = make_interval_statistics(size_mm, seconds=self.INTERVAL_SECONDS)
        for _ in range(seconds // self.INTERVAL_SECONDS):
            self.now += self.INTERVAL_SECONDS
            report = IntervalReport(
                time=self.now,
                statistics=statistics,
                speed_m_s=1.0,
                is_speed_recent=size_mm is not None,
                frames_overlap=True,
                measured_frame_count=0,
                skipped_frame_count=0,
            )
            self.send(StateUpdate(state))
            self.send(report)
            self.plant.update(self.now)
        return self.plant.readings.cameras[0].to_json()
