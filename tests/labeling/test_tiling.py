from unittest.mock import Mock

import numpy as np

from coal_d2.labeling.tiling import iter_embedded_tiles

BOXES = np.array([[10, 10, 30, 30], [1900, 10, 1920, 30], [500, 0, 1500, 400]], float)


def list_tiles(image_width, boxes):
    image = np.zeros((400, image_width, 3), np.uint8)
    return [(tile.bounds, tile.box_indices.tolist()) for tile in iter_embedded_tiles(image, boxes, Mock())]


def test_small_boxes_are_assigned_to_tiles_and_the_rest_to_the_entire_image():
    assert list_tiles(2000, BOXES) == [((0, 0, 1064, 400), [0]), ((936, 0, 2000, 400), [1]), ((0, 0, 2000, 400), [2])]


def test_small_image_is_not_tiled():
    assert list_tiles(1000, BOXES[:1]) == [((0, 0, 1000, 400), [0])]
