"""The Modbus server, with mbpoll as an independent client."""

import math
import re
import socket
import struct
import subprocess

import pytest
from helpers import ROOT
from service_helpers import require_program, wait_until

from coal_d2.service.tags import TAGS

# mbpoll's names for the register tables.
INPUT = "3"
HOLDING = "4"
WATCHDOG_ADDRESS = 0
CAMERA_COUNT_ADDRESS = 2
WORKING_CAMERA_ADDRESS = 200
OFFLINE_CAMERA_ADDRESS = 400


def run_mbpoll(service, address, data_type, *values_to_write):
    arguments = ["-1", "-0", "-B", "-p", service.modbus_port, "-r", address, "-t", data_type, "127.0.0.1"]
    command = [require_program("mbpoll"), *map(str, arguments), *map(str, values_to_write)]
    return subprocess.run(command, capture_output=True, text=True)


def read_register(service, address, data_type):
    output = run_mbpoll(service, address, data_type).stdout
    return float(re.search(r"\]:\s+(\S+)", output)[1])


def read_documented_offsets():
    """Return the (value, quality) register offsets by tag name."""
    rows = re.findall(r"^\| `(\w+)` \|.*\| (\d+) \| (\d+) \|$", (ROOT / "docs/links.md").read_text(), re.MULTILINE)
    return {name: (int(value_offset), int(quality_offset)) for name, value_offset, quality_offset in rows}


def test_documented_offsets_follow_the_tag_order():
    offsets = read_documented_offsets()
    assert [offsets[tag.name] for tag in TAGS] == [(2 * index, 100 + index) for index in range(len(TAGS))]


def test_good_value_is_a_float_with_quality_0(service):
    value_offset, quality_offset = read_documented_offsets()["d50_mm"]
    assert 30 < read_register(service, WORKING_CAMERA_ADDRESS + value_offset, f"{INPUT}:float") < 46
    assert read_register(service, WORKING_CAMERA_ADDRESS + quality_offset, HOLDING) == 0


def test_bad_value_is_nan_with_quality_2(service):
    value_offset, quality_offset = read_documented_offsets()["d50_mm"]
    assert math.isnan(read_register(service, OFFLINE_CAMERA_ADDRESS + value_offset, f"{HOLDING}:float"))
    assert read_register(service, OFFLINE_CAMERA_ADDRESS + quality_offset, INPUT) == 2


def test_state_code_is_an_integer(service):
    value_offset, _ = read_documented_offsets()["state_code"]
    assert read_register(service, OFFLINE_CAMERA_ADDRESS + value_offset, f"{HOLDING}:int") == 4  # lost


def test_watchdog_increments(service):
    initial_value = read_register(service, WATCHDOG_ADDRESS, HOLDING)
    wait_until(lambda: read_register(service, WATCHDOG_ADDRESS, HOLDING) > initial_value, "the watchdog to increment")


def test_write_is_rejected(service):
    assert "Illegal function" in run_mbpoll(service, CAMERA_COUNT_ADDRESS, HOLDING, 9).stderr
    assert read_register(service, CAMERA_COUNT_ADDRESS, HOLDING) == 2


def send_request(service, pdu):
    """Send a request in a Modbus TCP frame, and return the response's PDU."""
    transaction_id = 0x1234
    unit_id = 7
    with socket.create_connection(("127.0.0.1", service.modbus_port), timeout=30) as connection:
        connection.sendall(struct.pack(">HHHB", transaction_id, 0, len(pdu) + 1, unit_id) + pdu)
        with connection.makefile("rb") as stream:
            *identifiers, length, response_unit_id = struct.unpack(">HHHB", stream.read(7))
            assert (*identifiers, response_unit_id) == (transaction_id, 0, unit_id)
            return stream.read(length - 1)


@pytest.mark.parametrize(
    "request_hex",
    [
        "01 0000 0001",
        "02 0000 0001",
        "05 0000 ff00",
        "06 0002 0009",
        "06 ffff 0009",
        "07",
        "08 0000 a537",
        "08 0004 0000",  # would put the server into listen-only mode
        "0b",
        "0c",
        "0f 0000 0001 01 01",
        "10 0002 0001 02 0009",
        "10 0002 0000 00",
        "11",
        "14 07 06 0004 0001 0002",
        "15 09 06 0004 0007 0001 06af",
        "16 0004 00f2 0025",
        "17 0000 0001 0002 0001 02 0009",
        "18 04de",
        "2b 0e 01 00",
        "41 00",
    ],
)
def test_every_other_function_is_illegal(service, request_hex):
    request = bytes.fromhex(request_hex)
    assert send_request(service, request) == bytes([request[0] | 0x80, 1])


@pytest.mark.parametrize(
    ("request_hex", "response_hex"),
    [
        ("03 0257 0001", "03 02 0000"),  # the last register
        ("03 0257 0002", "83 02"),
        ("04 0258 0001", "84 02"),
        ("03 0000 0000", "83 03"),
        ("04 0000 007e", "84 03"),
    ],
)
def test_read_has_the_specified_limits(service, request_hex, response_hex):
    assert send_request(service, bytes.fromhex(request_hex)) == bytes.fromhex(response_hex)
