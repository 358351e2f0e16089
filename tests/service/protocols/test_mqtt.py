"""The MQTT client, against mosquitto and with its clients."""

import json
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest
from certificates import create_key_pair
from service_helpers import (
    SPECIAL_NAME,
    find_free_port,
    make_plant,
    receive_mqtt_messages,
    run_in_event_loop,
    run_mqtt_broker,
    run_service_thread,
    wait_until,
)

from coal_d2.service.config.network import MqttConfig
from coal_d2.service.protocols.mqtt import MqttClient


def test_values_are_published_after_a_broker_restart(disc_video, tmp_path):
    port = find_free_port()
    cameras = [{"name": SPECIAL_NAME, "source": disc_video, "mm_per_pixel": 1}]
    with run_service_thread(tmp_path, cameras=cameras, mqtt={"port": port}) as api:
        with run_mqtt_broker(tmp_path, port):
            assert receive_mqtt_messages(port, "coal-d2/plant/status") == [("coal-d2/plant/status", "online")]
        api.wait_for_lumps()
        with run_mqtt_broker(tmp_path, port):
            (message,) = receive_mqtt_messages(port, "coal-d2/+/+/values")
    assert message.topic == 'coal-d2/plant/=<img src=x onerror="window.injected=1">%2F%2B%23/values'
    assert json.loads(message.payload)["quality"]["d50_mm"] == "good"


@contextmanager
def run_client(plant, **settings):
    """Run an `MqttClient` of `plant`, and yield it with its status topic."""
    client = MqttClient(MqttConfig(**settings), plant)
    with run_in_event_loop(client.run()):
        yield client, f"coal-d2/{plant.config.name}/status"


class HalfOpenProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to the broker. It can close the client's side of one and leave the broker's open."""

    daemon_threads = True

    def __init__(self, broker_port):
        super().__init__(("127.0.0.1", 0), None)
        self._broker_port = broker_port
        self.connections = []  # (client side, broker side)

    def finish_request(self, client_side, _address):
        broker_side = socket.create_connection(("127.0.0.1", self._broker_port))
        self.connections.append((client_side, broker_side))
        peers = {client_side: broker_side, broker_side: client_side}
        with suppress(OSError):
            while True:
                sender = select.select(list(peers), [], [])[0][0]
                if not (data := sender.recv(4096)):
                    return
                peers[sender].sendall(data)


def test_status_stays_online_after_a_one_sided_reset(tmp_path):
    port = find_free_port()
    with run_mqtt_broker(tmp_path, port), HalfOpenProxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with run_client(make_plant(tmp_path), port=proxy.server_address[1]) as (_, status_topic):
            assert receive_mqtt_messages(port, status_topic)[0].payload == "online"
            client_side, broker_side = proxy.connections[0]
            client_side.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: len(proxy.connections) == 2, "the client to reconnect")
            receive_mqtt_messages(port, "coal-d2/+/+/values")
            broker_side.close()  # like the expiry of its keepalive, this fires the will of a session that is still open
            receive_mqtt_messages(port, "coal-d2/+/+/values")
            assert receive_mqtt_messages(port, status_topic)[0].payload == "online"
        proxy.shutdown()


def test_status_is_published_when_alarms_fill_the_queue(tmp_path):
    port = find_free_port()
    with run_client(make_plant(tmp_path), port=port) as (client, status_topic):
        for _ in range(1100):
            client.publish("a", "alarm", {}, qos=1)
        with run_mqtt_broker(tmp_path, port):
            assert receive_mqtt_messages(port, status_topic)[0].payload == "online"


@pytest.fixture(scope="module")
def tls_broker(tmp_path_factory):
    """The ports of a broker, and the CA of its TLS listener, whose certificate is for "localhost"."""
    directory = tmp_path_factory.mktemp("broker")
    authority = create_key_pair(directory, "ca")
    server = create_key_pair(directory, "localhost", issuer=authority)
    ports = {name: find_free_port() for name in ("plain", "tls", "private", "closed")}
    settings = [
        f"listener {ports['tls']} 127.0.0.1",
        "allow_anonymous true",
        f"certfile {server.certificate}",
        f"keyfile {server.key}",
        f"listener {ports['private']} 127.0.0.1",
        "allow_anonymous false",
    ]
    with run_mqtt_broker(directory, ports["plain"], settings):
        yield ports, authority.certificate


def test_authority_without_key_usage_is_accepted(tls_broker, tmp_path):
    ports, authority = tls_broker
    with run_client(make_plant(tmp_path), host="localhost", port=ports["tls"], tls=True, authority=authority):
        (message,) = receive_mqtt_messages(ports["plain"], "coal-d2/+/+/values")
    assert json.loads(message.payload)["name"] == "a"


@pytest.mark.parametrize(
    ("listener", "tls", "has_authority", "cause"),
    [
        ("tls", True, False, "certificate is rejected (unable to get local issuer"),
        ("tls", True, True, "certificate is rejected (IP address mismatch"),
        ("tls", False, False, "closes the connection without a reply"),
        ("plain", True, False, "TLS handshake failed"),
        ("private", False, False, "Not authorized"),
        ("closed", False, False, "Connection refused"),
    ],
)
def test_alarm_names_the_cause(tls_broker, tmp_path, monkeypatch, listener, tls, has_authority, cause):
    monkeypatch.setattr("coal_d2.service.protocols.mqtt._ALARM_ON_DELAY_SECONDS", 0)
    monkeypatch.setattr("coal_d2.service.protocols.mqtt._PUBLISH_PERIOD_SECONDS", 0.05)
    ports, authority = tls_broker
    plant = make_plant(tmp_path)
    with run_client(plant, port=ports[listener], tls=tls, authority=authority if has_authority else None):
        wait_until(lambda: any(cause in alarm.message for alarm in plant.alarms.get_open_alarms()), cause, timeout=20)
