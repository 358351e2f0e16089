from ipaddress import ip_address

import pytest
from certificates import create_key_pair, write_encrypted_key
from cryptography import x509
from service_helpers import PASSWORD

from coal_d2 import CoalError
from coal_d2.service.config.network import OpcUaConfig
from coal_d2.service.protocols.opcua_certificate import load_identity


def load_certificate(directory, host):
    return load_identity(OpcUaConfig(host=host, password=PASSWORD), directory, "North plant").certificate


def test_certificate_names_the_organization(tmp_path):
    assert "O=North plant" in load_certificate(tmp_path, "127.0.0.1").subject.rfc4514_string()


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("127.0.0.2", x509.IPAddress(ip_address("127.0.0.2"))),
        ("0.0.0.0", x509.IPAddress(ip_address("127.0.0.1"))),
        ("localhost", x509.DNSName("localhost")),
    ],
)
def test_certificate_has_the_endpoint_address(tmp_path, host, name):
    certificate = load_certificate(tmp_path, host)
    assert name in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value


def test_certificate_is_kept_with_a_warning_when_the_address_changes(tmp_path, caplog):
    certificate = load_certificate(tmp_path, "127.0.0.1")
    assert caplog.text == ""
    assert load_certificate(tmp_path, "127.0.0.2") == certificate
    assert "lacks the address 127.0.0.2" in caplog.text


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    valid = create_key_pair(directory, "valid", "URI:urn:plant:belts")
    other = create_key_pair(directory, "other")
    return {path.name: path for path in (*valid, *other, write_encrypted_key(valid.key))}


def test_application_uri_is_that_of_the_configured_certificate(files, tmp_path):
    config = OpcUaConfig(certificate=files["valid.crt"], key=files["valid.key"])
    assert load_identity(config, tmp_path, "plant").application_uri == "urn:plant:belts"


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("valid.crt", "other.key", "other.key is not the key of .*valid.crt"),
        ("valid.crt", "valid.encrypted", "has a passphrase"),
        ("valid.crt", "valid.crt", "is not a private key"),
        ("valid.key", "valid.key", "is not a certificate"),
        ("other.crt", "other.key", "has no application URI"),
    ],
)
def test_error_names_the_cause(files, tmp_path, certificate, key, message):
    with pytest.raises(CoalError, match=message):
        load_identity(OpcUaConfig(certificate=files[certificate], key=files[key]), tmp_path, "plant")
