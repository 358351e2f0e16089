"""An endless simulated belt that passes a camera from the top of the frame to the bottom."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coal_d2.io.files import write_json
from coal_d2.io.video import VideoWriter
from coal_d2.simulation.materials import CLASS_NAMES
from coal_d2.simulation.noise import NOISE_PERIOD
from coal_d2.simulation.optics import Lamp
from coal_d2.simulation.scene import BeltScene
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask, crop_mask
from coal_d2.utils.errors import CoalError

VIDEO_FILE = "belt.mp4"
TRUTH_FILE = "truth.json"
_IDS_PER_SECTION = 100_000
_MIN_PERIODS_PER_SECTION = 4


class SimulatedFrame(NamedTuple):
    """A BGR frame and its lumps, with each lump's persistent id and its true size and volume in pixels."""

    frame: np.ndarray
    lumps: Lumps
    ids: list[int]
    sizes: list[float]
    volumes: list[float]


def crop_visible_masks(lumps: Lumps, top: int, height: int) -> dict[int, CroppedMask]:
    """Clip the lumps of a long belt section to the frame that covers `height` rows from the row `top`.

    Returns:
        The index of each visible lump, mapped to its mask in the frame's coordinates.
    """
    crops = {}
    intersects_frame = (lumps.boxes[:, 1] < top + height) & (lumps.boxes[:, 3] > top)
    for index in np.flatnonzero(intersects_frame).tolist():
        x, y = (lumps.boxes[index, :2] - (0, top)).tolist()
        visible_mask = lumps.masks[index][max(-y, 0) : height - y]
        if visible_mask.any():
            crops[index] = crop_mask(visible_mask, x, max(y, 0))
    return crops


class MovingBelt:
    """Renders belt sections as they enter the field of view, and discards them when they leave it."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.rng = np.random.default_rng(simulation.seed)
        self.load = simulation.sample_load(self.rng)
        self.lamp = Lamp.sample(self.rng)
        self.camera = simulation.sample_camera(self.rng, self.load)
        # The belt's texture is continuous between sections whose length is a multiple of the noise period.
        self.section_length = NOISE_PERIOD * max(_MIN_PERIODS_PER_SECTION, simulation.height // NOISE_PERIOD + 1)
        self.sections: dict[int, BeltScene] = {}

    def render_frame(self, displacement: float) -> SimulatedFrame:
        """Render the frame at which the belt has moved `displacement` pixels."""
        height = self.simulation.height
        top_row = -round(displacement)  # the belt's row at the top of the frame
        self._update_sections(top_row)
        radiance_parts = []
        crops = []
        classes = []
        ids = []
        sizes = []
        volumes = []
        for section_index, section in self.sections.items():
            top = top_row - section_index * self.section_length
            radiance_parts.append(section.radiance[max(top, 0) : top + height])
            for lump_index, crop in crop_visible_masks(section.lumps, top, height).items():
                crops.append(crop)
                classes.append(section.lumps.classes[lump_index])
                ids.append((1 - section_index) * _IDS_PER_SECTION + lump_index)
                sizes.append(section.sizes[lump_index])
                volumes.append(section.volumes[lump_index])
        frame = self.camera.capture(self.rng, np.concatenate(radiance_parts))
        lumps = Lumps.from_crops((height, self.simulation.width), crops, classes, None, CLASS_NAMES)
        return SimulatedFrame(frame, lumps, ids, sizes, volumes)

    def _update_sections(self, top_row: int) -> None:
        first_index = top_row // self.section_length
        last_index = (top_row + self.simulation.height - 1) // self.section_length
        self.sections = {
            index: self.sections.get(index) or self._render_section(index)
            for index in range(first_index, last_index + 1)
        }

    def _render_section(self, index: int) -> BeltScene:
        seed = self.simulation.seed
        rng = np.random.default_rng([seed, 1, index % 2**32])  # a seed cannot be negative, but `index` can
        return self.simulation.render_section(rng, self.load, self.lamp, seed, self.section_length)


def validate_video_options(speed: float, fps: float) -> None:
    """Raise CoalError unless `speed` is finite and at least 0, and `fps` is finite and above 0."""
    if not 0 <= speed < math.inf:
        raise CoalError(f"--belt-speed must be a finite number of at least 0, got {speed}")
    if not 0 < fps < math.inf:
        raise CoalError(f"--fps must be a finite number above 0, got {fps}")


def write_video(
    simulation: Simulation, output_directory: Path, frame_indices: Iterable[int], speed: float, fps: float
) -> None:
    """Write belt.mp4, and truth.json with each lump's id, class, true size and box in every frame that shows it.

    Args:
        simulation: the parameters of the belt.
        output_directory: receives both files.
        frame_indices: the frames to render, in ascending order.
        speed: the belt speed, in m/s.
        fps: frames per second.
    """
    validate_video_options(speed, fps)
    belt = MovingBelt(simulation)
    tracks: dict[int, dict[str, Any]] = {}
    with VideoWriter(output_directory / VIDEO_FILE, fps) as writer:
        for frame_index in frame_indices:
            timestamp = frame_index / fps
            frame, lumps, ids, sizes, volumes = belt.render_frame(timestamp * speed * 1000 / simulation.mm_per_pixel)
            writer.write(frame, timestamp)
            for lump_id, class_name, box, size, volume in zip(ids, lumps.names, lumps.boxes, sizes, volumes):
                if lump_id not in tracks:
                    truth_fields = simulation.build_truth_fields(float(size), float(volume))
                    tracks[lump_id] = {"id": lump_id, "class": class_name, "boxes": {}} | truth_fields
                tracks[lump_id]["boxes"][frame_index] = box.tolist()
    truth = {
        "fps": fps,
        "belt_speed_m_s": speed,
        "mm_per_pixel": simulation.mm_per_pixel,
        "lumps": list(tracks.values()),
    }
    write_json(output_directory / TRUTH_FILE, truth)
