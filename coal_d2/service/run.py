"""The service's entry point, which starts and stops its components."""

import asyncio
import logging
import socket
import sqlite3
import ssl
import threading
from contextlib import AsyncExitStack, closing, nullcontext

import uvicorn

from coal_d2.io.output import lock_directory
from coal_d2.service.config import PlantConfig
from coal_d2.service.config.network import WebConfig, format_url_host, is_loopback
from coal_d2.service.messages import ModelLoader
from coal_d2.service.plant import Plant
from coal_d2.service.protocols.listening import open_listening_socket
from coal_d2.service.protocols.mqtt import MqttClient
from coal_d2.service.protocols.sorter import SorterGateway
from coal_d2.service.store import DATABASE_FILE_NAME, Store
from coal_d2.service.store.store import build_open_error
from coal_d2.service.web.app import create_app
from coal_d2.service.web.security import SecurityMiddleware
from coal_d2.service.worker import load_segmenter
from coal_d2.utils.errors import CoalError
from coal_d2.utils.signals import defer_interrupts

logger = logging.getLogger(__name__)

_MAX_HTTP_CONNECTIONS = 500
_STOP_POLL_SECONDS = 0.1
_KEY_MISMATCH_REASONS = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")  # the second is for another key type


def serve(config: PlantConfig, load_model: ModelLoader = load_segmenter, stop: threading.Event | None = None) -> None:
    """Run the service until it is stopped.

    Args:
        config: the result of `read_config`.
        load_model: called with a `CameraConfig` and a thread count, and returns a callable that maps a BGR image of
            shape (H, W, 3) to `Lumps`. It is also called in each camera's worker process, so it must be importable.
        stop: an event that stops the service. If None, SIGINT and SIGTERM stop it.
    """
    with (
        nullcontext(stop) if stop else defer_interrupts() as stop_event,
        _open_web_socket(config.web) as listening_socket,
        lock_directory(config.data),
        closing(Store(config.data / DATABASE_FILE_NAME)) as store,
    ):
        try:
            plant = Plant(config, store, load_model)
        except sqlite3.Error as error:
            raise build_open_error(config.data / DATABASE_FILE_NAME, error) from None
        asyncio.run(_run_until_stopped(plant, listening_socket, stop_event))


def _open_web_socket(config: WebConfig) -> socket.socket:
    listening_socket = open_listening_socket("web", config.host, config.port)
    listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening_socket


def _describe_tls_error(config: WebConfig, error: ssl.SSLError) -> str:
    if error.reason in _KEY_MISMATCH_REASONS:
        return f"web.key: {config.key} is not the key of {config.certificate}; use a matching pair"
    if config.key and b"ENCRYPTED" in config.key.read_bytes():
        return f"web.key: {config.key} has a passphrase; remove it with `openssl pkey`"
    return f"web.certificate: cannot be loaded ({error.reason or 'invalid format'}); use a certificate and key in PEM"


def _build_web_server(plant: Plant) -> uvicorn.Server:
    config = plant.config.web
    uvicorn_config = uvicorn.Config(
        SecurityMiddleware(create_app(plant), config),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=_MAX_HTTP_CONNECTIONS,
        timeout_graceful_shutdown=2,
        ssl_certfile=config.certificate,
        ssl_keyfile=config.key,
        ssl_keyfile_password="-",  # without one, OpenSSL prompts on the terminal for an encrypted key
    )
    try:
        uvicorn_config.load()
    except ssl.SSLError as error:
        raise CoalError(_describe_tls_error(config, error)) from None
    server = uvicorn.Server(uvicorn_config)
    # `serve` handles the signals.
    server.capture_signals = nullcontext  # type: ignore[method-assign, assignment]
    return server


async def _start_protocols(plant: Plant, stack: AsyncExitStack) -> None:
    """Start the configured protocols, which stop when `stack` exits."""
    config = plant.config
    mqtt_client = MqttClient(config.mqtt, plant) if config.mqtt else None
    SorterGateway(plant, mqtt_client).start()
    # These libraries are slow to import, so each is imported only if it is configured.
    if config.modbus:
        from coal_d2.service.protocols.modbus import run_modbus_server

        await stack.enter_async_context(run_modbus_server(config.modbus, plant))
    if config.opcua:
        from coal_d2.service.protocols.opcua import run_opcua_server

        await stack.enter_async_context(run_opcua_server(config.opcua, plant))
    if mqtt_client:
        await stack.enter_async_context(mqtt_client.run())


def _log_web_address(config: WebConfig) -> None:
    scheme = "https" if config.certificate else "http"
    logger.info("The page is at %s://%s:%d/", scheme, format_url_host(config.host), config.port)
    if not is_loopback(config.host) and not config.certificate:
        logger.warning("web.certificate is not set, so the password crosses the network unencrypted")


async def _run_until_stopped(plant: Plant, listening_socket: socket.socket, stop_event: threading.Event) -> None:
    web_server = _build_web_server(plant)
    async with AsyncExitStack() as stack:
        await _start_protocols(plant, stack)
        plant.start()
        stack.push_async_callback(asyncio.to_thread, plant.stop)
        web_task = asyncio.create_task(web_server.serve([listening_socket]))
        _log_web_address(plant.config.web)
        while not stop_event.is_set() and plant.is_alive and not web_task.done():
            await asyncio.sleep(_STOP_POLL_SECONDS)
        web_server.should_exit = True
        await web_task
    if not stop_event.is_set():
        raise CoalError("the service failed unexpectedly; restart it")
