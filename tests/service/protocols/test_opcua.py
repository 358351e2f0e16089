import asyncio

import pytest
from asyncua import Client, ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.security_policies import SecurityPolicyBasic256Sha256
from cryptography.x509.oid import ExtendedKeyUsageOID
from service_helpers import PASSWORD, SPECIAL_NAME, find_free_port, is_listening, run_service_thread, wait_until

NAMESPACE_INDEX = 2


def call_node(port, node_path, action, *, certificate_directory=None, password=None):
    """Return the result of `action(node)` in a new session, which is encrypted if it has a `certificate_directory`."""

    async def run_session():
        client = Client(f"opc.tcp://127.0.0.1:{port}/", timeout=30)
        if certificate_directory:
            key_path = certificate_directory / "client.pem"
            certificate_path = certificate_directory / "client.der"
            key_usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
            await setup_self_signed_certificate(
                key_path, certificate_path, client.application_uri, "test", key_usages, {}
            )
            await client.set_security(SecurityPolicyBasic256Sha256, str(certificate_path), str(key_path))
        if password:
            client.set_user("admin")
            client.set_password(password)
        async with client:
            return await action(client.get_node(ua.NodeId(node_path, NAMESPACE_INDEX)))

    return asyncio.run(run_session())


def read_node(port, node_path, **options):
    return call_node(port, node_path, lambda node: node.read_data_value(raise_on_bad_status=False), **options)


@pytest.fixture(scope="module", params=["unencrypted", "encrypted"])
def session_options(request, tmp_path_factory):
    if request.param == "unencrypted":
        return {}
    return {"certificate_directory": tmp_path_factory.mktemp("client")}


def test_good_value_has_a_good_status(service, session_options):
    node_path = f"cameras/{SPECIAL_NAME.replace('/', '%2F')}/d50_mm"
    data_value = read_node(service.opcua_port, node_path, **session_options)
    assert 30 < data_value.Value.Value < 46
    assert data_value.StatusCode.is_good()


def test_bad_value_has_a_sensor_failure_status(service, session_options):
    data_value = read_node(service.opcua_port, "cameras/offline/d50_mm", **session_options)
    assert data_value.Value.Value is None
    assert data_value.StatusCode.name == "BadSensorFailure"


def test_write_is_rejected(service, session_options):
    def write_zero(node):
        return node.write_value(0, ua.VariantType.UInt32)

    with pytest.raises(ua.uaerrors.BadUserAccessDenied):
        call_node(service.opcua_port, "watchdog", write_zero, **session_options)


def test_private_key_is_readable_only_by_its_owner(service):
    assert (service.data_directory / "opcua-key.pem").stat().st_mode & 0o077 == 0


@pytest.fixture(scope="module")
def secured_port(disc_video, tmp_path_factory):
    """The port of a server that requires a password and encryption."""
    opcua = {"port": find_free_port(), "password": PASSWORD, "unencrypted": False}
    cameras = [{"name": "a", "source": disc_video}]
    with run_service_thread(tmp_path_factory.mktemp("secured"), cameras=cameras, opcua=opcua):
        wait_until(lambda: is_listening(opcua["port"]), "the OPC UA server")
        yield opcua["port"]


def test_correct_password_is_accepted(secured_port, tmp_path):
    assert read_node(secured_port, "watchdog", certificate_directory=tmp_path, password=PASSWORD).Value.Value > 0


def test_wrong_password_is_rejected(secured_port, tmp_path):
    with pytest.raises(ua.UaError):
        read_node(secured_port, "watchdog", certificate_directory=tmp_path, password="a wrong one")


def test_unencrypted_session_is_rejected_if_the_client_ignores_the_endpoints(secured_port, monkeypatch):
    monkeypatch.setattr(Client, "find_endpoint", staticmethod(lambda endpoints, *_: endpoints[0]))
    monkeypatch.setattr(Client, "_encrypt_password", lambda _client, password, _policy: (password.encode(), None))
    with pytest.raises(ua.uaerrors.BadSecurityPolicyRejected):
        read_node(secured_port, "watchdog", password=PASSWORD)


def test_tag_has_engineering_units(service):
    async def read_unit(node):
        unit_node = await node.get_child_from_string("0:EngineeringUnits")
        return await node.read_type_definition(), await unit_node.read_value()

    type_definition, unit = call_node(service.opcua_port, "cameras/offline/d50_mm", read_unit)
    assert type_definition == ua.NodeId(ua.ObjectIds.AnalogUnitType)
    assert (unit.DisplayName.Text, unit.UnitId) == ("mm", 5066068)  # the bytes of its UNECE code, "MMT"
