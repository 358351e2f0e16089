"""A replacement for Detectron2's ROIPooler that is fast on a CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch.nn import functional as F

from coal_d2.processing.roi_sampling import RoiSampler


def build_feature_table(features: Sequence[torch.Tensor]) -> torch.Tensor:
    """Flatten (N, C, H, W) pyramid levels into the (cells, C) table that `RoiSampler` indexes."""
    level_tables = [level.permute(0, 2, 3, 1).flatten(0, 2) for level in features]
    if len(level_tables) == 1:
        return level_tables[0]
    return torch.cat(level_tables)


def pool_rows(table: torch.Tensor, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
    """Return the (bins, C) weighted sums of rows of a feature table.

    Args:
        table: (cells, C) features.
        rows: (bins, taps) indices into `table`, from `RoiSampler`.
        weights: (bins, taps) weight of each of those rows.
    """
    row_indices = torch.from_numpy(rows).to(table.device)
    row_weights = torch.from_numpy(weights).to(table)
    return F.embedding_bag(row_indices, table, per_sample_weights=row_weights, mode="sum")


class TablePooler(ROIPooler):
    """ROIAlignV2 with a fixed sampling ratio, computed as an embedding bag."""

    def __init__(self, output_size: int, strides: Sequence[int], sampling_ratio: int) -> None:
        """
        Args:
            output_size: the height and width of the pooled features.
            strides: the stride of each input level, from fine to coarse.
            sampling_ratio: the number of samples along each side of a bin.
        """
        if sampling_ratio < 1:
            raise ValueError(f"CoalROIHeads requires POOLER_SAMPLING_RATIO >= 1, got {sampling_ratio}")
        super().__init__(output_size, [1 / stride for stride in strides], sampling_ratio, "ROIAlignV2")
        self.sampler = RoiSampler(output_size, sampling_ratio, tuple(strides))

    def forward(self, x: list[torch.Tensor], box_lists: list[Boxes]) -> torch.Tensor:
        """Pool (N, C, H, W) levels in the N images' boxes, into (box_count, C, output_size, output_size)."""
        if x[0].is_cuda:
            # torchvision's CUDA kernel is fast.
            return super().forward(x, box_lists)
        boxes = torch.cat([image_boxes.tensor for image_boxes in box_lists]).detach().numpy()
        image_indices = np.repeat(np.arange(len(box_lists)), [len(image_boxes) for image_boxes in box_lists])
        level_sizes = [level.shape[2:] for level in x]
        rows, weights = self.sampler(boxes, level_sizes, image_indices, len(box_lists))
        pooled = pool_rows(build_feature_table(x).float(), rows, weights)
        return pooled.view(len(boxes), *self.output_size, x[0].shape[1]).permute(0, 3, 1, 2)
