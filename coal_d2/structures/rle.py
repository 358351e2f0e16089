"""COCO run-length encoding (RLE) of cropped masks, without an image-sized intermediate array.

Runs follow column-major order and alternate between background and foreground, starting with background.
Every `image_size` is (height, width).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask

from coal_d2.structures.masks import CroppedMask

Rle = dict[str, Any]  # {"size": [height, width], "counts": str}

# COCO's compressed string stores each signed integer in 5-bit groups, one character per group.
_CHARACTER_OFFSET = 48
_GROUP_BITS = 5
_VALUE_MASK = 0b11111
_CONTINUATION_FLAG = 0b100000


def from_counts(counts: Sequence[int], image_size: tuple[int, int]) -> Rle:
    """Compress a list of run lengths."""
    return _normalize_rle(coco_mask.frPyObjects({"size": list(image_size), "counts": counts}, *image_size))


def from_polygons(polygons: Sequence[Sequence[float]], image_size: tuple[int, int]) -> Rle:
    """Rasterize the union of polygons, each a flat list [x0, y0, x1, y1, ...]."""
    return merge(coco_mask.frPyObjects(polygons, *image_size))


def encode(crop: CroppedMask, image_size: tuple[int, int]) -> Rle:
    """Encode a cropped mask as the RLE of the full image."""
    image_height, image_width = image_size
    pixel_count = image_height * image_width
    crop_height, crop_width = crop.mask.shape
    padded_columns = np.zeros((crop_width, crop_height + 2), bool)
    padded_columns[:, 1:-1] = crop.mask.T
    is_transition = padded_columns[:, 1:] != padded_columns[:, :-1]
    columns, rows = np.divmod(np.flatnonzero(is_transition), crop_height + 1)
    transitions = (columns + crop.x) * image_height + rows + crop.y
    if crop_height == image_height:
        # A run that continues from the bottom of one column to the top of the next has no transition there.
        transitions, occurrences = np.unique(transitions, return_counts=True)
        transitions = transitions[occurrences == 1]
    boundaries = np.concatenate([[0], transitions[transitions < pixel_count], [pixel_count]])
    return from_counts((boundaries[1:] - boundaries[:-1]).tolist(), image_size)


def decode_counts(rle: Rle) -> np.ndarray:
    """Return the run lengths of a compressed RLE."""
    groups = np.frombuffer(rle["counts"].encode(), np.uint8).astype(np.int64) - _CHARACTER_OFFSET
    last_indices = np.flatnonzero((groups & _CONTINUATION_FLAG) == 0)
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    group_counts = last_indices - first_indices + 1
    group_positions = np.arange(len(groups)) - np.repeat(first_indices, group_counts)
    counts = np.add.reduceat((groups & _VALUE_MASK) << (_GROUP_BITS * group_positions), first_indices)
    sign_bits = (groups[last_indices] >> (_GROUP_BITS - 1)) & 1
    counts -= sign_bits << (_GROUP_BITS * group_counts)
    # From index 3 on, each value is the difference from the count two positions earlier.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def decode(rle: Rle) -> CroppedMask:
    """Decode an RLE into a mask cropped to its bounding box."""
    x, y, width, height = map(int, coco_mask.toBbox(rle))
    if width == 0:
        return CroppedMask(0, 0, np.zeros((0, 0), bool))
    transitions = np.cumsum(decode_counts(rle))
    run_starts = transitions[:-1:2]
    run_lengths = transitions[1::2] - run_starts
    is_nonempty = run_lengths > 0
    columns, rows = np.divmod(run_starts[is_nonempty], rle["size"][0])
    crop_run_starts = (columns - x) * height + rows - y

    boundaries = np.zeros(2 * len(crop_run_starts) + 2, np.int64)
    boundaries[1:-1:2] = crop_run_starts
    boundaries[2::2] = crop_run_starts + run_lengths[is_nonempty]
    boundaries[-1] = width * height
    is_foreground = np.arange(len(boundaries) - 1) % 2 == 1
    flat_mask = np.repeat(is_foreground, boundaries[1:] - boundaries[:-1])
    return CroppedMask(x, y, np.ascontiguousarray(flat_mask.reshape(width, height).T))


def get_area(rle: Rle) -> int:
    """Return the number of foreground pixels."""
    return int(coco_mask.area(rle))


def get_box(rle: Rle) -> list[float]:
    """Return the XYWH bounding box."""
    return [float(value) for value in coco_mask.toBbox(rle)]


def merge(masks: Sequence[Rle]) -> Rle:
    """Return the union of one or more masks."""
    return _normalize_rle(masks[0] if len(masks) == 1 else coco_mask.merge(masks))


def subtract(mask: Rle, hole: Rle) -> Rle:
    """Return the pixels of `mask` that are not in `hole`."""
    height, width = hole["size"]
    complement = from_counts([0, *decode_counts(hole).tolist()], (height, width))
    return _normalize_rle(coco_mask.merge([mask, complement], intersect=True))


def _normalize_rle(rle: Rle) -> Rle:
    """Return the JSON-serializable form, whose `counts` is a string."""
    counts = rle["counts"]
    return {"size": list(rle["size"]), "counts": counts.decode() if isinstance(counts, bytes) else counts}
