"""Errors at startup."""

import errno
import os
import socket
import threading

import pytest
from certificates import create_key_pair, write_encrypted_key
from disc_belt import load_disc_segmenter
from service_helpers import find_free_port

from coal_d2 import CoalError
from coal_d2.service.config import PlantConfig
from coal_d2.service.run import serve


def start_service(directory, **sections):
    sections["web"] = {"port": find_free_port(), **sections.get("web", {})}
    config = PlantConfig(data=directory, cameras=[{"name": "a", "source": "simulated:layer"}], **sections)
    stop_event = threading.Event()
    stop_event.set()
    serve(config, load_disc_segmenter, stop_event)


@pytest.mark.parametrize("section", ["web", "modbus", "opcua"])
def test_occupied_port_is_named(tmp_path, section):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(CoalError, match=f"{section}.port: .* already in use"),
    ):
        start_service(tmp_path, **{section: {"port": server.getsockname()[1]}})


@pytest.mark.parametrize(
    ("error_number", "message"),
    [(errno.EACCES, "web.port: this user may not listen"), (errno.EADDRNOTAVAIL, "web.host: cannot listen")],
)
def test_other_listen_errors_are_not_blamed_on_an_occupied_port(tmp_path, monkeypatch, error_number, message):
    def raise_bind_error(*_args, **_kwargs):
        raise OSError(error_number, os.strerror(error_number))

    config = PlantConfig(data=tmp_path, cameras=[{"name": "a", "source": "simulated:layer"}])
    monkeypatch.setattr(socket, "create_server", raise_bind_error)
    with pytest.raises(CoalError, match=message):
        serve(config, load_disc_segmenter, threading.Event())


def test_web_key_of_another_certificate_is_named(tmp_path):
    web = {"certificate": create_key_pair(tmp_path, "a").certificate, "key": create_key_pair(tmp_path, "b").key}
    with pytest.raises(CoalError, match=r"b\.key is not the key of .*a\.crt"):
        start_service(tmp_path, web=web)


def test_web_key_with_a_passphrase_is_named(tmp_path):
    pair = create_key_pair(tmp_path, "a")
    with pytest.raises(CoalError, match="has a passphrase"):
        start_service(tmp_path, web={"certificate": pair.certificate, "key": write_encrypted_key(pair.key)})
