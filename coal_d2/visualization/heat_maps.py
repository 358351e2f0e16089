"""Heat maps drawn over an image."""

import cv2
import numpy as np

_IMAGE_WEIGHT = 0.4
_HEAT_MAP_WEIGHT = 0.7


def draw_heat_map(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Blend (h, w) `values`, scaled to their own range and resized, over an (H, W, 3) BGR `image`."""
    intensities = cv2.normalize(values, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    colors = cv2.applyColorMap(intensities, cv2.COLORMAP_INFERNO)
    height, width = image.shape[:2]
    return cv2.addWeighted(image, _IMAGE_WEIGHT, cv2.resize(colors, (width, height)), _HEAT_MAP_WEIGHT, 0)
