import socket
from contextlib import ExitStack

import pytest
from service_helpers import PASSWORD


def test_service_is_healthy_while_a_camera_is_offline(api):
    assert api.get_json("/healthz") == {"status": "ok"}


def test_responses_omit_the_camera_password(api):
    operations_by_path = api.get_json("/api/openapi.json")["paths"]
    paths = [path for path, operations in operations_by_path.items() if "get" in operations and "{" not in path]
    assert len(paths) > 12
    for path in paths:
        response = api.request(f"{path}?camera=offline")
        assert response.status in (200, 204, 404), path
        assert PASSWORD.encode() not in response.content, path


def test_data_files_omit_the_camera_password(service):
    paths = list(service.data_directory.glob("*.*"))
    assert service.data_directory / "history.sqlite" in paths
    for path in paths:
        if path.name != "history.sqlite-journal":  # exists only during a transaction
            assert PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "query", ["start=1e9&end=2e9", "start=nan", "step=61", "start=1.7e9&end=1.71e9&step=60", "start=2e9&end=1e9"]
)
def test_invalid_trend_range_is_rejected(api, query):
    assert api.request(f"/api/trend?camera=offline&{query}").status == 422


def test_alarm_id_out_of_range_is_rejected(api):
    assert api.request(f"/api/alarms/{2**64}/picture.jpg").status == 422


def test_unknown_camera_is_not_found(api):
    assert api.request("/api/trend?camera=other").status == 404


def test_stalled_http_clients_do_not_block_measurement(api):
    with ExitStack() as stack:
        for _ in range(20):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.port)))
            connection.sendall(b"GET /static/uplot/uPlot.iife.min.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200)
        api.wait_for_lumps(previous_count=api.get_camera()["lumps"])
