"""Tiled execution of a network's dense layers on a large frame.

Feature maps are stitched, not detections. Each tile is computed with a margin of context that is then discarded, and
instances are detected once on the stitched maps, so that none is split or duplicated at a seam.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

TILE_MARGIN = 128
MIN_TILE_PIXELS = (4 * TILE_MARGIN) ** 2
_TILE_ALIGNMENT = 64  # the largest stride, so that tiles start on a cell boundary of every level


class _TileSpan(NamedTuple):
    """A tile's extent along one axis, and the part of that extent which is copied to the output."""

    start: int
    end: int
    valid_start: int
    valid_end: int

    def get_slices(self, stride: int) -> tuple[slice, slice]:
        """Return the valid part's slice in the stitched map and in the tile's map."""
        target = slice(self.valid_start // stride, math.ceil(self.valid_end / stride))
        offset = (self.valid_start - self.start) // stride
        return target, slice(offset, offset + target.stop - target.start)


def allocate_array(template: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, template.dtype)


def run_tiled(
    run_dense: Callable[[np.ndarray], Sequence[Any]],
    frame: np.ndarray,
    max_tile_pixels: int,
    allocate: Callable[[Any, tuple[int, ...]], Any] = allocate_array,
) -> Sequence[Any]:
    """Return `run_dense(frame)`, computed on tiles of at most `max_tile_pixels`.

    Args:
        run_dense: maps an (H, W, C) array to (h, w, channels) feature maps whose strides are powers of 2.
        frame: (H, W, C).
        max_tile_pixels: at least `MIN_TILE_PIXELS`.
        allocate: returns an uninitialized array of a given shape, with the type and device of a feature map.
    """
    height, width = frame.shape[:2]
    rows, columns = _plan_tiles(height, width, max_tile_pixels)
    if len(rows) == len(columns) == 1:
        return run_dense(frame)

    stitched_maps: list[Any] = []
    strides: list[int] = []
    for row in rows:
        for column in columns:
            tile = np.ascontiguousarray(frame[row.start : row.end, column.start : column.end])
            tile_maps = run_dense(tile)
            if not stitched_maps:
                for tile_map in tile_maps:
                    stride = 2 ** round(math.log2(max(tile.shape[:2]) / max(tile_map.shape[:2])))
                    shape = (math.ceil(height / stride), math.ceil(width / stride), tile_map.shape[2])
                    strides.append(stride)
                    stitched_maps.append(allocate(tile_map, shape))
            for stitched_map, tile_map, stride in zip(stitched_maps, tile_maps, strides):
                target_rows, source_rows = row.get_slices(stride)
                target_columns, source_columns = column.get_slices(stride)
                stitched_map[target_rows, target_columns] = tile_map[source_rows, source_columns]
    return stitched_maps


def _plan_tiles(height: int, width: int, max_tile_pixels: int) -> tuple[list[_TileSpan], list[_TileSpan]]:
    """Return the rows and columns of tiles, dividing the longer side until a tile is small enough."""
    row_count = 1
    column_count = 1
    while True:
        tile_height = _compute_tile_length(height, row_count)
        tile_width = _compute_tile_length(width, column_count)
        if tile_height * tile_width <= max_tile_pixels:
            return _split_axis(height, row_count), _split_axis(width, column_count)
        if tile_height > tile_width:
            row_count += 1
        else:
            column_count += 1


def _compute_tile_length(length: int, tile_count: int) -> int:
    """Adjacent tiles overlap by two margins. Tiles share one size, because engines compile once for each size."""
    if tile_count == 1:
        return length
    valid_length = (length - 2 * TILE_MARGIN) / tile_count
    return _align_up(valid_length) + 2 * TILE_MARGIN


def _split_axis(length: int, tile_count: int) -> list[_TileSpan]:
    if tile_count == 1:
        return [_TileSpan(0, length, 0, length)]
    tile_length = _compute_tile_length(length, tile_count)
    last_start = _align_up(length - tile_length)
    starts = [*range(0, last_start, tile_length - 2 * TILE_MARGIN), last_start]
    seams = [0, *(start + TILE_MARGIN for start in starts[1:]), length]
    return [
        _TileSpan(start, min(start + tile_length, length), seams[index], seams[index + 1])
        for index, start in enumerate(starts)
    ]


def _align_up(length: float) -> int:
    return math.ceil(length / _TILE_ALIGNMENT) * _TILE_ALIGNMENT
