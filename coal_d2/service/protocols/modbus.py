"""A read-only Modbus TCP server for the tags. docs/links.md has the register map."""

import logging
import math
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pymodbus.constants import ExcCodes
from pymodbus.pdu import ModbusPdu
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from coal_d2.service.config.network import ModbusConfig
from coal_d2.service.plant import Plant
from coal_d2.service.protocols.listening import open_listening_socket
from coal_d2.service.tags import CLASS_PERCENT_TAG, QUALITIES, TAGS, CameraReadings, PlantReadings, Tag

_REGISTER_MAP_VERSION = 1
# The service has the first block of registers, and each camera has one of the following blocks.
# In a camera's block, slot i has its value in registers 2i and 2i + 1, and its quality in _QUALITY_OFFSET + i.
_BLOCK_SIZE = 200
_QUALITY_OFFSET = 100
_FIRST_CLASS_SLOT = 34
_MAX_CLASS_COUNT = 16
_MAX_FLOAT_VALUE = 1e38  # representable as float32
_MAX_CONNECTIONS = 20
_IDLE_TIMEOUT_SECONDS = 600
_READ_FUNCTION_CODES = (3, 4)  # holding registers and input registers
_EXCEPTION_FLAG = 0x80  # set in the function code of a request that pymodbus could not decode


def encode_registers(readings: PlantReadings) -> list[int]:
    """Return the 16-bit values of all registers, from address 0."""
    header = [readings.watchdog % 2**16, _REGISTER_MAP_VERSION, len(readings.cameras), readings.service_alarm_count]
    registers = header + [0] * (_BLOCK_SIZE - len(header))
    for camera in readings.cameras:
        registers.extend(_encode_camera_block(camera))
    return registers


def _encode_camera_block(camera: CameraReadings) -> list[int]:
    slots = [(index, tag, camera.tags[tag.name]) for index, tag in enumerate(TAGS)]
    class_readings = list(camera.class_percent.values())[:_MAX_CLASS_COUNT]
    for index, reading in enumerate(class_readings, _FIRST_CLASS_SLOT):
        slots.append((index, CLASS_PERCENT_TAG, reading))

    block = [0] * _BLOCK_SIZE
    for index, tag, reading in slots:
        block[2 * index : 2 * index + 2] = _encode_value(tag, reading.value)
        block[_QUALITY_OFFSET + index] = QUALITIES.index(reading.quality)
    return block


def _encode_value(tag: Tag, value: float | None) -> tuple[int, ...]:
    """Return a uint32 or a float32 as two registers, high word first."""
    if tag.is_integer:
        packed = struct.pack(">I", int(value or 0) % 2**32)
    else:
        packed = struct.pack(">f", math.nan if value is None else min(value, _MAX_FLOAT_VALUE))
    return struct.unpack(">HH", packed)


def _reject_other_functions(is_response: bool, pdu: ModbusPdu) -> ModbusPdu:
    """Replace a request that does not read registers with an exception, which the server sends as its response.

    pymodbus answers the file, FIFO and diagnostic functions by itself, without consulting the device.
    """
    if is_response or pdu.function_code & ~_EXCEPTION_FLAG in _READ_FUNCTION_CODES:
        return pdu
    return pdu.respondExp(ExcCodes.ILLEGAL_FUNCTION)


@asynccontextmanager
async def run_modbus_server(config: ModbusConfig, plant: Plant) -> AsyncIterator[None]:
    """Serve the plant's readings for the duration of the context."""

    async def handle_request(
        _function_code: int, _base_address: int, _address: int, _count: int, registers: list[int], _values: object
    ) -> None:
        current_registers = encode_registers(plant.readings)
        registers[: len(current_registers)] = current_registers

    logging.getLogger("pymodbus").setLevel(logging.CRITICAL)  # it logs every malformed packet
    register_count = len(encode_registers(plant.readings))
    register_block = SimData(0, register_count, datatype=DataType.REGISTERS)
    server = ModbusTcpServer(
        SimDevice(0, [register_block], action=handle_request),
        address=(config.host, config.port),
        trace_pdu=_reject_other_functions,
        max_connections=_MAX_CONNECTIONS,
        max_silence=_IDLE_TIMEOUT_SECONDS,
    )
    open_listening_socket("modbus", config.host, config.port).close()  # pymodbus hides the cause of a failure
    await server.serve_forever(background=True)
    try:
        yield
    finally:
        await server.shutdown()
