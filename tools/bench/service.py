"""Benchmark the service on simulated belts: python tools/bench/service.py cameras|latency|memory|year

`cameras` and `latency` require mediamtx, all but `year` require mosquitto, and all require Linux.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from tabulate import tabulate

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.interval_statistics import IntervalStatistics
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import LumpEvent
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.belt.tracking.sorter import Sorter
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.files import get_cache_directory
from coal_d2.io.video import VideoFile
from coal_d2.service.store import DATABASE_FILE_NAME, DAY, HOUR, MINUTE, Store, round_down
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import write_video

Row = dict[str, Any]
PickMessage = dict[str, Any]

FPS = 25
SPEED_M_S = 1.0
SPEED_MM_S = 1000 * SPEED_M_S
DURATION_SECONDS = 70
SORTER_DISTANCE_MM = 1000
PRESETS_AND_SEEDS = (("layer", 1), ("mixed", 2), ("layer", 3), ("overlapping", 4))
_URL_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch_url(url: str) -> bytes:
    with _URL_OPENER.open(url) as response:
        return response.read()


@contextmanager
def run_server(command: list[str], port: int, directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in `directory`, and yield its process once it listens on `port`."""
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


@contextmanager
def run_service(directory: Path, sources: list[str], broker_port: int | None = None) -> Iterator[tuple[int, str]]:
    """Run the service with cameras named "0", "1" and so on, and yield its process id and base URL."""
    lines = ['name = "bench"', 'data = "."']
    lines += ["[modbus]", f"port = {find_free_port()}", "[opcua]", f"port = {find_free_port()}"]
    if broker_port:
        lines += ["[mqtt]", f"port = {broker_port}"]
    for index, source in enumerate(sources):
        lines += ["[[cameras]]", f'name = "{index}"', f'source = "{source}"', "mm_per_pixel = 1", 'direction = "down"']
        if broker_port:
            lines += ["oversize_mm = 95", f"sorter = {{distance_mm = {SORTER_DISTANCE_MM}}}"]
    (directory / "plant.toml").write_text("\n".join(lines))

    port = find_free_port()
    base_url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "coal_d2", "serve", "plant.toml", "--port", str(port)]
    with run_server(command, port, directory) as process:
        fetch_url(f"{base_url}/healthz")
        yield process.pid, base_url


@contextmanager
def run_mqtt_broker(directory: Path) -> Iterator[int]:
    port = find_free_port()
    config = f"listener {port} 127.0.0.1\nallow_anonymous true\nlog_dest none\nset_tcp_nodelay true\n"
    (directory / "mosquitto.conf").write_text(config)
    with run_server(["mosquitto", "-c", "mosquitto.conf"], port, directory):
        yield port


@contextmanager
def run_rtsp_server(directory: Path) -> Iterator[int]:
    port = find_free_port()
    config = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    disabled_protocols = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    (directory / "mediamtx.yml").write_text(json.dumps({**config, **disabled_protocols}))
    with run_server(["mediamtx"], port, directory):
        yield port


@contextmanager
def subscribe_to_picks(broker_port: int) -> Iterator[list[PickMessage]]:
    """Yield a list to which each pick is appended, with the Unix time at which it was `delivered`."""
    picks = []

    def on_message(_client: paho.Client, _userdata: Any, message: paho.MQTTMessage) -> None:
        picks.append({**json.loads(message.payload), "delivered": time.time()})

    client = paho.Client(CallbackAPIVersion.VERSION2)
    client.on_message = on_message
    client.connect("127.0.0.1", broker_port)
    client.subscribe("coal-d2/bench/+/pick")
    client.loop_start()
    try:
        yield picks
    finally:
        client.disconnect()


def get_cached_video(preset: str, seed: int) -> Path:
    directory = get_cache_directory() / "bench" / f"{preset}-{seed}-{DURATION_SECONDS}"
    if not (directory / "truth.json").exists():
        write_video(Simulation(preset, seed=seed), directory, range(DURATION_SECONDS * FPS), SPEED_M_S, FPS)
    return directory / "belt.mp4"


def publish_video(path: Path, rtsp_url: str) -> None:
    """Send the file's packets in real time without re-encoding, so that both runs decode the same pixels."""
    with av.open(path) as source, av.open(rtsp_url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
        output_stream = output.add_stream_from_template(source.streams.video[0])
        packets = (packet for packet in source.demux(video=0) if packet.size)
        start_time = time.monotonic()
        for index, packet in enumerate(packets):
            time.sleep(max(0, start_time + index / FPS - time.monotonic()))
            packet.stream = output_stream
            output.mux(packet)


def fetch_measured_fractions(base_url: str) -> list[float]:
    """Return the fraction of each camera's frames that were measured rather than skipped."""
    lines = fetch_url(f"{base_url}/metrics").decode().splitlines()
    frame_counts = [float(line.split()[-1]) for line in lines if line.startswith("coal_d2_frames")]
    measured, skipped = np.reshape(frame_counts, (-1, 2)).T
    return (measured / (measured + skipped)).tolist()


def collect_live_picks(directory: Path, video_paths: list[Path]) -> tuple[list[PickMessage], list[float]]:
    """Play the videos as RTSP cameras. Return the service's picks, and each camera's fraction of measured frames."""
    with run_rtsp_server(directory) as rtsp_port, run_mqtt_broker(directory) as broker_port:
        rtsp_urls = [f"rtsp://127.0.0.1:{rtsp_port}/{index}" for index in range(len(video_paths))]
        threads = [threading.Thread(target=publish_video, args=pair) for pair in zip(video_paths, rtsp_urls)]
        with run_service(directory, rtsp_urls, broker_port) as (_, base_url), subscribe_to_picks(broker_port) as picks:
            for thread in threads:
                thread.start()
            time.sleep(DURATION_SECONDS - 1)  # a camera has no frame counts once its video has ended
            measured_fractions = fetch_measured_fractions(base_url)
            for thread in threads:
                thread.join()
    return picks, measured_fractions


def compute_reference_picks(video_path: Path) -> list[PickMessage]:
    """Return the picks that the `stream` command finds in the file."""
    calibration = replace(Calibration.from_scale(1), direction="down")
    stream = BeltStream(Segmenter.load(), calibration, pick_line=SORTER_DISTANCE_MM)
    sorter = Sorter()
    picks = []
    for event in BeltMonitor(stream).iterate_events(VideoFile(video_path)):
        if isinstance(event, LumpEvent) and (pick := sorter.create_pick(event, stream)):
            picks.append(pick.to_json(0))
    return picks


def compute_centers(picks: list[PickMessage]) -> np.ndarray:
    """Return the (N, 2) lump centers in mm, across and along the belt."""
    across = [np.mean(pick["across_mm"]) for pick in picks]
    along = [SPEED_MM_S * (pick["leading_time"] + pick["trailing_time"]) / 2 for pick in picks]
    return np.column_stack([across, along])


def estimate_belt_offset(live_centers: np.ndarray, reference_centers: np.ndarray) -> float:
    """Return the offset along the belt between the two clocks: the mode over the pairs that align across the belt."""
    across_tolerance_mm = 1
    along_tolerance_mm = 3
    differences = (live_centers[:, None] - reference_centers).reshape(-1, 2)
    offsets = np.sort(differences[np.abs(differences[:, 0]) < across_tolerance_mm, 1])
    window_ends = np.searchsorted(offsets, offsets + along_tolerance_mm)
    window_starts = np.searchsorted(offsets, offsets - along_tolerance_mm)
    return float(offsets[(window_ends - window_starts).argmax()])


def match_greedily(distances: np.ndarray, max_distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match rows to columns of `distances`, nearest first. Return whether each row and each column is matched."""
    is_row_matched = np.zeros(distances.shape[0], bool)
    is_column_matched = np.zeros(distances.shape[1], bool)
    rows, columns = np.nonzero(distances < max_distances)
    order = distances[rows, columns].argsort()
    for row, column in zip(rows[order], columns[order]):
        if not is_row_matched[row] and not is_column_matched[column]:
            is_row_matched[row] = True
            is_column_matched[column] = True
    return is_row_matched, is_column_matched


def compare_picks(live_picks: list[PickMessage], reference_picks: list[PickMessage]) -> Row:
    """Count the unmatched picks on the belt that both runs saw, excluding two seconds at each end.

    Two picks match if their centers are closer than a third of the lump's size.
    """
    live_picks = [pick for pick in live_picks if pick["leading_time"]]
    reference_picks = [pick for pick in reference_picks if pick["leading_time"]]
    live_centers = compute_centers(live_picks)
    reference_centers = compute_centers(reference_picks)
    live_centers[:, 1] -= estimate_belt_offset(live_centers, reference_centers)

    distances = np.linalg.norm(live_centers[:, None] - reference_centers, axis=2)
    max_distances = np.array([pick["size_mm"] for pick in reference_picks]) / 3
    is_live_matched, is_reference_matched = match_greedily(distances, max_distances)

    start_mm = live_centers[:, 1].min() + 2 * SPEED_MM_S
    end_mm = live_centers[:, 1].max() - 2 * SPEED_MM_S
    is_live_counted = (live_centers[:, 1] > start_mm) & (live_centers[:, 1] < end_mm)
    is_reference_counted = (reference_centers[:, 1] > start_mm) & (reference_centers[:, 1] < end_mm)
    return {
        "lumps": is_reference_counted.sum(),
        "missed": (is_reference_counted & ~is_reference_matched).sum(),
        "duplicate or spurious": (is_live_counted & ~is_live_matched).sum(),
    }


def measure_four_cameras(directory: Path) -> Iterator[Row]:
    video_paths = [get_cached_video(preset, seed) for preset, seed in PRESETS_AND_SEEDS]
    picks, measured_fractions = collect_live_picks(directory, video_paths)
    for index, (preset, _) in enumerate(PRESETS_AND_SEEDS):
        camera_picks = [pick for pick in picks if pick["camera"] == str(index)]
        comparison = compare_picks(camera_picks, compute_reference_picks(video_paths[index]))
        yield {"belt": preset, "frames measured %": 100 * measured_fractions[index], **comparison}


def measure_pick_latency(directory: Path) -> Iterator[Row]:
    for preset, seed in PRESETS_AND_SEEDS[:2]:
        picks, _ = collect_live_picks(directory, [get_cached_video(preset, seed)])
        latencies_ms = [1000 * (pick["delivered"] - pick["received"]) for pick in picks]
        median, p99, maximum = np.percentile(latencies_ms, (50, 99, 100))
        yield {"belt": preset, "picks": len(picks), "median ms": median, "p99 ms": p99, "max ms": maximum}


def read_rss_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1024


def list_child_pids(pid: int) -> list[int]:
    child_pids: list[int] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        child_pids.extend(map(int, path.read_text().split()))
    return child_pids


def measure_memory(directory: Path) -> Iterator[Row]:
    """Run one camera for an hour, with every protocol enabled, while repeating the web page's requests."""
    paths = ("api/status", "api/picture.jpg", "api/sizes", "api/trend", "api/alarms", "api/shifts", "metrics")
    with (
        run_mqtt_broker(directory) as broker_port,
        run_service(directory, ["simulated:layer"], broker_port) as (pid, base_url),
    ):
        start_time = time.monotonic()
        for minute in (5, 15, 30, 45, 60):
            while time.monotonic() < start_time + minute * MINUTE:
                for path in paths:
                    fetch_url(f"{base_url}/{path}?camera=0")
                time.sleep(2)
            (camera,) = json.loads(fetch_url(f"{base_url}/api/cameras"))
            yield {
                "minute": minute,
                "lumps": camera["lumps"],
                "service MB": read_rss_megabytes(pid),
                "worker MB": max(map(read_rss_megabytes, list_child_pids(pid))),
            }


def write_year_of_history(path: Path, end: int) -> None:
    """Write the minutes of four cameras, each with two classes and sizes from 8 to 500 mm, an hour at a time."""
    batch = Batch(Calibration.from_scale(1))
    batch.add_image(Simulation("layer").render_image(0)[1].lumps)
    histogram = np.zeros_like(IntervalStatistics().histogram)
    histogram[60:132] = np.random.default_rng(0).random(72)
    # The values are fractional because SQLite stores a whole number in fewer bytes.
    statistics = replace(
        IntervalStatistics.from_batch(batch, 60.01, 6e4, 640),
        histogram=histogram,
        classified_seconds=60.01,
        load_seconds=30.1,
        fines_seconds=9.1,
        min_resolved_size=8.1,
    )
    store = Store(path)
    for hour_start in range(end - 365 * DAY, end, HOUR):
        for minute_start in range(hour_start, hour_start + HOUR, MINUTE):
            for camera_name in ("0", "1", "2", "3"):
                store.add_statistics(camera_name, minute_start, statistics)
        store.flush()
    store.close()


def measure_year_queries(directory: Path) -> Iterator[Row]:
    database_path = directory / DATABASE_FILE_NAME
    end = round_down(time.time(), HOUR)
    write_year_of_history(database_path, end)
    yield {"metric": "the database, in MB", "value": database_path.stat().st_size / 1e6}

    queries = (
        ("a trend of an hour", "trend", HOUR),
        ("a trend of 8 hours", "trend", 8 * HOUR),
        ("a trend of a day", "trend", DAY),
        ("a trend of 5 days", "trend", 5 * DAY),
        ("a trend of a month", "trend", 30 * DAY),
        ("a trend of a year", "trend", 365 * DAY),
        ("shift totals", "shifts", DAY),
        ("a month's report", "report.html", 30 * DAY),
    )
    offline_sources = [f"rtsp://127.0.0.1:{find_free_port()}/"] * 4
    with run_service(directory, offline_sources) as (_, base_url):
        time.sleep(10)  # for the workers to finish starting
        for description, path, duration in queries:
            start_time = time.perf_counter()
            fetch_url(f"{base_url}/api/{path}?camera=2&start={end - duration}&end={end}")
            yield {"metric": f"{description}, in ms", "value": 1000 * (time.perf_counter() - start_time)}


BENCHMARKS = {
    "cameras": measure_four_cameras,
    "latency": measure_pick_latency,
    "memory": measure_memory,
    "year": measure_year_queries,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    run_benchmark = BENCHMARKS[parser.parse_args().benchmark]
    with tempfile.TemporaryDirectory() as directory:
        rows = list(run_benchmark(Path(directory)))
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
