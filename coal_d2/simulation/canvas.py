"""The maps into which the belt, the fines and the lumps of a scene are composited."""

from typing import NamedTuple

import cv2
import numpy as np

from coal_d2.simulation.belt_surface import BeltSurface
from coal_d2.simulation.fines_bed import FinesBed, generate_grains
from coal_d2.simulation.materials import Material
from coal_d2.simulation.noise import apply_soft_threshold, generate_noise
from coal_d2.simulation.stone import Stone, Window, render_stone_surface

# The categories of objects that are not lumps. A lump's category is its class id, which is never negative.
BELT_CATEGORY = -1
BED_CATEGORY = -2
WIRE_CATEGORY = -3
PLANK_CATEGORY = -4

_BED_THICKNESS = 2  # pixels
_MAX_POSITION_ATTEMPTS = 12


class SceneObject(NamedTuple):
    """The properties of one id in a canvas. `area` counts its pixels within the frame, occluded ones included."""

    category: int
    tint: np.ndarray
    gloss: float = 0.0
    area: int = 0
    size: float = 0.0
    volume: float = 0.0


class Canvas:
    """A scene under construction. All maps are (H, W).

    Attributes:
        gray: gray levels before shading.
        relief: the height of each surface within its own object.
        elevation: the height above the belt.
        ids: the index into `objects` of the visible object.
        is_occupied: where a lump or a foreign object has been placed.
        objects: the belt, followed by the other objects in the order in which they were added.
    """

    def __init__(self, belt: BeltSurface) -> None:
        self.gray = belt.gray
        self.relief = belt.relief
        self.elevation = belt.relief.copy()
        self.ids = np.zeros(belt.gray.shape, np.int32)
        self.is_occupied = np.zeros(belt.gray.shape, bool)
        self.objects = [SceneObject(BELT_CATEGORY, belt.tint)]

    def add_bed(self, bed: FinesBed, mask: np.ndarray, material: Material) -> None:
        """Cover the belt with fines under `mask`. Each lump in a bed from a real image becomes an object."""
        np.copyto(self.gray, bed.gray, where=mask)
        np.copyto(self.relief, bed.relief, where=mask)
        np.copyto(self.elevation, bed.relief + _BED_THICKNESS, where=mask)
        self.ids[mask] = len(self.objects)
        self.objects.append(SceneObject(BED_CATEGORY, material.tint, material.gloss))
        if bed.ids is None:
            return
        lump_mask = mask & (bed.ids > 0)
        _, lump_indices, areas = np.unique(bed.ids[lump_mask], return_inverse=True, return_counts=True)
        self.ids[lump_mask] = len(self.objects) + lump_indices
        for area in areas:
            # The true shape of these lumps is unknown, so size and volume are estimated from the area.
            size = 0.9 * area**0.5
            volume = 0.4 * area**1.5
            self.objects.append(SceneObject(material.class_id, material.tint, area=area, size=size, volume=volume))

    def find_position(
        self, rng: np.random.Generator, stone: Stone, lane_mask: np.ndarray, max_overlap: float, keep_inside: bool
    ) -> tuple[int, int] | None:
        """Return a random (x, y) for the top-left corner of `stone`, or None if no attempt succeeds.

        Args:
            rng: the random generator.
            stone: the shape to position.
            lane_mask: where its center may be.
            max_overlap: the fraction of it that may lie on occupied pixels.
            keep_inside: whether it must not be truncated by the canvas's border.
        """
        stone_size = np.array(stone.mask.shape[::-1])
        canvas_size = np.array(self.ids.shape[::-1])
        center_offset = stone_size // 2
        sample_shape = (4 * _MAX_POSITION_ATTEMPTS, 2)
        if not keep_inside:
            centers = rng.integers(0, canvas_size, sample_shape)
        elif (stone_size < canvas_size).all():
            centers = rng.integers(center_offset, canvas_size - stone_size + center_offset, sample_shape)
        else:
            return None
        columns, rows = centers.T
        is_candidate = lane_mask[rows, columns]
        if max_overlap <= 0.3:  # an occupied center would exceed so low a limit
            is_candidate &= ~self.is_occupied[rows, columns]
        for x, y in (centers[is_candidate][:_MAX_POSITION_ATTEMPTS] - center_offset).tolist():
            canvas_window, stone_window = self._get_windows(stone, x, y)
            is_overlapping = self.is_occupied[canvas_window][stone.mask[stone_window]]
            if np.count_nonzero(is_overlapping) <= max_overlap * len(is_overlapping):
                return x, y
        return None

    def add_stone(
        self,
        rng: np.random.Generator,
        stone: Stone,
        material: Material,
        position: tuple[int, int],
        category: int,
        embedded_fraction: float = 0.0,
    ) -> None:
        """Place `stone` on top of the scene, or press `embedded_fraction` of its height into the scene."""
        canvas_window, stone_window = self._get_windows(stone, *position)
        mask = stone.mask[stone_window]
        relief = stone.relief[stone_window]
        area = int(np.count_nonzero(mask))
        object_id = len(self.objects)
        self.objects.append(SceneObject(category, material.tint, material.gloss, area, stone.size, stone.volume))
        if area == 0:
            return
        gray, textured_relief = render_stone_surface(rng, material, stone, stone_window)
        support = self.elevation[canvas_window]
        if embedded_fraction:
            elevation = relief + (support[mask].mean() - np.float32(embedded_fraction) * stone.relief.max())
            visible_mask = mask & (elevation > support)
        else:
            elevation = relief + (support[mask].mean() + np.float32(0.15 * stone.size))
            elevation = np.maximum(elevation, support + np.float32(0.1 * stone.size))
            visible_mask = mask
        np.copyto(self.gray[canvas_window], gray, where=visible_mask)
        np.copyto(self.relief[canvas_window], textured_relief, where=visible_mask)
        np.copyto(self.elevation[canvas_window], elevation, where=visible_mask)
        self.ids[canvas_window][visible_mask] = object_id
        self.is_occupied[canvas_window] |= visible_mask

    def add_dust(self, rng: np.random.Generator, bed: FinesBed, strength: float) -> None:
        """Add a film and grains of the bed's fines to the lumps. The covered pixels keep their lump's id."""
        shape = self.gray.shape
        bed_brightness = bed.gray.mean()
        film = apply_soft_threshold(generate_noise(rng, shape, 1.5), threshold=0.6 - 1.5 * strength, sharpness=1)
        opacity = film * self.is_occupied * np.float32(0.7 * strength)
        dust_gray = bed_brightness * (1 + 0.1 * generate_noise(rng, shape, 0.5))
        self.gray += (dust_gray - self.gray) * opacity

        grain_gray, grain_relief = generate_grains(rng, shape, rng.uniform(2.5, 7), coverage=0.3 * strength**2)
        grain_mask = (grain_gray > 0) & self.is_occupied & (generate_noise(rng, shape, 2) > -0.5)
        np.copyto(self.gray, grain_gray * bed_brightness * np.float32(rng.uniform(0.5, 1.2)), where=grain_mask)
        grain_relief *= grain_mask
        self.relief += grain_relief
        self.elevation += grain_relief

    def add_menisci(self, rng: np.random.Generator) -> None:
        """Darken the boundary of each lump, where the water surface slopes and does not reflect the lamp."""
        is_boundary = cv2.morphologyEx(self.ids.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
        menisci = cv2.GaussianBlur(is_boundary.astype(np.float32), (0, 0), rng.uniform(0.7, 2.5))
        variation = apply_soft_threshold(generate_noise(rng, self.ids.shape, 1.5), threshold=-1.5, sharpness=0.5)
        self.gray *= 1 - menisci * variation * np.float32(rng.uniform(0.3, 0.9))

    def _get_windows(self, stone: Stone, x: int, y: int) -> tuple[Window, Window]:
        """Return the intersection of the canvas and a stone at (x, y), in the canvas's and in the stone's pixels."""
        x0 = max(x, 0)
        y0 = max(y, 0)
        x1 = max(x0, min(x + stone.mask.shape[1], self.ids.shape[1]))
        y1 = max(y0, min(y + stone.mask.shape[0], self.ids.shape[0]))
        return np.s_[y0:y1, x0:x1], np.s_[y0 - y : y1 - y, x0 - x : x1 - x]
