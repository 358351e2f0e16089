"""An MQTT client that publishes tags, alarms and picks, and subscribes to encoder readings."""

import asyncio
import hashlib
import json
import socket
import ssl
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion

from coal_d2.service.alarms import NO_CAMERA, Alarm, AlarmKey
from coal_d2.service.config.network import MqttConfig
from coal_d2.service.plant import Plant

_MAX_QUEUED_MESSAGES = 1000  # only alarms are queued while disconnected; values and picks are dropped
_KEEPALIVE_SECONDS = 5
_PUBLISH_PERIOD_SECONDS = 1
_ALARM_ON_DELAY_SECONDS = 10.0
_RESERVED_TOPIC_CHARACTERS = "%/+#$"
_NO_RESPONSE_REASON = "it does not answer"
_CLOSED_REASON = "it closes the connection without a reply; check mqtt.port and mqtt.tls"
_CLIENT_ID_LENGTH = 23  # every broker must accept this many letters and digits


def escape_topic_level(name: str) -> str:
    """Percent-encode `name`, so that it is a single topic level and not a wildcard."""
    return "".join(f"%{ord(char):02X}" if char in _RESERVED_TOPIC_CHARACTERS else char for char in name)


class MqttClient:
    """Connects to the broker in the background, and reconnects whenever the connection is lost."""

    def __init__(self, config: MqttConfig, plant: Plant) -> None:
        self._config = config
        self._plant = plant
        self._root_topic = f"{config.prefix.rstrip('/')}/{escape_topic_level(plant.config.name)}"
        self._status_topic = f"{self._root_topic}/status"
        self._subscribers: dict[str, list[Callable[[bytes], None]]] = {}
        self._disconnect_reason = _NO_RESPONSE_REASON
        self._has_connect_reply = False
        self._client = self._build_client()
        plant.alarm_listeners.append(self._publish_alarm)

    def subscribe(self, topic: str, callback: Callable[[bytes], None]) -> None:
        """Register a callback for the payload of each non-retained message of `topic`. Call this before `run`."""
        self._subscribers.setdefault(topic, []).append(callback)

    def publish(self, camera_name: str, subtopic: str, content: dict[str, Any], qos: int = 0) -> None:
        """Publish `content` as JSON. At QoS 0 it is dropped while the client is disconnected."""
        if qos == 0 and not self._client.is_connected():
            return
        if camera_name == NO_CAMERA:
            topic = f"{self._root_topic}/{subtopic}"
        else:
            topic = f"{self._root_topic}/{escape_topic_level(camera_name)}/{subtopic}"
        self._client.publish(topic, json.dumps(content), qos)

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Stay connected and publish the readings for the duration of the context."""
        self._client.connect_async(self._config.host, self._config.effective_port, _KEEPALIVE_SECONDS)
        self._client.loop_start()
        publish_task = asyncio.create_task(self._publish_periodically())
        try:
            yield
        finally:
            publish_task.cancel()
            # This fails if the client is disconnected, in which case the broker publishes the last will.
            with suppress(RuntimeError, ValueError):
                self._publish_status("offline").wait_for_publish(timeout=1)
            self._client.disconnect()

    def _build_client(self) -> paho.Client:
        config = self._config
        client = paho.Client(CallbackAPIVersion.VERSION2, self._compute_client_id())
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.max_queued_messages_set(_MAX_QUEUED_MESSAGES)
        client.reconnect_delay_set(min_delay=1, max_delay=5)
        client.username_pw_set(config.user, config.password.get_secret_value() if config.password else None)
        if config.tls:
            client.tls_set_context(_create_tls_context(config))
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        client.on_socket_open = _disable_nagle_algorithm
        return client

    def _compute_client_id(self) -> str:
        """Return an id that is the same at each connection and each start of this service.

        The broker then ends a half-open earlier session at once. Otherwise, that session's last will would replace
        the retained status when its keepalive expires.
        """
        identity = (socket.gethostname(), str(self._plant.config.data.resolve()), self._root_topic)
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return f"coald2{digest}"[:_CLIENT_ID_LENGTH]

    async def _publish_periodically(self) -> None:
        while True:
            readings = self._plant.readings
            for camera in readings.cameras:
                content = {"time": readings.time, "watchdog": readings.watchdog, **camera.to_json()}
                self.publish(camera.name, "values", content)
            # In a thread, because an alarm change may wait for the store's lock.
            await asyncio.to_thread(self._update_connection_alarm)
            await asyncio.sleep(_PUBLISH_PERIOD_SECONDS)

    def _update_connection_alarm(self) -> None:
        self._plant.alarms.update_condition(
            AlarmKey(NO_CAMERA, "link", "mqtt"),
            not self._client.is_connected(),
            time.time(),
            f"There is no link to the MQTT broker: {self._disconnect_reason}.",
            on_delay=_ALARM_ON_DELAY_SECONDS,
        )

    def _publish_status(self, status: str) -> paho.MQTTMessageInfo:
        message = self._client.publish(self._status_topic, status, qos=1, retain=True)
        if message.rc == paho.MQTT_ERR_QUEUE_SIZE:  # alarms fill the queue, which QoS 0 bypasses
            message = self._client.publish(self._status_topic, status, qos=0, retain=True)
        return message

    def _publish_alarm(self, alarm: Alarm) -> None:
        self.publish(alarm.camera, "alarm", alarm.to_json(), qos=1)

    def _on_connect(self, client: paho.Client, _userdata: Any, _flags: Any, reason_code: Any, _properties: Any) -> None:
        self._has_connect_reply = True
        if reason_code.is_failure:
            self._disconnect_reason = f"it says '{reason_code}'"
            return
        self._disconnect_reason = _NO_RESPONSE_REASON
        self._publish_status("online")
        for topic in self._subscribers:
            client.subscribe(topic)

    def _on_connect_fail(self, _client: paho.Client, _userdata: Any) -> None:
        # paho passes no error, but calls this while it handles one.
        self._disconnect_reason = _describe_connect_error(sys.exception())

    def _on_disconnect(
        self, _client: paho.Client, _userdata: Any, _flags: Any, reason_code: Any, _properties: Any
    ) -> None:
        if not self._has_connect_reply:
            self._disconnect_reason = _NO_RESPONSE_REASON if reason_code == "Keep alive timeout" else _CLOSED_REASON
        self._has_connect_reply = False

    def _on_message(self, _client: paho.Client, _userdata: Any, message: paho.MQTTMessage) -> None:
        if message.retain:  # a retained reading is out of date
            return
        for callback in self._subscribers.get(message.topic, ()):
            callback(bytes(message.payload))


def _create_tls_context(config: MqttConfig) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=config.authority)
    if config.authority:
        # A private CA made as in Mosquitto's manual has no keyUsage extension, which only the strict mode requires.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _describe_connect_error(error: BaseException | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is rejected ({error.verify_message.rstrip('.')}); check mqtt.authority and mqtt.host"
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        cause = getattr(error, "reason", None) or error.strerror
        return f"the TLS handshake failed ({cause}); check mqtt.port and mqtt.tls"
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be reached ({error.strerror})"
    return _NO_RESPONSE_REASON


def _disable_nagle_algorithm(_client: paho.Client, _userdata: Any, connection: Any) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
