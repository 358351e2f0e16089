import cv2
import numpy as np

from coal_d2.io.images import write_image
from coal_d2.io.inputs import find_inputs
from coal_d2.io.video import VideoWriter
from coal_d2.labeling.frame_selection import select_frames
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import MovingBelt


def test_blurred_and_repeated_frames_are_not_selected(tmp_path):
    belt = MovingBelt(Simulation("layer", 256, 192, size_mm=45, seed=5))
    images = [belt.render_frame(200 * index).frame for index in range(5)]
    images[3] = cv2.blur(images[3], (9, 9))
    repeat_count = 4
    with VideoWriter(tmp_path / "belt.mp4", 25) as video:
        for frame_index in range(len(images) * repeat_count):
            video.write(images[frame_index // repeat_count], frame_index / 25)
    frames = select_frames(find_inputs([tmp_path]), 4)
    assert [frame.frame_index // repeat_count for frame in frames] == [0, 1, 2, 4]


def test_all_images_are_selected_if_they_are_within_the_limit(tmp_path):
    for name in ("a.png", "b.png"):
        write_image(tmp_path / name, np.zeros((32, 32, 3), np.uint8))
    assert [frame.file_name.name for frame in select_frames(find_inputs([tmp_path]), 2)] == ["a.png", "b.png"]
