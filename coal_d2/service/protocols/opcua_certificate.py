"""The OPC UA server's application instance certificate, as specified in OPC 10000-6, section 6.2.2."""

import ipaddress
import logging
import socket
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import psutil
from asyncua.crypto import cert_gen
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from coal_d2.io.files import write_atomically, write_bytes
from coal_d2.service.config.network import OpcUaConfig
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

_VALIDITY_DAYS = 3650
_PEM_MARKER = b"-----BEGIN"


class ServerIdentity(NamedTuple):
    certificate: x509.Certificate
    private_key: RSAPrivateKey
    application_uri: str


def load_identity(config: OpcUaConfig, data_directory: Path, plant_name: str) -> ServerIdentity:
    """Return the configured certificate and key, or else a self-signed pair in `data_directory`.

    That pair is created once, with `plant_name` as its organization. It is never replaced, because clients trust it.
    """
    if config.certificate and config.key:
        return _read_identity(config.certificate, config.key)

    certificate_path = data_directory / "opcua-certificate.der"
    key_path = data_directory / "opcua-key.pem"
    if not (certificate_path.exists() and key_path.exists()):
        _create_self_signed_certificate(certificate_path, key_path, config.host, plant_name)
    identity = _read_identity(certificate_path, key_path)
    if defects := _find_defects(identity.certificate, config.host):
        logger.warning(
            "%s: clients may reject it, because it %s; delete it to get a new one, which they must trust again",
            certificate_path,
            " and ".join(defects),
        )
    return identity


def _create_self_signed_certificate(certificate_path: Path, key_path: Path, host: str, plant_name: str) -> None:
    hostname = socket.gethostname()
    application_uri = x509.UniformResourceIdentifier(f"urn:coal-d2:{quote(hostname)}")
    addresses = dict.fromkeys([hostname, *_list_endpoint_addresses(host)])
    private_key = cert_gen.generate_private_key()
    certificate = cert_gen.generate_self_signed_app_certificate(
        private_key,
        common_name="coal-d2",
        names={"organizationName": plant_name},
        subject_alt_names=[application_uri, *map(_to_alternative_name, addresses)],
        extended=[x509.ExtendedKeyUsageOID.SERVER_AUTH],
        days=_VALIDITY_DAYS,
    )
    certificate_path.unlink(missing_ok=True)  # an interruption must not leave it beside another key
    with write_atomically(key_path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(cert_gen.dump_private_key_as_pem(private_key))
    write_bytes(certificate_path, certificate.public_bytes(serialization.Encoding.DER))


def _list_endpoint_addresses(host: str) -> list[str]:
    """Return the addresses at which clients reach a server that listens on `host`."""
    family = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}.get(host)
    if family is None:
        return [host]
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    return [entry.address for entry in entries if entry.family == family and "%" not in entry.address]  # no link-local


def _to_alternative_name(address: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(address))
    except ValueError:
        return x509.DNSName(address.encode("idna").decode())


def _find_defects(certificate: x509.Certificate, host: str) -> list[str]:
    defects = []
    if not certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATION_NAME):
        defects.append("names no organization")
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    for address in _list_endpoint_addresses(host):
        if _to_alternative_name(address) not in names:
            defects.append(f"lacks the address {address}")
    if not certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc:
        defects.append("is not valid at this date")
    return defects


def _read_identity(certificate_path: Path, key_path: Path) -> ServerIdentity:
    certificate = _read_certificate(certificate_path)
    private_key = _read_private_key(key_path)
    if private_key.public_key() != certificate.public_key():
        raise CoalError(f"opcua.key: {key_path} is not the key of {certificate_path}; use a matching pair")
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        application_uri = names.get_values_for_type(x509.UniformResourceIdentifier)[0]
    except (x509.ExtensionNotFound, IndexError):
        raise CoalError(
            f"opcua.certificate: {certificate_path} has no application URI; issue it with a URI in subjectAltName"
        ) from None
    return ServerIdentity(certificate, private_key, application_uri)


def _read_certificate(path: Path) -> x509.Certificate:
    content = path.read_bytes()
    load_certificate = x509.load_pem_x509_certificate if _PEM_MARKER in content else x509.load_der_x509_certificate
    try:
        return load_certificate(content)
    except ValueError:
        raise CoalError(f"opcua.certificate: {path} is not a certificate; use a PEM or DER file") from None


def _read_private_key(path: Path) -> RSAPrivateKey:
    content = path.read_bytes()
    load_key = serialization.load_pem_private_key if _PEM_MARKER in content else serialization.load_der_private_key
    try:
        private_key = load_key(content, password=None)
    except TypeError:
        raise CoalError(f"opcua.key: {path} has a passphrase; remove it with `openssl pkey`") from None
    except ValueError:
        raise CoalError(f"opcua.key: {path} is not a private key; use a PEM or DER file") from None
    if not isinstance(private_key, RSAPrivateKey):
        raise CoalError(f"opcua.key: {path} is not an RSA key, which the security policies require; use one")
    return private_key
