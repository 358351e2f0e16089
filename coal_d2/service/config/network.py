"""The `[web]`, `[opcua]`, `[modbus]` and `[mqtt]` sections of `plant.toml`."""

import ipaddress
from typing import Self

from pydantic import Field, SecretStr, model_validator

from coal_d2.service.config.fields import Name, Password, PemCertificateFile, Port, ReadableFile, StrictModel, Topic

_DEFAULT_HOST = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_url_host(host: str) -> str:
    """Return `host` as it is written in a URL, where an IPv6 address is in brackets."""
    return f"[{host}]" if ":" in host else host


class SecureServerConfig(StrictModel):
    """The keys common to the servers that support a password and a certificate."""

    host: Name = _DEFAULT_HOST
    user: Name = "admin"
    password: Password | None = None
    certificate: ReadableFile | None = None
    key: ReadableFile | None = None

    @model_validator(mode="after")
    def _validate_key_pair(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("set both certificate and key, or neither")
        return self


class WebConfig(SecureServerConfig):
    port: Port = 8080
    names: list[Name] = Field(default=[])

    @model_validator(mode="after")
    def _require_password_for_remote_access(self) -> Self:
        is_local_only = all(is_loopback(host) for host in (self.host, *self.names))
        if not is_local_only and not self.password:
            raise ValueError("other machines can reach the page under this host or these names; set a password")
        return self


class OpcUaConfig(SecureServerConfig):
    port: Port = 4840
    unencrypted: bool | None = None

    @model_validator(mode="after")
    def _require_password_for_remote_access(self) -> Self:
        if not is_loopback(self.host) and not self.password:
            raise ValueError("other machines can reach the server under this host; set a password")
        return self

    @property
    def allows_unencrypted(self) -> bool:
        return is_loopback(self.host) if self.unencrypted is None else self.unencrypted


class ModbusConfig(StrictModel):
    host: Name = _DEFAULT_HOST
    port: Port = 5020


class MqttConfig(StrictModel):
    host: Name = _DEFAULT_HOST
    port: Port | None = None
    user: str | None = None
    password: SecretStr | None = None
    tls: bool = False
    authority: PemCertificateFile | None = None
    prefix: Topic = "coal-d2"

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> Self:
        if self.authority and not self.tls:
            raise ValueError("authority requires tls = true")
        if self.password and not self.user:
            raise ValueError("password requires user")
        return self

    @property
    def effective_port(self) -> int:
        return self.port or (8883 if self.tls else 1883)
