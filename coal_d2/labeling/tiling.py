"""Embed a large image in tiles, so that SAM resolves its small instances."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from coal_d2.labeling.sam_predictor import SAM_INPUT_SIZE, ImageEmbedding, SamMask, SamPredictor

_MAX_TILE_SIZE = 1.3 * SAM_INPUT_SIZE
_TILE_MARGIN = SAM_INPUT_SIZE // 16
_SMALL_BOX_SIZE = 48  # the longer side of a box, in SAM's input pixels, below which it needs a tile
_MIN_SMALL_BOX_FRACTION = 0.25


@dataclass(frozen=True)
class EmbeddedTile:
    """A region of an image and its embedding.

    Attributes:
        bounds: the XYXY region, in image pixels.
        box_indices: the indices of the boxes that are assigned to this tile.
    """

    bounds: tuple[int, int, int, int]
    embedding: ImageEmbedding
    box_indices: np.ndarray

    @property
    def origin(self) -> np.ndarray:
        """The (x, y) of the top left corner."""
        return np.array(self.bounds[:2])

    def predict_from_boxes(self, boxes: np.ndarray) -> list[SamMask]:
        """Return a mask for each of the (N, 4) XYXY `boxes`. Both are in the coordinates of the entire image."""
        masks = self.embedding.predict_from_boxes(boxes - np.tile(self.origin, 2))
        return [mask.translate(self.origin) for mask in masks]


def iter_embedded_tiles(image: np.ndarray, boxes: np.ndarray, predictor: SamPredictor) -> Iterator[EmbeddedTile]:
    """Yield tiles that contain small boxes, if the image is large, and finally the entire image.

    Args:
        image: (H, W, 3) BGR.
        boxes: (N, 4) XYXY boxes. Each is assigned to exactly one tile.
        predictor: computes the embeddings.
    """
    height, width = image.shape[:2]
    is_unassigned = np.ones(len(boxes), bool)
    box_sizes = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    is_small = box_sizes * SAM_INPUT_SIZE / max(height, width) < _SMALL_BOX_SIZE
    if max(height, width) > _MAX_TILE_SIZE and is_small.sum() > _MIN_SMALL_BOX_FRACTION * len(boxes):
        for (y0, y1), (x0, x1) in product(_split_axis(height), _split_axis(width)):
            is_inside = (boxes[:, :2] >= (x0, y0)).all(axis=1) & (boxes[:, 2:] <= (x1, y1)).all(axis=1)
            is_assigned = is_unassigned & is_inside
            if (is_assigned & is_small).any():
                is_unassigned &= ~is_assigned
                embedding = predictor.embed_image(image[y0:y1, x0:x1])
                yield EmbeddedTile((x0, y0, x1, y1), embedding, np.flatnonzero(is_assigned))
    yield EmbeddedTile((0, 0, width, height), predictor.embed_image(image), np.flatnonzero(is_unassigned))


def _split_axis(length: int) -> list[tuple[int, int]]:
    """Return the overlapping (start, end) ranges of the tiles along one axis."""
    tile_count = math.ceil(length / _MAX_TILE_SIZE)
    edges = np.linspace(0, length, tile_count + 1).astype(int).tolist()
    return [(max(start - _TILE_MARGIN, 0), min(end + _TILE_MARGIN, length)) for start, end in pairwise(edges)]
