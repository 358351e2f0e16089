"""Simulated cameras and a demo config, for running the service without a belt."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from coal_d2.belt.tracking.sources import LiveSource, replay_in_real_time
from coal_d2.io.video import Frame
from coal_d2.service.config import PlantConfig
from coal_d2.service.config.camera import SIMULATED_SOURCE_PREFIX
from coal_d2.simulation.optics import Lamp
from coal_d2.simulation.simulator import Simulation

_SEED = 3
_FPS = 8
_PIXELS_PER_FRAME = 75  # 0.6 m/s at 1 mm per pixel
_SEGMENT_SIZE_FACTORS = (0.88, 1.0, 1.15)
_SEGMENT_LENGTH = 1024  # pixels
# The next segment's index is a sinusoid around the middle index, plus Gaussian noise.
_DRIFT_PERIOD_SECONDS = 900
_DRIFT_AMPLITUDE = 0.8
_DRIFT_NOISE_STD = 0.6


def open_simulated_camera(preset: str) -> LiveSource:
    """Return an endless belt of a simulation preset.

    It repeats a few pre-rendered belt segments of different lump sizes, so that the size distribution drifts slowly.
    """
    simulation = Simulation(preset)
    rng = np.random.default_rng(_SEED)
    load = simulation.sample_load(rng)
    lamp = Lamp.sample(rng)
    camera = simulation.sample_camera(rng, load)
    segments = []
    for size_factor in _SEGMENT_SIZE_FACTORS:
        segment_load = replace(load, size=load.size * size_factor)
        scene = simulation.render_section(rng, segment_load, lamp, 3, _SEGMENT_LENGTH)
        segments.append(camera.capture(rng, scene.radiance))

    def generate_frames() -> Iterator[Frame]:
        belt_image = np.zeros((0, simulation.width, 3), np.uint8)
        for frame_index in itertools.count():
            if len(belt_image) < simulation.height:
                belt_image = np.concatenate([segments[_sample_segment_index(rng)], belt_image])
            yield Frame(belt_image[-simulation.height :], frame_index / _FPS)
            belt_image = belt_image[:-_PIXELS_PER_FRAME]

    return LiveSource(SIMULATED_SOURCE_PREFIX + preset, _FPS, lambda: replay_in_real_time(generate_frames()))


def _sample_segment_index(rng: np.random.Generator) -> int:
    max_index = len(_SEGMENT_SIZE_FACTORS) - 1
    drift = _DRIFT_AMPLITUDE * math.sin(2 * math.pi * time.time() / _DRIFT_PERIOD_SECONDS)
    index = round(max_index / 2 + drift + rng.normal(0, _DRIFT_NOISE_STD))
    return int(np.clip(index, 0, max_index))


def build_demo_config(data_directory: Path) -> PlantConfig:
    """Return the config of `serve --demo`, which has two simulated belts."""
    common_settings = {"mm_per_pixel": 1, "direction": "down", "densities": {"lump": 1.5}}
    crusher_product = {
        **common_settings,
        "name": "Crusher product",
        "source": SIMULATED_SOURCE_PREFIX + "layer",
        "oversize_mm": 100,
        "bands": [{"figure": "d50_mm", "low": 42, "high": 58, "seconds": 30}],
        "target": [
            {"size_mm": 25, "low": 0, "high": 14},
            {"size_mm": 40, "low": 15, "high": 42},
            {"size_mm": 60, "low": 58, "high": 88},
            {"size_mm": 90, "low": 92, "high": 100},
        ],
    }
    run_of_mine = {
        **common_settings,
        "name": "Run of mine",
        "source": SIMULATED_SOURCE_PREFIX + "run-of-mine",
        "oversize_mm": 170,
        "target": [
            {"size_mm": 16, "low": 35, "high": 62},
            {"size_mm": 25, "low": 48, "high": 74},
            {"size_mm": 50, "low": 68, "high": 90},
            {"size_mm": 150, "low": 92, "high": 100},
        ],
    }
    return PlantConfig.model_validate(
        {"name": "Demo plant (simulated)", "data": data_directory, "cameras": [crusher_product, run_of_mine]}
    )
