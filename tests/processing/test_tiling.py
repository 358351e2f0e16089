import cv2
import numpy as np
import pytest

from coal_d2.processing.tiling import MIN_TILE_PIXELS, run_tiled


@pytest.mark.parametrize("max_tile_pixels", [MIN_TILE_PIXELS, 1280 * 1280])
@pytest.mark.parametrize("size", [(1344, 2592), (1296, 2064), (100, 3104), (2048, 4096), (1283, 1281)])
def test_stitched_maps_equal_untiled_maps(size, max_tile_pixels):
    frame = np.random.default_rng(0).integers(0, 255, (*size, 1), np.uint8)
    tile_pixel_counts = []

    def run_dense(tile):
        tile_pixel_counts.append(tile.size)
        blurred = cv2.blur(tile, (255, 255))
        return [blurred[::stride, ::stride, None] for stride in (1, 8, 64)]

    stitched_maps = run_tiled(run_dense, frame, max_tile_pixels)
    assert max(tile_pixel_counts) <= max_tile_pixels
    for actual, expected in zip(stitched_maps, run_dense(frame), strict=True):
        assert np.array_equal(actual, expected)
