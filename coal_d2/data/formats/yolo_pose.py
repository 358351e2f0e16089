"""Recognize YOLO pose rows, in which keypoints follow a box, when no `kpt_shape` declares them."""

from collections.abc import Sequence

import numpy as np

BOX_VALUE_COUNT = 4
_VISIBILITY_FLAGS = (0, 1, 2)
_MAX_KEYPOINT_OFFSET = 0.6  # from the box's center, as a fraction of its size


def is_pose_dataset(rows: Sequence[Sequence[float]]) -> bool:
    """Return True if all rows that are not boxes have one length, and most are a box with keypoints inside it.

    Args:
        rows: the values after the class id, for each row of the data set.
    """
    long_rows = [row for row in rows if len(row) > BOX_VALUE_COUNT + 1]  # a score may follow a box
    if len(set(map(len, long_rows))) != 1:
        return False
    pose_count = sum(_is_pose_row(row, 2) or _is_pose_row(row, 3) for row in long_rows)
    return pose_count > len(long_rows) / 2


def _is_pose_row(row: Sequence[float], keypoint_length: int) -> bool:
    """`keypoint_length` is 2 for (x, y), or 3 for (x, y, visibility)."""
    if (len(row) - BOX_VALUE_COUNT) % keypoint_length:
        return False
    center, size = np.reshape(row[:BOX_VALUE_COUNT], (2, 2))
    keypoints = np.reshape(row[BOX_VALUE_COUNT:], (-1, keypoint_length))
    flags = keypoints[:, 2:]
    points = keypoints[keypoints[:, :2].any(axis=1), :2]  # a keypoint without a label is at (0, 0)
    max_offset = _MAX_KEYPOINT_OFFSET * size
    if not np.isin(flags, _VISIBILITY_FLAGS).all() or (np.abs(points - center) > max_offset).any():
        return False
    # In a polygon, `size` is the second vertex, which is as near to the first as the others are.
    return bool((flags == 2).any() or (np.abs(size - center) > max_offset).any())
