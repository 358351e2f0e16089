from pathlib import Path
from typing import NamedTuple

import pytest
from disc_belt import write_disc_video
from service_helpers import PASSWORD, SPECIAL_NAME, ApiClient, find_free_port, run_service_thread


class RunningService(NamedTuple):
    api: ApiClient
    data_directory: Path
    opcua_port: int
    modbus_port: int


@pytest.fixture(scope="package")
def disc_video(tmp_path_factory):
    return str(write_disc_video(tmp_path_factory.mktemp("video") / "belt.mp4"))


@pytest.fixture(scope="package")
def service(disc_video, tmp_path_factory):
    """A running service whose first camera measures the discs, and whose second, "offline", never connects."""
    data_directory = tmp_path_factory.mktemp("plant")
    opcua_port = find_free_port()
    modbus_port = find_free_port()
    working_camera = {
        "name": SPECIAL_NAME,
        "source": disc_video,
        "mm_per_pixel": 1,
        "oversize_mm": 70,
        "window_seconds": 10,
        "target": [{"size_mm": 30, "low": 5, "high": 40}, {"size_mm": 60, "low": 60, "high": 100}],
    }
    offline_camera = {
        "name": "offline",
        "source": f"rtsp://me:{PASSWORD}@127.0.0.1:{find_free_port()}/a?key={PASSWORD}",
        "mm_per_pixel": 1,
    }
    with run_service_thread(
        data_directory,
        cameras=[working_camera, offline_camera],
        opcua={"port": opcua_port},
        modbus={"port": modbus_port},
    ) as api:
        api.wait_for_camera(lambda values: values["oversize"], "an oversize lump")
        api.wait_for_camera(lambda values: values["camera_alarm"], "the offline camera's alarm", index=1)
        yield RunningService(api, data_directory, opcua_port, modbus_port)


@pytest.fixture
def api(service):
    return service.api
