import base64
import ssl
import subprocess

import pytest
from service_helpers import PASSWORD, ApiClient, require_program, run_service_thread


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"host": "elsewhere.example"}, 400),
        ({"host": "127.0.0.1.elsewhere.example"}, 400),
        ({"host": "[bad"}, 400),
        ({"origin": "http://elsewhere.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"referer": "http://elsewhere.example/"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
)
def test_unknown_host_or_cross_origin_request_is_rejected(api, headers, expected_status):
    acknowledge_path = f"/api/alarms/{api.get_oversize_alarm()['id']}/acknowledge"
    assert api.request("/api/cameras", headers=headers).status == expected_status
    assert api.request("/metrics", headers=headers).status == expected_status
    assert api.request(acknowledge_path, "POST", headers=headers).status == expected_status
    assert api.get_oversize_alarm()["acknowledged"] is None


def test_oversized_body_is_rejected(api):
    assert api.request("/api/setup?camera=offline", "PUT", {"padding": "x" * 20_000}).status == 413


@pytest.fixture
def https_api(disc_video, tmp_path):
    """A client of a service that has a password and a self-signed certificate."""
    certificate_path = tmp_path / "web.pem"
    key_path = tmp_path / "web.key"
    command = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=a"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate_path, "-keyout", key_path]
    subprocess.run(command, check=True)
    web = {"password": PASSWORD, "certificate": certificate_path, "key": key_path}
    with run_service_thread(tmp_path, cameras=[{"name": "a", "source": disc_video}], web=web) as api:
        yield ApiClient(api.port, ssl.create_default_context(cafile=certificate_path))


def request_with_password(api, password):
    credentials = base64.b64encode(f"admin:{password}".encode()).decode()
    return api.request("/api/cameras", headers={"authorization": f"Basic {credentials}"})


def test_password_is_required_except_for_the_health_check(https_api):
    for path in ("/", "/metrics", "/api/cameras"):
        assert https_api.request(path).status == 401, path
    assert https_api.request("/healthz").status == 200
    assert request_with_password(https_api, PASSWORD).status == 200


def test_client_is_rate_limited_after_ten_wrong_passwords(https_api):
    statuses = [request_with_password(https_api, "wrong").status for _ in range(11)]
    assert statuses == [401] * 10 + [429]
