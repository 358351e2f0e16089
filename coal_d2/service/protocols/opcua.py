"""A read-only OPC UA server for the tags, with their qualities as status codes."""

import asyncio
import hmac
import logging
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from asyncua import Node, Server, ua
from asyncua.common.connection import TransportLimits
from asyncua.crypto.permission_rules import SimpleRoleRuleset, User, UserRole

from coal_d2.service.config.network import OpcUaConfig, format_url_host
from coal_d2.service.plant import Plant
from coal_d2.service.protocols.listening import open_listening_socket
from coal_d2.service.protocols.opcua_certificate import load_identity
from coal_d2.service.protocols.opcua_deadband import install_deadband_filter
from coal_d2.service.tags import CLASS_PERCENT_TAG, SERVICE_ALARMS_TAG, TAGS, WATCHDOG_TAG, PlantReadings, Reading, Tag

NodePath = tuple[str, ...]

_NAMESPACE_URI = "urn:coal-d2"
_ENCRYPTED_POLICIES = (
    ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt,
    ua.SecurityPolicyType.Aes128Sha256RsaOaep_SignAndEncrypt,
    ua.SecurityPolicyType.Aes256Sha256RsaPss_SignAndEncrypt,
)
_STATUS_CODE_BY_QUALITY = {
    "good": ua.StatusCodes.Good,
    "stale": ua.StatusCodes.UncertainLastUsableValue,
    "bad": ua.StatusCodes.BadSensorFailure,
}
_MUTATING_REQUEST_TYPES = {
    ua.NodeId(ua.ObjectIds.WriteRequest_Encoding_DefaultBinary),
    ua.NodeId(ua.ObjectIds.CallRequest_Encoding_DefaultBinary),
}
_UNITS_NAMESPACE_URI = "http://www.opcfoundation.org/UA/units/un/cefact"
# The common code and the name of each unit in UNECE Recommendation 20.
_UNECE_UNITS = {
    "mm": ("MMT", "millimetre"),
    "%": ("P1", "percent"),
    "m/s": ("MTS", "metre per second"),
    "t/h": ("E18", "tonne per hour"),
    "t": ("TNE", "tonne (metric ton)"),
}
_MAX_MESSAGE_BYTES = 2**20
_CHUNK_BYTES = 65_535
_UPDATE_PERIOD_SECONDS = 0.5


class _ReadOnlyRuleset(SimpleRoleRuleset):
    def check_validity(self, user: User, action_type_id: Any, body: Any) -> bool:
        return action_type_id not in _MUTATING_REQUEST_TYPES and super().check_validity(user, action_type_id, body)


class _UserManager:
    """Accepts the configured user and password, or any client if no password is configured."""

    def __init__(self, config: OpcUaConfig) -> None:
        self._config = config

    def get_user(
        self, _server: Any, username: str | None = None, password: str | None = None, certificate: Any = None
    ) -> User | None:
        if self._config.password:
            expected_password = self._config.password.get_secret_value().encode()
            is_password_correct = hmac.compare_digest((password or "").encode(), expected_password)
            if not is_password_correct or username != self._config.user:
                return None
        return User(UserRole.User)


class _Variable(NamedTuple):
    path: NodePath
    description: str
    value: Any  # a `ua.Variant`
    status_code: int
    unit: str = ""


def _build_variable(path: NodePath, tag: Tag, reading: Reading) -> _Variable:
    if tag.is_integer:
        value = ua.Variant(int(reading.value or 0) % 2**32, ua.VariantType.UInt32)
    else:
        value = ua.Variant(math.nan if reading.value is None else float(reading.value), ua.VariantType.Double)
    status_code = _STATUS_CODE_BY_QUALITY[reading.quality]
    if reading.value is None and reading.quality == "good":
        status_code = ua.StatusCodes.GoodNoData
    return _Variable(path, tag.label, value, status_code, tag.unit)


def _iter_variables(readings: PlantReadings) -> Iterator[_Variable]:
    for tag, value in ((WATCHDOG_TAG, readings.watchdog), (SERVICE_ALARMS_TAG, readings.service_alarm_count)):
        yield _build_variable((tag.name,), tag, Reading(value, "good"))
    for camera in readings.cameras:
        camera_path = ("cameras", camera.name)
        state = ua.Variant(camera.state, ua.VariantType.String)
        yield _Variable((*camera_path, "state"), "The camera's state", state, ua.StatusCodes.Good)
        for tag in TAGS:
            yield _build_variable((*camera_path, tag.name), tag, camera.tags[tag.name])
        for class_name, reading in camera.class_percent.items():
            yield _build_variable((*camera_path, CLASS_PERCENT_TAG.name, class_name), CLASS_PERCENT_TAG, reading)


class _AddressSpace:
    """The server's nodes. Each is created on first use, because a custom model's classes are not known at startup."""

    def __init__(self, server: Server, namespace_index: int) -> None:
        self._server = server
        self._namespace_index = namespace_index
        self._nodes: dict[NodePath, Node] = {(): server.nodes.objects}

    async def write_readings(self, readings: PlantReadings) -> None:
        timestamp = datetime.fromtimestamp(readings.time, UTC)
        for variable in _iter_variables(readings):
            node = await self._ensure_variable_node(variable)
            status_code = ua.StatusCode(variable.status_code)
            data_value = ua.DataValue(variable.value, status_code, SourceTimestamp=timestamp, ServerTimestamp=timestamp)
            await self._server.write_attribute_value(node.nodeid, data_value)

    async def _ensure_object_node(self, path: NodePath) -> Node:
        if path not in self._nodes:
            parent = await self._ensure_object_node(path[:-1])
            self._nodes[path] = await parent.add_object_with_id(*self._make_identifiers(path))
        return self._nodes[path]

    async def _ensure_variable_node(self, variable: _Variable) -> Node:
        path = variable.path
        if path not in self._nodes:
            parent = await self._ensure_object_node(path[:-1])
            variant_type = variable.value.VariantType
            initial_value = ua.Variant(ua.get_default_value(variant_type), variant_type)
            node = await parent.add_variable_with_id(*self._make_identifiers(path), initial_value)
            description = ua.DataValue.from_python(ua.LocalizedText(variable.description))
            await node.write_attribute(ua.AttributeIds.Description, description)
            if variable.unit:
                await self._add_unit(node, variable)
            self._nodes[path] = node
        return self._nodes[path]

    async def _add_unit(self, node: Node, variable: _Variable) -> None:
        """Make `node` an AnalogUnitType variable, which has the property EngineeringUnits (OPC 10000-8)."""
        code, name = _UNECE_UNITS[variable.unit]
        unit = ua.EUInformation(
            NamespaceUri=_UNITS_NAMESPACE_URI,
            UnitId=int.from_bytes(code.encode()),
            DisplayName=ua.LocalizedText(variable.unit),
            Description=ua.LocalizedText(name),
        )
        node_id, _ = self._make_identifiers((*variable.path, "EngineeringUnits"))
        browse_name = ua.QualifiedName("EngineeringUnits", 0)
        value = ua.Variant(unit, ua.VariantType.ExtensionObject)
        await node.add_property_with_id(node_id, browse_name, value, ua.NodeId(ua.ObjectIds.EUInformation))
        reference_type = ua.NodeId(ua.ObjectIds.HasTypeDefinition)
        await node.delete_reference(ua.NodeId(ua.ObjectIds.BaseDataVariableType), reference_type, bidirectional=False)
        await node.add_reference(ua.NodeId(ua.ObjectIds.AnalogUnitType), reference_type, bidirectional=False)

    def _make_identifiers(self, path: NodePath) -> tuple[Any, Any]:
        """Return the node id and the browse name of `path`."""
        identifier = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in path)
        return ua.NodeId(identifier, self._namespace_index), ua.QualifiedName(path[-1], self._namespace_index)


async def _build_server(config: OpcUaConfig, plant: Plant) -> Server:
    policies = list(_ENCRYPTED_POLICIES)
    if config.allows_unencrypted:
        policies.append(ua.SecurityPolicyType.NoSecurity)
    max_chunk_count = _MAX_MESSAGE_BYTES // _CHUNK_BYTES + 1
    identity = load_identity(config, plant.config.data, plant.config.name)

    server = Server(user_manager=_UserManager(config))
    await server.init()
    server.set_endpoint(f"opc.tcp://{format_url_host(config.host)}:{config.port}/")
    server.set_server_name(f"coal-d2 {plant.config.name}")
    server.set_security_policy(policies, _ReadOnlyRuleset())
    server.set_identity_tokens([ua.UserNameIdentityToken if config.password else ua.AnonymousIdentityToken])
    server.limits = TransportLimits(_CHUNK_BYTES, _CHUNK_BYTES, max_chunk_count, _MAX_MESSAGE_BYTES)
    server.iserver.certificate = identity.certificate
    server.iserver.private_key = identity.private_key
    await server.set_application_uri(identity.application_uri)
    install_deadband_filter(server)
    return server


async def _update_periodically(address_space: _AddressSpace, plant: Plant) -> None:
    while True:
        await asyncio.sleep(_UPDATE_PERIOD_SECONDS)
        await address_space.write_readings(plant.readings)


@asynccontextmanager
async def run_opcua_server(config: OpcUaConfig, plant: Plant) -> AsyncIterator[None]:
    """Serve the plant's readings for the duration of the context."""
    logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # it logs every rejected request
    # Before the certificate is created, so that it never has a mistyped address.
    open_listening_socket("opcua", config.host, config.port).close()
    server = await _build_server(config, plant)
    address_space = _AddressSpace(server, await server.register_namespace(_NAMESPACE_URI))
    await address_space.write_readings(plant.readings)
    await server.start()
    update_task = asyncio.create_task(_update_periodically(address_space, plant))
    try:
        yield
    finally:
        update_task.cancel()
        await server.stop()
