"""ASGI middleware that checks the host, origin, body size and credentials of every request."""

import base64
import hmac
import ipaddress
import socket
import time
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coal_d2.service.config.network import WebConfig, is_loopback

_MAX_BODY_BYTES = 16_384
_MAX_CONTENT_LENGTH_DIGITS = 9
_MAX_LOGIN_FAILURES = 10  # per client and window
_LOGIN_WINDOW_SECONDS = 60
_MAX_TRACKED_CLIENTS = 1000
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_CHALLENGE_HEADERS = {"www-authenticate": 'Basic realm="coal-d2", charset="UTF-8"'}


class _LoginFailures(NamedTuple):
    window_start: float
    failure_count: int


class SecurityMiddleware:
    """Rejects a request before it reaches a route of `app`, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, config: WebConfig) -> None:
        self._app = app
        self._config = config
        host_names = list(config.names)
        if not is_loopback(config.host):
            host_names += [config.host, socket.gethostname()]
        self._allowed_host_names = {name.casefold() for name in host_names}
        self._login_failures: dict[str, _LoginFailures] = {}  # by client address

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        handler = self._check_request(scope) or self._app
        await handler(scope, receive, send_with_security_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        """Return an error response, or None if the request is allowed."""
        headers = Headers(scope=scope)
        host = headers.get("host", "").casefold()
        if not self._is_allowed_host(host):
            return _build_error(HTTPStatus.BAD_REQUEST, "the Host header is not allowed; add the name to web.names")
        # Following a link from another site is harmless, because the page's HTML contains no data.
        if _is_cross_origin(headers, host) and not _is_page_navigation(scope, headers):
            return _build_error(HTTPStatus.FORBIDDEN, "cross-origin requests are not allowed")
        if not _has_allowed_body_size(headers):
            detail = f"a request body requires a Content-Length of at most {_MAX_BODY_BYTES} bytes"
            return _build_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
        if scope["path"] == "/healthz":
            return None
        return self._check_credentials(scope, headers)

    def _is_allowed_host(self, host: str) -> bool:
        """Prevent DNS rebinding, which requires a host name under another site's control rather than an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in self._allowed_host_names:
            return True
        return _is_ip_address(name) and not is_loopback(self._config.host)

    def _check_credentials(self, scope: Scope, headers: Headers) -> Response | None:
        if self._config.password is None:
            return None
        client_address = scope["client"][0] if scope.get("client") else ""
        failures = self._get_login_failures(client_address)
        if failures.failure_count >= _MAX_LOGIN_FAILURES:
            return _build_error(HTTPStatus.TOO_MANY_REQUESTS, "too many wrong passwords; wait a minute")

        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        expected = base64.b64encode(f"{self._config.user}:{self._config.password.get_secret_value()}".encode())
        if scheme.casefold() == "basic" and hmac.compare_digest(credentials.encode(), expected):
            return None
        if credentials:
            self._login_failures[client_address] = failures._replace(failure_count=failures.failure_count + 1)
            if len(self._login_failures) > _MAX_TRACKED_CLIENTS:
                del self._login_failures[next(iter(self._login_failures))]
        return _build_error(HTTPStatus.UNAUTHORIZED, "a valid user and password are required", _CHALLENGE_HEADERS)

    def _get_login_failures(self, client_address: str) -> _LoginFailures:
        """Return the client's failures in its current window, which is new if the previous one has expired."""
        now = time.monotonic()
        failures = self._login_failures.get(client_address)
        if failures is None or now - failures.window_start >= _LOGIN_WINDOW_SECONDS:
            return _LoginFailures(window_start=now, failure_count=0)
        return failures


def _build_error(status: HTTPStatus, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status.value, headers)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_page_navigation(scope: Scope, headers: Headers) -> bool:
    is_document = headers.get("sec-fetch-dest", "document") == "document"
    return scope["method"] in ("GET", "HEAD") and scope["path"] == "/" and is_document


def _is_cross_origin(headers: Headers, host: str) -> bool:
    # Browsers send Sec-Fetch-Site only to HTTPS and loopback origins, so Origin and Referer are checked too.
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    for header_name in ("origin", "referer"):
        if header_name in headers:
            url_without_scheme = headers[header_name].casefold().partition("://")[2]
            if url_without_scheme.partition("/")[0] != host:
                return True
    return False


def _has_allowed_body_size(headers: Headers) -> bool:
    if "transfer-encoding" in headers:
        return False
    length = headers.get("content-length", "0")
    return len(length) <= _MAX_CONTENT_LENGTH_DIGITS and length.isdigit() and int(length) <= _MAX_BODY_BYTES
