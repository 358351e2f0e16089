"""ROIAlign as a sparse matrix: the feature cells that each output bin reads, and their weights.

The features form one table with a row for each cell, ordered by level, image, y and x. Pooling is then a weighted sum
of rows, which on a CPU is several times faster than torchvision's kernel, in the backward pass too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coal_d2.structures.boxes import compute_box_area

# Equation 1 of the FPN paper, with the defaults of Detectron2's ROIPooler.
_CANONICAL_BOX_SIZE = 224
_CANONICAL_LEVEL = 4


@dataclass(frozen=True)
class RoiSampler:
    """Aligned ROIAlign (Detectron2's ROIAlignV2), including its assignment of boxes to pyramid levels.

    Attributes:
        resolution: the side of the output, in bins.
        sampling_ratio: the number of sample points along each side of a bin.
        strides: the stride of each level.
    """

    resolution: int
    sampling_ratio: int
    strides: Sequence[int]

    def __call__(
        self, boxes: np.ndarray, shapes: Sequence[Sequence[int]], image_index: np.ndarray | int = 0, batch_size: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        Args:
            boxes: (N, 4) XYXY, in image pixels.
            shapes: the (height, width) of each level.
            image_index: (N,) index of each box's image in the batch.
            batch_size: the number of images in the table.

        Returns:
            Table rows and their weights, both (N * resolution**2, (2 * sampling_ratio)**2).
        """
        levels = self._assign_levels(boxes)
        level_shapes = np.array(shapes, np.int32)
        cell_counts = level_shapes[:, 0] * level_shapes[:, 1]
        level_offsets = (np.cumsum(cell_counts) - cell_counts) * batch_size
        row_offsets = (level_offsets[levels] + image_index * cell_counts[levels]).astype(np.int32)

        cells, axis_weights = self._compute_axis_taps(boxes, levels, level_shapes)
        x_cells = cells[:, 0]
        y_offsets = cells[:, 1] * level_shapes[levels, 1, None] + row_offsets[:, None]

        # Gathering keeps NumPy's inner loop long, whereas broadcasting over an axis of 2 taps is slow.
        y_indices, x_indices = self._tap_indices
        rows = y_offsets.take(y_indices, axis=1) + x_cells.take(x_indices, axis=1)
        weights = axis_weights[:, 1].take(y_indices, axis=1) * axis_weights[:, 0].take(x_indices, axis=1)
        taps_per_bin = (2 * self.sampling_ratio) ** 2
        return rows.reshape(-1, taps_per_bin), weights.reshape(-1, taps_per_bin)

    def _compute_axis_taps(
        self, boxes: np.ndarray, levels: np.ndarray, level_shapes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell indices and weights of linear interpolation, both (N, x or y, 2 * points per axis)."""
        corners = boxes / np.array(self.strides, np.float32)[levels, None] - 0.5
        point_count = self.resolution * self.sampling_ratio
        fractions = (np.arange(point_count, dtype=np.float32) + 0.5) / point_count
        positions = corners[:, :2, None] + (corners[:, 2:] - corners[:, :2])[:, :, None] * fractions

        last_cells = level_shapes[levels, ::-1, None] - 1
        is_inside = (positions >= -1) & (positions <= last_cells + 1)
        point_weights = is_inside * np.float32(1 / self.sampling_ratio)
        positions = np.minimum(np.maximum(positions, 0), last_cells.astype(np.float32))
        lower_cells = positions.astype(np.int32)
        upper_cells = np.minimum(lower_cells + 1, last_cells)
        upper_weights = (positions - np.floor(positions)) * point_weights

        shape = (len(boxes), 2, 2 * point_count)
        cells = np.stack([lower_cells, upper_cells], axis=-1).reshape(shape)
        weights = np.stack([point_weights - upper_weights, upper_weights], axis=-1).reshape(shape)
        return cells, weights

    @cached_property
    def _tap_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The y and x indices into `_compute_axis_taps` for each (bin y, bin x, tap y, tap x)."""
        tap_count = 2 * self.sampling_ratio
        grid = np.indices((self.resolution, self.resolution, tap_count, tap_count))
        bin_y, bin_x, tap_y, tap_x = grid.reshape(4, -1)
        return bin_y * tap_count + tap_y, bin_x * tap_count + tap_x

    def _assign_levels(self, boxes: np.ndarray) -> np.ndarray:
        if len(self.strides) == 1:
            return np.zeros(len(boxes), np.intp)
        box_sizes = np.sqrt(compute_box_area(boxes))
        levels = np.floor(_CANONICAL_LEVEL + np.log2(box_sizes / _CANONICAL_BOX_SIZE + 1e-8))
        return np.clip(levels - np.log2(self.strides[0]), 0, len(self.strides) - 1).astype(np.intp)
