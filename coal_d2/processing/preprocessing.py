"""Resizing, enhancement and region masking of a frame, shared by training and inference."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from coal_d2.utils.errors import CoalError

PAD_VALUE = 114
_GAMMA = 0.8
_GAMMA_TABLE = (255 * (np.arange(256) / 255) ** _GAMMA).round().astype(np.uint8)
_ASPECT_RATIO_TOLERANCE = 0.02


def resize_image(image: np.ndarray, scale: float) -> np.ndarray:
    """Resize an (H, W) or (H, W, C) image by `scale`, with antialiasing. May return `image` itself."""
    width = max(1, round(image.shape[1] * scale))
    height = max(1, round(image.shape[0] * scale))
    # Repeated halving antialiases as well as INTER_AREA and is several times faster.
    while image.shape[1] > 2 * width and image.shape[0] > 2 * height:
        image = cv2.resize(image, ((image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2))
    if image.shape[:2] == (height, width):
        return image
    return cv2.resize(image, (width, height))


def resize_as_detectron2(image: np.ndarray, scale: float) -> np.ndarray:
    """Resize with Pillow's bilinear filter, as `ResizeShortestEdge` does.

    Its low-pass filter differs from that of `resize_image`, and a network that relies on texture is sensitive to that.
    """
    width = max(1, int(image.shape[1] * scale + 0.5))
    height = max(1, int(image.shape[0] * scale + 0.5))
    if image.shape[:2] == (height, width):
        return image
    return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def enhance_image(image: np.ndarray) -> np.ndarray:
    """Apply DIRU-Net's preprocessing (grayscale, CLAHE, bilateral filter, gamma): (H, W, 3) BGR to (H, W)."""
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    equalized = cv2.createCLAHE(clipLimit=2.0, tileGridSize=(8, 8)).apply(gray)
    denoised = cv2.bilateralFilter(equalized, d=5, sigmaColor=25, sigmaSpace=3)
    return cv2.LUT(denoised, _GAMMA_TABLE)


def rasterize_polygon(polygon: Sequence[Sequence[float]], size: Sequence[int], scale: float = 1.0) -> np.ndarray:
    """Return the boolean mask, of (height, width) `size`, of a polygon whose (x, y) points are scaled by `scale`."""
    points = np.round(np.array(polygon) * scale).astype(np.int32)
    return cv2.fillPoly(np.zeros(size, np.uint8), [points], 1).view(bool)


@dataclass(frozen=True)
class Preprocessing:
    """Resize a frame, optionally enhance it, and fill everything outside the belt with `PAD_VALUE`.

    Attributes:
        scale: a fixed resize factor, which keeps instances at their training size for any frame size. With 0,
            `short_side` and `long_side` apply instead.
        short_side: the target length of the shorter side. With 0, frames are not resized.
        long_side: the maximum length of the longer side.
        enhance: whether to apply `enhance_image`.
        roi_polygon: the belt's (x, y) vertices, or empty for the entire frame.
        roi_frame_size: the (width, height) of the frame that `roi_polygon` refers to, or empty if unknown.
        use_detectron2_resize: whether to resize with `resize_as_detectron2`.
    """

    scale: float = 1.0
    short_side: int = 0
    long_side: int = 0
    enhance: bool = False
    roi_polygon: Sequence[Sequence[float]] = ()
    roi_frame_size: Sequence[int] = ()
    use_detectron2_resize: bool = False

    def get_scale(self, height: int, width: int) -> float:
        """Return the resize factor for a frame of this size."""
        if self.scale:
            return self.scale
        if not self.short_side:
            return 1.0
        return min(self.short_side / min(height, width), self.long_side / max(height, width))

    def get_roi_polygon(self, height: int, width: int) -> Sequence[Sequence[float]]:
        """Return `roi_polygon` in the pixels of a frame that has the same field of view at any resolution."""
        if not self.roi_polygon or not self.roi_frame_size:
            return self.roi_polygon
        roi_width, roi_height = self.roi_frame_size
        scale_x = width / roi_width
        scale_y = height / roi_height
        if abs(scale_x / scale_y - 1) > _ASPECT_RATIO_TOLERANCE:
            raise CoalError(
                f"the frame is {width}x{height}, but the model's belt outline is for frames with the aspect ratio of "
                f"{roi_width}x{roi_height}; train with this camera's INPUT.BELT_OUTLINE"
            )
        return [(x * scale_x, y * scale_y) for x, y in self.roi_polygon]

    def __call__(self, image: np.ndarray, scale: float | None = None) -> np.ndarray:
        """
        Args:
            image: (H, W, 3) uint8 BGR.
            scale: overrides the resize factor.

        Returns:
            (h, w, 3) uint8, or (h, w, 1) if `enhance` is set.
        """
        scale = scale or self.get_scale(*image.shape[:2])
        roi_polygon = self.get_roi_polygon(*image.shape[:2])
        resize = resize_as_detectron2 if self.use_detectron2_resize else resize_image
        image = resize(image, scale)
        if self.enhance:
            image = enhance_image(image)
        image = np.atleast_3d(image)
        if roi_polygon:
            roi_mask = rasterize_polygon(roi_polygon, image.shape[:2], scale)
            image = np.where(roi_mask[..., None], image, np.uint8(PAD_VALUE))
        return image
