import json
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
from disc_belt import FPS, LARGE_DISC_DIAMETER, PIXELS_PER_FRAME
from service_helpers import (
    SPECIAL_NAME,
    find_free_port,
    receive_mqtt_messages,
    require_program,
    run_mqtt_broker,
    run_service_thread,
)

COUNTS_PER_MM = 2
COUNTS_PER_SECOND = COUNTS_PER_MM * FPS * PIXELS_PER_FRAME


@contextmanager
def run_encoder(port, topic, start_time):
    """Publish the belt's encoder count 20 times per second, with an invalid message before each reading."""
    stop_event = threading.Event()
    command = [require_program("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(port), "-t", topic, "-l"]

    def publish_readings(pipe):
        while not stop_event.wait(0.05):
            now = time.time()
            reading = {"count": round((now - start_time) * COUNTS_PER_SECOND), "time": now}
            print("invalid", json.dumps(reading), sep="\n", file=pipe, flush=True)

    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as publisher:
        thread = threading.Thread(target=publish_readings, args=(publisher.stdin,))
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


def test_pick_has_nozzles_and_encoder_counts_after_a_broker_restart(disc_video, tmp_path):
    sorter = {
        "distance_mm": 500,
        "classes": ["gangue"],
        "nozzles": {"count": 16, "first_mm": 10, "pitch_mm": 20},
        "encoder": {"counts_per_mm": COUNTS_PER_MM, "topic": "encoder"},
    }
    cameras = [{"name": SPECIAL_NAME, "source": disc_video, "mm_per_pixel": 1, "sorter": sorter}]
    port = find_free_port()
    start_time = time.time()
    with run_service_thread(tmp_path, cameras=cameras, mqtt={"port": port}):
        with run_mqtt_broker(tmp_path, port):
            receive_mqtt_messages(port, "coal-d2/plant/status")
        with run_mqtt_broker(tmp_path, port), run_encoder(port, "encoder", start_time):
            # The first pick may precede the first encoder readings.
            _, message = receive_mqtt_messages(port, "coal-d2/+/+/pick", count=2)

    pick = json.loads(message.payload)
    assert (pick["class"], pick["camera"]) == ("gangue", SPECIAL_NAME)
    assert pick["nozzles"] == [8, 9, 10, 11, 12, 13]
    assert pick["trailing_count"] - pick["leading_count"] == pytest.approx(COUNTS_PER_MM * LARGE_DISC_DIAMETER, abs=8)
    assert pick["pick_count"] == pytest.approx((pick["pick_time"] - start_time) * COUNTS_PER_SECOND, abs=40)
