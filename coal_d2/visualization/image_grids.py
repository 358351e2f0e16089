"""Grids of captioned images, such as the output of `--sheet`."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coal_d2.data.dataset import Dataset, Sample
from coal_d2.io.images import write_image
from coal_d2.io.listing import is_image
from coal_d2.io.output import stage_file, validate_output_file
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures.overlay import draw_lumps, draw_text
from coal_d2.utils.errors import CoalError
from coal_d2.visualization.overlay import CaptionedImage

_CELL_WIDTH = 400
_CELL_HEIGHT = 300
_CELL_MARGIN = 4
_CAPTION_BOTTOM_MARGIN = 12
_BACKGROUND_LEVEL = 32
_MAX_DATASET_COLUMNS = 4
_MANIFEST_KEY = "sheet"  # shared by all commands, so that each can replace a grid that another one wrote


def make_image_grid(images: Sequence[CaptionedImage], column_count: int) -> np.ndarray:
    """Return one BGR image in which each of `images` is resized to fit a cell, in row-major order."""
    row_count = math.ceil(len(images) / column_count)
    grid = np.full((row_count * _CELL_HEIGHT, column_count * _CELL_WIDTH, 3), _BACKGROUND_LEVEL, np.uint8)
    for index, (image, caption) in enumerate(images):
        height, width = image.shape[:2]
        scale = min((_CELL_WIDTH - _CELL_MARGIN) / width, (_CELL_HEIGHT - _CELL_MARGIN) / height)
        thumbnail = resize_image(image, scale)
        row, column = divmod(index, column_count)
        top = row * _CELL_HEIGHT
        left = column * _CELL_WIDTH
        cell = grid[top : top + _CELL_HEIGHT, left : left + _CELL_WIDTH]
        cell[: thumbnail.shape[0], : thumbnail.shape[1]] = thumbnail
        draw_text(cell, caption, (_CELL_MARGIN, _CELL_HEIGHT - _CAPTION_BOTTOM_MARGIN))
    return grid


def draw_sample_thumbnail(sample: Sample, class_names: tuple[str, ...]) -> np.ndarray:
    """Return the image of a sample with its annotations drawn, at most as wide as a grid cell."""
    overlay = draw_lumps(sample.read_image(), sample.to_lumps(class_names), captions=False)
    return resize_image(overlay, min(1, _CELL_WIDTH / sample.width))


def make_dataset_grid(dataset: Dataset, unreadable_paths: set[str], max_count: int = 24) -> np.ndarray | None:
    """Return a grid of evenly spaced samples with their annotations, or None if no image is readable."""
    candidates = []
    for split, samples in dataset.splits.items():
        candidates += [(split, sample) for sample in samples if str(sample.path) not in unreadable_paths]
    if not candidates:
        return None
    images = []
    for index in np.linspace(0, len(candidates) - 1, min(max_count, len(candidates))).astype(int):
        split, sample = candidates[index]
        images.append((draw_sample_thumbnail(sample, dataset.classes), f"{split}: {sample.path.name}"))
    return make_image_grid(images, min(_MAX_DATASET_COLUMNS, len(images)))


def validate_grid_path(path: Path | None, overwrite: bool) -> None:
    """Raise CoalError if `--sheet` names a file that may not be written. Call this before any slow work."""
    if path is None:
        return
    if not is_image(path):
        raise CoalError(f"--sheet {path}: the file name must end in .jpg or .png")
    validate_output_file(path, _MANIFEST_KEY, overwrite)


def write_image_grid(grid: np.ndarray, path: Path | None) -> Path:
    """Write a grid to a `path` that `validate_grid_path` accepted, or else to a temporary file. Return its path."""
    if path is None:
        path = Path(tempfile.mkdtemp(prefix="coal-d2-"), "contact_sheet.jpg")
    with stage_file(path, _MANIFEST_KEY, overwrite=True) as temporary_path:
        write_image(temporary_path, grid, mark_as_visualization=True)
    return path
