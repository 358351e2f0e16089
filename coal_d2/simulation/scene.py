"""Rendering of a loaded belt section, with the ground truth of every lump on it."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from coal_d2.simulation.belt_surface import generate_lane_mask, render_belt
from coal_d2.simulation.canvas import BED_CATEGORY, BELT_CATEGORY, PLANK_CATEGORY, WIRE_CATEGORY, Canvas, SceneObject
from coal_d2.simulation.fines_bed import generate_bed_mask, render_fines_bed
from coal_d2.simulation.foreign_objects import generate_foreign_object
from coal_d2.simulation.loads import Load
from coal_d2.simulation.materials import CLASS_NAMES
from coal_d2.simulation.noise import sample_log_uniform
from coal_d2.simulation.optics import Lamp, apply_camera_tilt
from coal_d2.simulation.stone import Stone, generate_stone
from coal_d2.simulation.textures import TextureLibrary
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import split_id_map
from coal_d2.structures.surface import COARSE, EMPTY_BELT, FINES, FINES_AREA, LOAD, MIN_IGNORE_AREA, MIN_LABEL_AREA

_MIN_VISIBLE_FRACTION = 0.2  # of a lump's area within the frame, for it to be labeled


@dataclass
class BeltScene:
    """A rendered scene and its ground truth. Sizes are in pixels, and volumes in cubic pixels.

    Attributes:
        radiance: (H, W, 3) float32, the input of `Camera.capture`.
        lumps: the visible part of each lump that is large enough to label.
        sizes, volumes: (N,) true values for `lumps`, regardless of occlusion.
        all_sizes, all_volumes: the same for every lump whose center is in the scene, buried and tiny ones included.
        ignore_mask: (H, W) bool, where a lump is visible but has no label.
        surface: (H, W) map of the labels in `structures.surface`.
    """

    radiance: np.ndarray
    lumps: Lumps
    sizes: np.ndarray
    volumes: np.ndarray
    all_sizes: np.ndarray
    all_volumes: np.ndarray
    ignore_mask: np.ndarray
    surface: np.ndarray


def render_scene(
    rng: np.random.Generator,
    load: Load,
    shape: tuple[int, int],
    lamp: Lamp,
    belt_seed: int,
    keep_inside: bool = False,
    textures: TextureLibrary | None = None,
) -> BeltScene:
    """Render a section of loaded belt.

    Args:
        rng: the random generator for the lumps and the foreign objects.
        load: the parameters of the material.
        shape: (height, width).
        lamp: the lighting.
        belt_seed: the seed for the belt and the fines. Scenes with the same seed have the same belt.
        keep_inside: whether no lump may be truncated by the border.
        textures: real rock to mix with the procedural rock.
    """
    belt_rng = np.random.default_rng(belt_seed)
    lane_mask = generate_lane_mask(belt_rng, shape, load.lane_width)
    belt = render_belt(belt_rng, shape, load, lane_mask)
    canvas = Canvas(belt)
    if textures is not None and load.is_varied and belt_rng.random() < 0.6:
        # Otherwise a real texture alone would identify a lump.
        canvas.gray *= textures.sample_surface(belt_rng, shape) ** np.float32(belt_rng.uniform(0.15, 0.6))
    if load.matches_belt_color:  # the same dust covers the belt and the lumps
        brightness = min(float(canvas.gray[lane_mask].mean()) * rng.uniform(0.5, 1.2), 0.8)
        material = replace(load.sample_material(rng), brightness=brightness, tint=belt.tint)
        load = replace(load, base_material=material, has_mixed_rock_types=False)
    bed = None
    if load.bed_fraction:
        material = load.sample_material(belt_rng)
        bed = render_fines_bed(belt_rng, shape, material, load.grain_size, textures)
        canvas.add_bed(bed, generate_bed_mask(belt_rng, lane_mask, load.bed_fraction, load.grain_size), material)

    first_lump_id = len(canvas.objects)
    _add_lumps(rng, canvas, load, lane_mask, keep_inside, textures)
    lump_ids = slice(first_lump_id, len(canvas.objects))
    if bed is not None and load.dust_strength:
        canvas.add_dust(rng, bed, load.dust_strength)
    if load.is_wet:
        canvas.add_menisci(rng)
    _add_foreign_objects(rng, canvas, load, lane_mask, keep_inside)

    radiance = _compute_radiance(rng, canvas, lamp, 0.7 * load.typical_size)
    ids = canvas.ids
    if load.tilt and not keep_inside:
        radiance, ids = apply_camera_tilt(radiance, ids, load.tilt)
    return _build_labeled_scene(radiance, ids, canvas.objects, lump_ids)


def _add_lumps(
    rng: np.random.Generator,
    canvas: Canvas,
    load: Load,
    lane_mask: np.ndarray,
    keep_inside: bool,
    textures: TextureLibrary | None,
) -> None:
    sizes = load.sample_sizes(rng, int(lane_mask.sum()))
    if load.max_overlap > 0.2 and not load.is_graded:
        # Descending order fills a single layer without a size bias, but a heap has no such order.
        sizes = sizes[np.argsort(np.log(sizes) + rng.normal(0, 0.6, len(sizes)))]
    real_fraction = 0.0 if textures is None else rng.choice((0.3, 0.7, 1.0))
    can_embed = (load.bed_fraction > 0.7 or load.is_wet) and load.max_overlap < 0.5
    for size in sizes.tolist():
        stone = _sample_stone(rng, load, size, textures, real_fraction)
        position = canvas.find_position(rng, stone, lane_mask, load.max_overlap, keep_inside)
        if position is None:
            continue
        material = load.sample_material(rng)
        is_embedded = can_embed and rng.random() < 0.5
        depth = sample_log_uniform(rng, 0.03, 0.45)
        canvas.add_stone(rng, stone, material, position, material.class_id, depth if is_embedded else 0.0)


def _sample_stone(
    rng: np.random.Generator, load: Load, size: float, textures: TextureLibrary | None, real_fraction: float
) -> Stone:
    """Return a procedural lump or, with the probability `real_fraction`, one from `textures`."""
    bar_fraction = 0.0
    if load.has_mixed_rock_types:
        bar_fraction = 0.45
    elif load.is_varied:
        bar_fraction = 0.02
    is_bar = rng.random() < bar_fraction
    is_slab = rng.random() < load.slab_fraction
    if textures is not None and not (is_bar or is_slab) and rng.random() < real_fraction:
        return textures.sample_stone(rng, size)
    stone = generate_stone(rng, size / 2 if is_bar else size, load.roundness, is_bar, is_slab)
    if textures is not None and size > 30 and rng.random() < 0.6:
        stone.surface_texture = textures.sample_surface(rng, stone.mask.shape)
    return stone


def _add_foreign_objects(
    rng: np.random.Generator, canvas: Canvas, load: Load, lane_mask: np.ndarray, keep_inside: bool
) -> None:
    for _ in range(rng.poisson(load.mean_foreign_count)):
        shape, material, is_plank = generate_foreign_object(rng)
        position = canvas.find_position(rng, shape, lane_mask, max_overlap=1, keep_inside=keep_inside)
        if position is not None:
            canvas.add_stone(rng, shape, material, position, PLANK_CATEGORY if is_plank else WIRE_CATEGORY)


def _compute_radiance(rng: np.random.Generator, canvas: Canvas, lamp: Lamp, lump_size: float) -> np.ndarray:
    gloss = np.array([scene_object.gloss for scene_object in canvas.objects], np.float32)
    tints = np.array([scene_object.tint for scene_object in canvas.objects], np.float32)
    shading = lamp.compute_shading(rng, canvas.relief, canvas.elevation, gloss[canvas.ids], lump_size)
    return cv2.multiply(tints.take(canvas.ids, 0), cv2.merge([canvas.gray * shading] * 3))


def _build_labeled_scene(
    radiance: np.ndarray, ids: np.ndarray, objects: list[SceneObject], lump_ids: slice
) -> BeltScene:
    """Derive the ground truth from the id map. `lump_ids` selects the lumps that were sampled from the load."""
    categories = np.array([scene_object.category for scene_object in objects])
    areas = np.array([scene_object.area for scene_object in objects])
    sizes = np.array([scene_object.size for scene_object in objects], np.float32).astype(float)
    volumes = np.array([scene_object.volume for scene_object in objects], np.float32).astype(float)
    visible_areas = np.bincount(ids.ravel(), minlength=len(objects))

    is_lump = categories >= 0
    is_labeled = is_lump & (visible_areas >= np.maximum(MIN_LABEL_AREA, _MIN_VISIBLE_FRACTION * areas))
    is_ignored = (is_lump & ~is_labeled & (visible_areas >= MIN_IGNORE_AREA)) | (categories == PLANK_CATEGORY)
    surface_labels = np.full(len(objects), LOAD, np.uint8)
    surface_labels[categories == BELT_CATEGORY] = EMPTY_BELT
    surface_labels[is_lump | (categories == BED_CATEGORY)] = FINES
    surface_labels[is_lump & (np.maximum(areas, visible_areas) >= FINES_AREA)] = COARSE

    crops = split_id_map(np.where(is_labeled[ids], ids, 0))
    labeled_ids = list(crops)
    return BeltScene(
        radiance=radiance,
        lumps=Lumps.from_crops(ids.shape, list(crops.values()), categories[labeled_ids], None, CLASS_NAMES),
        sizes=sizes[labeled_ids],
        volumes=volumes[labeled_ids],
        all_sizes=sizes[lump_ids],
        all_volumes=volumes[lump_ids],
        ignore_mask=is_ignored[ids],
        surface=surface_labels[ids],
    )
