"""Subscriptions, with asyncua's client and, if the package `o6` is installed, with that of open62541."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
from service_helpers import find_free_port, make_plant, run_in_event_loop

from coal_d2.service.config.network import OpcUaConfig
from coal_d2.service.protocols import opcua
from coal_d2.service.tags import Reading

# Each script prints the status code and the value of every notification of D50, with a deadband of 5.
ASYNCUA_CLIENT = """
import asyncio, sys
from asyncua import Client, ua

class Handler:
    def datachange_notification(self, node, value, data):
        print(data.monitored_item.Value.StatusCode.value, value, flush=True)

async def main():
    async with Client(sys.argv[1], timeout=30) as client:
        subscription = await client.create_subscription(20, Handler())
        node = client.get_node(ua.NodeId("cameras/a/d50_mm", 2))
        await subscription.deadband_monitor(node, 5, queuesize=100)
        await asyncio.sleep(60)

asyncio.run(main())
"""
OPEN62541_CLIENT = """
import sys, time
from o6 import Client
from o6.ns.ns0 import datatypes

def print_notification(data_value):
    print(int(data_value.status or 0), data_value.value, flush=True)

change_filter = datatypes.DataChangeFilter()
change_filter.trigger = datatypes.DataChangeTrigger.STATUS_VALUE
change_filter.deadbandType = 1
change_filter.deadbandValue = 5
with Client(sys.argv[1]) as client:
    client.monitor("ns=2;s=cameras/a/d50_mm", print_notification, valueOnly=False, filter=change_filter, queueSize=100)
    time.sleep(60)
"""
GOOD = 0
GOOD_NO_DATA = 0x00A50000
UNCERTAIN_LAST_USABLE_VALUE = 0x40900000
BAD_SENSOR_FAILURE = 0x808C0000
requires_open62541 = pytest.mark.skipif(not find_spec("o6"), reason="o6, a client built on open62541, is not installed")


class ScriptedPlant:
    """Its D50 takes the next of `pending_readings` each time that the server reads it."""

    def __init__(self, data_directory):
        plant = make_plant(data_directory)
        self.config = plant.config
        self.pending_readings = []
        self._initial_readings = plant.readings
        self._reading = Reading(None, "good")

    @property
    def readings(self):
        if self.pending_readings:
            self._reading = self.pending_readings.pop(0)
        (camera,) = self._initial_readings.cameras
        return self._initial_readings._replace(cameras=[replace(camera, tags={**camera.tags, "d50_mm": self._reading})])


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(ASYNCUA_CLIENT, id="asyncua"),
        pytest.param(OPEN62541_CLIENT, id="open62541", marks=requires_open62541),
    ],
)
def test_deadband_hides_only_small_changes_of_value(script, tmp_path, monkeypatch):
    monkeypatch.setattr(opcua, "_UPDATE_PERIOD_SECONDS", 0.05)
    steps = [
        (Reading(None, "good"), None),
        (Reading(50, "good"), f"{GOOD} 50.0"),
        (Reading(52, "good"), None),
        (Reading(52, "stale"), f"{UNCERTAIN_LAST_USABLE_VALUE} 52.0"),
        (Reading(None, "stale"), f"{UNCERTAIN_LAST_USABLE_VALUE} nan"),
        (Reading(None, "stale"), None),
        (Reading(None, "bad"), f"{BAD_SENSOR_FAILURE} None"),
        (Reading(50, "good"), f"{GOOD} 50.0"),
        (Reading(None, "good"), f"{GOOD_NO_DATA} nan"),
        (Reading(50, "good"), f"{GOOD} 50.0"),
        (Reading(56, "good"), f"{GOOD} 56.0"),
    ]
    expected = [notification for _, notification in steps if notification]
    plant = ScriptedPlant(tmp_path)
    config = OpcUaConfig(port=find_free_port())
    command = [sys.executable, "-c", script, f"opc.tcp://127.0.0.1:{config.port}/"]
    with (
        run_in_event_loop(opcua.run_opcua_server(config, plant)),
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client,
    ):
        notifications = (line.strip() for line in client.stdout if line[0].isdigit())
        assert next(notifications) == f"{GOOD_NO_DATA} nan"
        plant.pending_readings = [reading for reading, _ in steps]
        actual = [notification for _, notification in zip(expected, notifications)]
        client.kill()
    assert actual == expected
