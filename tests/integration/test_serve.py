"""`coal-d2 serve` as a process."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from disc_belt import write_disc_video
from helpers import run_command
from service_helpers import find_free_port, receive_mqtt_messages, run_mqtt_broker, run_service_process, wait_until

requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def write_plant_file(directory, extra_settings=""):
    """Write a plant file with one camera on the disc belt. `extra_settings` follows the camera's keys."""
    write_disc_video(directory / "belt.mp4")
    path = directory / "plant.toml"
    camera = '[[cameras]]\nname = "a"\nsource = "belt.mp4"\nmm_per_pixel = 1\n'
    path.write_text(f'name = "plant"\n{camera}{extra_settings}')
    return path


def find_worker_pid(process):
    child_pids = []
    for path in Path(f"/proc/{process.pid}/task").glob("*/children"):
        child_pids += path.read_text().split()
    (worker_pid,) = [pid for pid in child_pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return int(worker_pid)


def count_stored_lumps(directory):
    with closing(sqlite3.connect(directory / "coal-d2-data/history.sqlite")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return connection.execute("SELECT total(lumps) FROM minutes").fetchone()[0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [('model = "none"', "model: "), ("densities = {coal = 1.4}", "densities coal=1.4: there is no class")],
)
def test_config_that_conflicts_with_the_model_fails_at_startup(setting, message, tmp_path):
    path = write_plant_file(tmp_path, setting)
    result = run_command("serve", path, "--port", find_free_port(), ok=False, timeout=60)
    assert f"plant.toml: cameras[1].{message}" in result.stderr
    assert result.stderr.count("\n") == 1


@requires_procfs
def test_picks_are_written_to_stdout_without_loading_torch(tmp_path):
    path = write_plant_file(tmp_path, 'sorter = {to = "stdout", distance_mm = 9}')
    with run_service_process(path, stdout=subprocess.PIPE) as (process, _):
        assert json.loads(process.stdout.readline())["type"] == "pick"
        for pid in (process.pid, find_worker_pid(process)):
            assert "torch" not in Path(f"/proc/{pid}/maps").read_text()


@requires_procfs
def test_killed_worker_is_restarted(tmp_path):
    with run_service_process(write_plant_file(tmp_path)) as (process, api):
        api.wait_for_lumps()
        os.kill(find_worker_pid(process), signal.SIGKILL)
        values = api.wait_for_camera(lambda values: values["state"] == "down", 'state == "down"')
        assert values["d50_mm"] is None
        api.wait_for_lumps(previous_count=values["lumps"])
        api.wait_for_camera(lambda values: values["state"] == "ok", 'state == "ok"')


def test_history_survives_sigkill_and_is_flushed_on_sigterm(tmp_path):
    port = find_free_port()
    path = write_plant_file(tmp_path, f"[mqtt]\nport = {port}")

    def get_mqtt_status():
        return receive_mqtt_messages(port, "coal-d2/plant/status")[0].payload

    with run_mqtt_broker(tmp_path, port), run_service_process(path) as (process, api):
        first_run_count = api.wait_for_lumps()
        wait_until(lambda: count_stored_lumps(tmp_path) >= first_run_count, "the history to be flushed")
        process.kill()
        _, stderr = process.communicate(timeout=60)  # returns once the worker has exited too
        assert "Traceback" not in stderr
        wait_until(lambda: get_mqtt_status() == "offline", "the MQTT last will")

    stored_count = count_stored_lumps(tmp_path)
    assert stored_count >= first_run_count
    with run_service_process(path) as (process, api):
        assert sum(shift["lumps"] for shift in api.get_json("/api/shifts?camera=a")) >= stored_count
        second_run_count = api.wait_for_lumps()
        os.killpg(process.pid, signal.SIGTERM)
        _, stderr = process.communicate(timeout=60)
        assert "failed" not in stderr
        assert process.returncode == 0
    assert count_stored_lumps(tmp_path) >= stored_count + second_run_count


def test_demo_measures_two_belts():
    with run_service_process("--demo") as (_, api):
        for index in (0, 1):
            api.wait_for_camera(lambda values: values["lumps"], f"lumps on camera {index}", index)
        cameras = api.get_json("/api/cameras")
    assert len(cameras) == 2
    assert 30 < cameras[0]["d50_mm"] < 70
