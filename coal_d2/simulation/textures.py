"""Real rock textures for the simulator, cropped from labeled images."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.processing.preprocessing import resize_image
from coal_d2.simulation.stone import Stone, build_stone_from_mask
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask, find_contours, paint_masks
from coal_d2.utils.errors import CoalError

_MIN_CROP_SIDE = 20  # pixels
_MIN_PATCH_SIDE = 48  # pixels
_MIN_SOLIDITY = 0.93
_MIN_RELATIVE_BRIGHTNESS = 0.7  # of a lump, relative to its image
_MIN_HEAP_COVERAGE = 0.3  # the fraction of an image that its lumps must cover for it to serve as a bed
_MIN_CANDIDATE_COUNT = 300  # lumps to choose among when few are large enough


class _LumpCrop(NamedTuple):
    gray: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class _Heap:
    gray: np.ndarray
    ids: np.ndarray
    coarse_size: float  # the 75th percentile of the lump size by area, in pixels


class TextureLibrary:
    """Unoccluded lumps, square patches of their surfaces, and heaps.

    Samples are gray with a mean of 1, so that a material determines their color.
    """

    def __init__(self, source: Path, labeled_images: Iterable[tuple[np.ndarray, Lumps]]) -> None:
        """
        Args:
            source: the dataset's path, for the error message.
            labeled_images: pairs of a BGR image and its lumps.
        """
        self.lump_crops: list[_LumpCrop] = []
        self.surface_patches: list[np.ndarray] = []
        self.heaps: list[_Heap] = []
        for image, lumps in labeled_images:
            self._add_image(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), lumps)
        if not self.lump_crops:
            raise CoalError(
                f"{source}: has no unoccluded lump of at least {_MIN_CROP_SIDE} pixels a side; "
                "pass a dataset with larger lumps to --textures"
            )
        self.lump_crops.sort(key=lambda crop: np.count_nonzero(crop.mask))
        self.crop_sizes = np.sqrt([np.count_nonzero(crop.mask) for crop in self.lump_crops])

    def _add_image(self, gray: np.ndarray, lumps: Lumps) -> None:
        min_brightness = _MIN_RELATIVE_BRIGHTNESS * gray.mean()
        for crop in lumps.crops:
            if _is_unoccluded(crop, gray.shape) and gray[crop.window][crop.mask].mean() > min_brightness:
                self._add_lump(gray[crop.window], crop.mask)
        areas = np.sort(lumps.areas)
        if areas.sum() > _MIN_HEAP_COVERAGE * gray.size:
            ids = paint_masks(np.zeros(gray.shape, np.uint16), lumps.crops, range(1, len(lumps) + 1))
            coarse_size = float(np.interp(0.75, areas.cumsum() / areas.sum(), np.sqrt(areas)))
            self.heaps.append(_Heap(gray, ids, coarse_size))

    def _add_lump(self, gray: np.ndarray, mask: np.ndarray) -> None:
        self.lump_crops.append(_LumpCrop(gray.copy(), mask))
        # The maximum of the chessboard distance is the center of the largest inscribed square.
        edge_distance = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_C, 3)
        _, max_distance, _, (x, y) = cv2.minMaxLoc(edge_distance)
        radius = int(max_distance) - 2
        if 2 * radius >= _MIN_PATCH_SIDE:
            patch = gray[y - radius : y + radius, x - radius : x + radius]
            self.surface_patches.append(_remove_shading(patch, radius / 2))

    def sample_stone(self, rng: np.random.Generator, size: float) -> Stone:
        """Return a randomly rotated real lump of about `size` pixels, upsampled as little as possible."""
        start, stop = np.searchsorted(self.crop_sizes, (0.75 * size, 3 * size))
        start = max(0, min(start, len(self.crop_sizes) - _MIN_CANDIDATE_COUNT))
        gray, mask = self.lump_crops[rng.integers(start, max(stop, start + 1))]
        gray = gray / np.float32(max(gray[mask].mean(), 1))
        scale = 1.15 * size / np.sqrt(np.count_nonzero(mask))
        flip_step = rng.choice((-1, 1))
        channels = np.dstack([gray, mask.astype(np.float32)])[:, ::flip_step]
        if scale < 0.7:  # warpAffine would alias
            channels = cv2.resize(channels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            scale = 1

        height, width = channels.shape[:2]
        side = int(np.hypot(height, width) * scale) + 4
        rotation = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), scale)
        rotation[:, 2] += (side - np.array([width, height])) / 2
        gray = cv2.warpAffine(
            channels[..., 0], rotation, (side, side), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        soft_mask = cv2.warpAffine(channels[..., 1], rotation, (side, side))
        mask = cv2.GaussianBlur(soft_mask, (0, 0), 0.3 + size / 90) > 0.55
        mask[side // 2, side // 2] = True  # the mask must not be empty

        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        window = np.s_[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
        real_texture = np.maximum(gray[window], 0.02)
        return build_stone_from_mask(rng, np.ascontiguousarray(mask[window]), real_texture=real_texture)

    def sample_surface(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray | float:
        """Return (H, W) gains from a randomly rotated surface patch, or 1 if the library has no patch."""
        if not self.surface_patches:
            return 1.0
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), rng.uniform(0.7, 1.6))
        patch = self.surface_patches[rng.integers(len(self.surface_patches))]
        return cv2.warpAffine(patch, rotation, shape[::-1], borderMode=cv2.BORDER_REFLECT)

    def sample_bed(
        self, rng: np.random.Generator, shape: tuple[int, int], grain_size: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Downsample a heap until its coarse lumps measure `grain_size` pixels, and tile it over `shape`.

        Returns:
            The (H, W) gray levels, and an (H, W) map with a distinct id for each lump and 0 between lumps.
        """
        candidates = [self.heaps[index] for index in rng.integers(len(self.heaps), size=3)]
        heap = min(candidates, key=lambda candidate: candidate.coarse_size)
        gray = resize_image(heap.gray, min(1.0, grain_size / heap.coarse_size))
        gray = _remove_shading(gray, 3 * grain_size)
        ids = cv2.resize(heap.ids, gray.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).astype(np.int32)

        tile_height, tile_width = gray.shape
        tile_rows, rows = np.divmod(np.arange(shape[0]) + rng.integers(tile_height), tile_height)
        tile_columns, columns = np.divmod(np.arange(shape[1]) + rng.integers(tile_width), tile_width)
        # Each row of tiles is shifted, so that the tiles form no lattice.
        row_shifts = rng.integers(tile_width, size=tile_rows.max() + 1)
        columns = (columns + row_shifts[tile_rows, None]) % tile_width
        tile_indices = tile_rows[:, None] * (tile_columns.max() + 2) + np.cumsum(columns == 0, axis=1)
        tiled_ids = ids[rows[:, None], columns]
        distinct_ids = np.where(tiled_ids > 0, tiled_ids + tile_indices * (ids.max() + 1), 0)
        return gray[rows[:, None], columns], distinct_ids


def _is_unoccluded(crop: CroppedMask, image_size: tuple[int, ...]) -> bool:
    """Return whether a lump is large enough, inside the image and convex. Occlusion leaves a concavity."""
    x0, y0, x1, y1 = crop.box
    border_distance = min(x0, y0, image_size[1] - x1, image_size[0] - y1)
    if min(crop.mask.shape) < _MIN_CROP_SIDE or border_distance < 2:
        return False
    contours = find_contours(crop)
    if len(contours) != 1:
        return False
    return cv2.contourArea(contours[0]) > _MIN_SOLIDITY * cv2.contourArea(cv2.convexHull(contours[0]))


def _remove_shading(gray: np.ndarray, radius: float) -> np.ndarray:
    """Divide a gray image by its local mean within about `radius` pixels."""
    gray = gray.astype(np.float32) + 4  # the offset prevents a division by zero in black regions
    kernel_side = int(2 * radius) | 1
    kernel_size = (kernel_side, kernel_side)
    return gray / cv2.blur(cv2.blur(gray, kernel_size), kernel_size)
