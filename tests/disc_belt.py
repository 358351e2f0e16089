"""A synthetic belt of discs, which a threshold segments without a neural network."""

import cv2
import numpy as np

from coal_d2.belt.sizing.interval_statistics import BIN_COUNT, BIN_EDGES, IntervalStatistics
from coal_d2.io.video import VideoWriter
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import split_id_map

# At 1 mm per pixel, the belt moves at 0.24 m/s and repeats every 5 seconds.
FPS = 10
PIXELS_PER_FRAME = 24
BELT_LENGTH = 1200
FRAME_WIDTH = 320
FRAME_HEIGHT = 240
LARGE_DISC_DIAMETER = 90  # of the one gangue disc; the coal discs measure 24 to 44

_COAL_LEVEL = 150
_GANGUE_LEVEL = 220
_FOREGROUND_THRESHOLD = 110
_GANGUE_THRESHOLD = 185
_MIN_AREA = 20


def render_disc_belt(loaded=True):
    """Return a BGR image of two periods of the belt."""
    rng = np.random.default_rng(0)
    streaks = cv2.blur(rng.uniform(30, 70, (1, FRAME_WIDTH)), (5, 1))
    belt = np.tile(streaks, (BELT_LENGTH, 1)).astype(np.uint8)
    if loaded:
        for y in range(150, BELT_LENGTH - 30, 60):
            for x in range(40, 300, 80):
                center = (x + int(rng.integers(-15, 16)), y + int(rng.integers(-6, 7)))
                radius = int(rng.integers(12, 23))
                cv2.circle(belt, center, radius, _COAL_LEVEL, cv2.FILLED)
        cv2.circle(belt, (200, 60), LARGE_DISC_DIAMETER // 2, _GANGUE_LEVEL, cv2.FILLED)
    return cv2.cvtColor(np.concatenate([belt, belt]), cv2.COLOR_GRAY2BGR)


def crop_frame(belt, frame_index):
    top = -frame_index * PIXELS_PER_FRAME % BELT_LENGTH
    return belt[top : top + FRAME_HEIGHT]


def segment_discs(image):
    foreground = image[..., 1] > _FOREGROUND_THRESHOLD
    _, id_map = cv2.connectedComponents(foreground.view(np.uint8))
    crops = [crop for crop in split_id_map(id_map).values() if crop.mask.sum() > _MIN_AREA]
    classes = [int(image[crop.window][crop.mask].mean() > _GANGUE_THRESHOLD) for crop in crops]
    return Lumps.from_crops(image.shape[:2], crops, classes, None, ("coal", "gangue"))


def load_disc_segmenter(camera_config, thread_count):
    return segment_discs


def write_disc_video(path):
    belt = render_disc_belt()
    with VideoWriter(path, FPS) as writer:
        for frame_index in range(BELT_LENGTH // PIXELS_PER_FRAME):
            writer.write(crop_frame(belt, frame_index), frame_index / FPS)
    return path


def make_interval_statistics(size_mm, tonnes=1.0, seconds=60.0, **fields):
    """Return the statistics of ten coal lumps of one size."""
    histogram = np.zeros(BIN_COUNT)
    histogram[np.searchsorted(BIN_EDGES, size_mm) - 1] = tonnes
    return IntervalStatistics(
        seconds=seconds, lump_count=10, tonnes=tonnes, class_tonnes={"coal": tonnes}, histogram=histogram, **fields
    )
