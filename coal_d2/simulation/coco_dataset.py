"""Simulated images as a COCO dataset."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.data.formats.coco import SURFACE_KEYS, build_categories, build_coco_file, to_coco_results
from coal_d2.io.files import write_json
from coal_d2.io.images import write_image
from coal_d2.simulation.materials import CLASS_NAMES
from coal_d2.simulation.scene import BeltScene
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures import rle
from coal_d2.structures.masks import CroppedMask

type CocoEntry = dict[str, Any]


def write_simulated_dataset(
    simulation: Simulation,
    output_directory: Path,
    image_counts: dict[str, int],
    progress: Callable[[Iterable[Any], int], Iterable[Any]] | None = None,
    pool: Executor | None = None,
) -> None:
    """Write SPLIT/ and SPLIT.json for each split. Annotations also hold each lump's true size and volume.

    Args:
        simulation: the parameters of the images.
        output_directory: the dataset's root.
        image_counts: the number of images in each split. A split with no images is not written.
        progress: wraps the results of a split, given their count, to report progress.
        pool: renders the images in parallel, if it is set.
    """
    map_function = map if pool is None else pool.map
    for series, (split, image_count) in enumerate(image_counts.items()):
        if image_count == 0:
            continue
        write_sample = partial(_write_sample, simulation, output_directory / split, series)
        results: Iterable[tuple[CocoEntry, list[CocoEntry]]] = map_function(write_sample, range(image_count))
        if progress is not None:
            results = progress(results, image_count)
        images = []
        annotations = []
        for image_entry, image_annotations in results:
            images.append(image_entry)
            annotations.extend(image_annotations)
        info = {"description": "Simulated by coal_d2", "mm_per_pixel": simulation.mm_per_pixel}
        content = {"info": info} | build_coco_file(images, annotations, CLASS_NAMES)
        write_json(output_directory / f"{split}.json", content)


def _write_sample(
    simulation: Simulation, image_directory: Path, series: int, index: int
) -> tuple[CocoEntry, list[CocoEntry]]:
    """Render and write one image, and return its image entry and its annotations."""
    image, scene = simulation.render_image(index, series)
    image_id = index + 1
    file_name = f"{index:05d}.jpg"
    write_image(image_directory / file_name, image)
    entry: CocoEntry = {"id": image_id, "width": simulation.width, "height": simulation.height, "file_name": file_name}
    for key, label in SURFACE_KEYS.items():
        entry[key] = _encode_mask(scene.surface == label)
    return entry, _build_annotations(simulation, scene, image_id)


def _build_annotations(simulation: Simulation, scene: BeltScene, image_id: int) -> list[CocoEntry]:
    annotations = to_coco_results(scene.lumps, image_id)
    for annotation, size, volume in zip(annotations, scene.sizes.tolist(), scene.volumes.tolist(), strict=True):
        del annotation["score"]
        annotation["iscrowd"] = 0
        annotation.update(simulation.build_truth_fields(size, volume))
    if scene.ignore_mask.any():  # COCO can express an ignored region only as a crowd of every category
        mask = _encode_mask(scene.ignore_mask)
        region = {"image_id": image_id, "segmentation": mask, "bbox": rle.get_box(mask), "area": rle.get_area(mask)}
        for category in build_categories(CLASS_NAMES):
            annotations.append(region | {"category_id": category["id"], "iscrowd": 1})
    return annotations


def _encode_mask(mask: np.ndarray) -> rle.Rle:
    return rle.encode(CroppedMask(0, 0, mask), mask.shape)
