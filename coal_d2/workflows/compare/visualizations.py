"""Image grids of each row's predictions and of its neck's heat maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from coal_d2.data.dataset import Sample
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.images import write_image
from coal_d2.structures.overlay import draw_lumps
from coal_d2.visualization.image_grids import make_image_grid
from coal_d2.workflows.compare.external_results import ExternalResults
from coal_d2.workflows.heat_maps import MAX_LEVELS, draw_neck_heat_maps

PREDICTIONS_FILE = "predictions.jpg"
HEAT_MAPS_FILE = "heat_maps.jpg"
_EXAMPLE_COUNT = 3


def write_visualizations(
    directory: Path,
    samples: Sequence[Sample],
    classes: tuple[str, ...],
    run_directories: Mapping[str, Path],
    external_results: Mapping[str, ExternalResults],
) -> None:
    """Write predictions.jpg and, if any row is a detector, heat_maps.jpg.

    Args:
        directory: the output directory.
        samples: the split that was scored.
        classes: the class names of the labels.
        run_directories: the run to show for each trained row.
        external_results: the rows of other tools.
    """
    sample_indices = _select_examples(samples)
    images = [samples[index].read_image() for index in sample_indices]
    rows = [("Labels", [samples[index].to_lumps(classes) for index in sample_indices])]
    heat_map_cells = []
    for title, run_directory in run_directories.items():
        segmenter = Segmenter.load(run_directory, "torch")
        rows.append((title, [segmenter(image) for image in images]))
        if not segmenter.spec.is_semantic:
            for level_name, heat_map in draw_neck_heat_maps(segmenter, images[0]).items():
                heat_map_cells.append((heat_map, f"{title}: {level_name}"))
    for title, results in external_results.items():
        rows.append((title, [results.get_lumps(index) for index in sample_indices]))

    prediction_cells = []
    for title, row_lumps in rows:
        for image, lumps in zip(images, row_lumps):
            prediction_cells.append((draw_lumps(image, lumps, captions=False), title))
    prediction_grid = make_image_grid(prediction_cells, len(images))
    write_image(directory / PREDICTIONS_FILE, prediction_grid, mark_as_visualization=True)
    if heat_map_cells:
        heat_map_grid = make_image_grid(heat_map_cells, MAX_LEVELS)
        write_image(directory / HEAT_MAPS_FILE, heat_map_grid, mark_as_visualization=True)


def _select_examples(samples: Sequence[Sample]) -> list[int]:
    """Return the indices of 3 samples, spread over the half that has the most instances."""
    indices = sorted(range(len(samples)), key=lambda index: -len(samples[index].instances))
    stride = max(1, len(indices) // (2 * _EXAMPLE_COUNT))
    return indices[::stride][:_EXAMPLE_COUNT]
