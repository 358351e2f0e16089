"""The `simulate` command and its workflow."""

import numpy as np
import pytest
from helpers import read_json_file, run_command

from coal_d2.io.video import VideoFile
from coal_d2.simulation.simulator import Simulation
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.simulate import simulate_belt

SIMULATION = Simulation("layer", 64, 64, size_mm=20)


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("video")
    run_command("simulate", "--video", 0.4, "--belt-speed", 1.5, "--preset", "layer", "--output", directory)
    return directory


def test_video_has_the_requested_duration_and_frame_rate(video_directory):
    timestamps = [frame.time for frame in VideoFile(video_directory / "belt.mp4")]
    assert timestamps == pytest.approx(np.arange(10) / 25)


def test_truth_boxes_move_at_the_belt_speed(video_directory):
    lumps = read_json_file(video_directory / "truth.json")["lumps"]
    longest_track = max(lumps, key=lambda lump: len(lump["boxes"]))
    box_tops = [box[1] for box in longest_track["boxes"].values()]
    assert np.median(np.diff(box_tops)) == 60


def test_earlier_output_is_not_replaced_without_overwrite(video_directory):
    with pytest.raises(CoalError, match="--overwrite"):
        simulate_belt(SIMULATION, video_directory, image_count=1)


def test_overwrite_removes_stale_files(tmp_path):
    simulate_belt(SIMULATION, tmp_path, image_count=5)
    assert (tmp_path / "val.json").exists()
    simulate_belt(SIMULATION, tmp_path, image_count=1, overwrite=True)
    assert not (tmp_path / "val.json").exists()
    assert [path.name for path in tmp_path.rglob("*.jpg")] == ["00000.jpg"]


def test_overwrite_does_not_replace_a_user_file(tmp_path):
    (tmp_path / "truth.json").write_text("{}")
    with pytest.raises(CoalError, match="not written by coal-d2"):
        simulate_belt(SIMULATION, tmp_path, video_seconds=0.1, overwrite=True)
    assert (tmp_path / "truth.json").read_text() == "{}"


@pytest.mark.parametrize("fps", [0, float("inf"), float("nan")])
def test_invalid_frame_rate_raises_an_error(tmp_path, fps):
    with pytest.raises(CoalError, match="--fps"):
        simulate_belt(SIMULATION, tmp_path, video_seconds=1, fps=fps)
