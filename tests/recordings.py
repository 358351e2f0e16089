"""In-memory frame sources, and frames that encode their own index."""

import numpy as np

from coal_d2.belt.tracking.events import CameraAlarm
from coal_d2.structures.lumps import Lumps

_INDEX_BITS = np.arange(12)


class MockRecording(list):
    """A list of frames that implements the `Source` protocol."""

    name = "belt"
    fps = 25.0
    skipped_frame_count = 0
    warnings = ()

    def get_current_time(self):
        return None


def detect_nothing(image):
    return Lumps.from_crops(image.shape[:2], [], [])


def list_alarm_states(events):
    return [event.state for event in events if isinstance(event, CameraAlarm)]


def encode_frame_index(index):
    """Return a 64 x 192 image with one vertical stripe per bit of `index`, which survives video compression."""
    bits = (index >> _INDEX_BITS) & 1
    row = np.repeat(60 + 120 * bits, 16).astype(np.uint8)
    return np.tile(row[None, :, None], (64, 1, 3))


def decode_frame_index(image):
    return int((image[32, 8::16, 0] > 120) @ (1 << _INDEX_BITS))
