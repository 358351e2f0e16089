"""Heat maps of a model's feature pyramid, for `evaluate` and `compare`. Importing this module loads torch."""

import cv2
import numpy as np
import torch

from coal_d2.inference.segmenter import Segmenter
from coal_d2.visualization.heat_maps import draw_heat_map

MAX_LEVELS = 4


@torch.inference_mode()
def draw_neck_heat_maps(segmenter: Segmenter, image: np.ndarray) -> dict[str, np.ndarray]:
    """Draw, for each of the first 4 outputs of the neck, how far each feature vector is from the image's median.

    Most of an image is belt, so the median represents the belt and the heat map shows what differs from it.

    Args:
        segmenter: a detector on the torch backend.
        image: an (H, W, 3) BGR image.

    Returns:
        An (H, W, 3) BGR visualization for each level's name, such as "p2".
    """
    network = segmenter.backend.network  # type: ignore[attr-defined]
    frame = segmenter.spec.preprocessing(image)
    batch = network.preprocess_image([{"image": torch.tensor(frame).permute(2, 0, 1)}]).tensor
    frame_height, frame_width = frame.shape[:2]
    padded_height, padded_width = batch.shape[-2:]

    heat_maps = {}
    for level_name, batch_features in list(network.backbone(batch).items())[:MAX_LEVELS]:
        features = batch_features[0]  # (C, h, w)
        median_feature = features.flatten(1).median(dim=1).values
        distances = (features - median_feature[:, None, None]).norm(dim=0).float().cpu().numpy()
        distances = cv2.resize(distances, (padded_width, padded_height))
        heat_maps[level_name] = draw_heat_map(image, distances[:frame_height, :frame_width])
    return heat_maps
