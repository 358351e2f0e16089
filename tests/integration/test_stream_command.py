import json
import subprocess

import pytest
from helpers import COAL_D2, read_json_file, run_command
from plain_install import WITHOUT_TORCH


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("video")
    options = ["--video", 1.5, "--belt-speed", 3, "--preset", "mixed", "--output", directory]
    run_command("simulate", *options, command=WITHOUT_TORCH)
    return directory / "belt.mp4"


@pytest.fixture(scope="module")
def messages(video_path):
    options = ["--mm-per-pixel", 1, "--heartbeat", 0.5, "--statistics", 1, "--oversize", 90]
    annotated_path = video_path.with_name("annotated.mp4")
    result = run_command("stream", video_path, *options, "--video", annotated_path, command=WITHOUT_TORCH)
    return [json.loads(line) for line in result.stdout.splitlines()]


def filter_messages(messages, message_type):
    return [message for message in messages if message["type"] == message_type]


def test_lump_count_matches_ground_truth(messages, video_path):
    expected_count = len(read_json_file(video_path.with_name("truth.json"))["lumps"])
    assert len(filter_messages(messages, "lump")) == pytest.approx(expected_count, rel=0.05)


def test_every_requested_message_type_is_printed(messages):
    assert {message["type"] for message in messages} == {"lump", "heartbeat", "statistics", "alarm"}


def test_heartbeat_reports_belt_speed(messages):
    speeds = [heartbeat["speed_mm_s"] for heartbeat in filter_messages(messages, "heartbeat")]
    assert speeds == pytest.approx([3000, 3000], rel=0.02)


@pytest.mark.usefixtures("messages")
def test_annotated_video_is_written(video_path):
    assert video_path.with_name("annotated.mp4").stat().st_size > 1000


def test_measure_counts_same_lumps_as_stream(messages, video_path, tmp_path):
    run_command("measure", video_path, "--mm-per-pixel", 1, "--output", tmp_path, command=WITHOUT_TORCH)
    assert read_json_file(tmp_path / "summary.json")["count"] == len(filter_messages(messages, "lump"))


def test_closed_stdout_ends_stream_without_error(video_path):
    command = [*COAL_D2, "stream", video_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Error" not in process.stderr.read()
        assert process.wait() == 0
