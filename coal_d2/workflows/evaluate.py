"""The `evaluate` command: scores a model, or another tool's results, against labels."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coal_d2.data.dataset import Dataset, Sample
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import select_split
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import (
    Report,
    evaluate_segmenter,
    get_report_classes,
    ignore_instances_outside_roi,
    make_class_agnostic,
    score_results,
)
from coal_d2.evaluation.latency import measure_latency
from coal_d2.evaluation.report_files import REPORT_FILE
from coal_d2.evaluation.result_ids import IdConventions
from coal_d2.evaluation.results_file import read_results
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.files import write_json
from coal_d2.io.images import write_image
from coal_d2.io.output import OutputDirectory
from coal_d2.structures.classes import DEFAULT_CLASS_NAME, normalize_class_name
from coal_d2.utils.errors import CoalError
from coal_d2.visualization.image_grids import make_image_grid, validate_grid_path, write_image_grid
from coal_d2.visualization.mistakes import draw_mistakes
from coal_d2.workflows.arguments import load_segmenter

logger = logging.getLogger(__name__)

type Model = str | os.PathLike[str] | Segmenter | None

_MISTAKES_FILE = "mistakes.jpg"
_HEAT_MAPS_FILE = "heat_maps.jpg"
_HEAT_MAP_IMAGE_COUNT = 3


@dataclass(frozen=True)
class _Evaluation:
    """A report, with the ground truth and the predictions exactly as they were scored."""

    report: Report
    samples: Sequence[Sample]
    results: Results


def evaluate_model(
    model: Model,
    data: str | os.PathLike[str] | Dataset,
    *,
    split: str | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    agnostic: bool = False,
    threshold: float | None = None,
    scale: float | None = None,
    backend: str = "auto",
    classes: str | None = None,
    heat_maps: bool = False,
    mistakes_file: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    results_file: str | os.PathLike[str] | None = None,
    image_ids: str | None = None,
    category_ids: str | None = None,
) -> Report:
    """Score a model on one split of a labeled dataset, as `coal-d2 evaluate` does.

    >>> evaluate_model("run", "labels/", output_directory="evaluation")["segm"]["AP"]

    Args:
        model: a model file, a run directory, a bundle, the name of a pretrained model, the result of `train_model`,
            or a `Segmenter`. None means the default pretrained model, unless `results_file` is set.
        data: labeled images in any supported format, or a `Dataset`.
        split: the split to score. The default is val, or the only split.
        output_directory: if set, receives report.json, pr_curve.png, confusion_matrix.png and mistakes.jpg.
        agnostic: treat all instances as one class.
        threshold: the minimum score for the lump and pixel metrics. The default is the model's threshold or, for
            `results_file`, the one with the best F1 on this split.
        scale: overrides the factor by which the model resizes images.
        backend: the inference backend.
        classes: names for YOLO's class numbers or the values in mask images, such as "coal=1 gangue=2".
        heat_maps: also write heat_maps.jpg, which shows the neck's features. It requires Detectron2.
        mistakes_file: the image to draw the worst mistakes in. The default is mistakes.jpg in `output_directory`, or
            a temporary file.
        overwrite: whether `mistakes_file` may replace the file of an earlier call.
        results_file: COCO results to score instead of a model.
        image_ids: what `image_id` means in `results_file`: "labels" or "stems". The default is to infer it.
        category_ids: what `category_id` means in `results_file`: "labels", "from-0" or "from-1".

    Returns:
        The report, whose keys docs/evaluation.md describes.
    """
    conventions = IdConventions(image_ids, category_ids)
    _validate_source(model, results_file, conventions)
    if heat_maps and (output_directory is None or results_file is not None):
        raise CoalError("--heat-maps needs a model and an output directory; add --output, and omit --results")
    mistakes_path = None if mistakes_file is None else Path(mistakes_file)
    validate_grid_path(mistakes_path, overwrite)
    output = None if output_directory is None else _validate_output(Path(output_directory), heat_maps, mistakes_path)

    dataset = data if isinstance(data, Dataset) else read_dataset(Path(data), classes, need_images=results_file is None)
    dataset.problems.report()
    split, samples = select_split(dataset, split)

    visualizations = {}
    if results_file is None:
        segmenter = _get_segmenter(model, backend, threshold, scale)
        if heat_maps:
            visualizations[_HEAT_MAPS_FILE] = _draw_heat_maps(model, segmenter, scale, samples)
        evaluation = _evaluate_predictions(segmenter, samples, dataset.classes, threshold, agnostic)
    else:
        results, class_names = read_results(Path(results_file), dataset, split, samples, conventions)
        if agnostic:
            samples, results = make_class_agnostic(samples, results)
            class_names = [DEFAULT_CLASS_NAME]
        evaluation = _Evaluation(score_results(samples, class_names, results, threshold), samples, results)

    mistakes = _draw_mistakes(evaluation)
    if mistakes is not None:
        if output is not None and mistakes_path is None:
            visualizations[_MISTAKES_FILE] = mistakes
        else:
            logger.info("The worst mistakes are drawn in %s", write_image_grid(mistakes, mistakes_path))
    if output is not None:
        _write_output(output, evaluation, visualizations)
    return evaluation.report


def _validate_source(model: Model, results_file: object, conventions: IdConventions) -> None:
    if model is not None and results_file is not None:
        raise CoalError("--model and --results are mutually exclusive; pass one of them")
    if results_file is None and conventions != IdConventions():
        raise CoalError("--image-ids and --category-ids describe a results file; add --results, or omit them")


def _validate_output(directory: Path, heat_maps: bool, mistakes_path: Path | None) -> OutputDirectory:
    """Check, before any inference runs, that the output files can be written."""
    # matplotlib is slow to import, and only --output needs it.
    from coal_d2.visualization.evaluation_plots import CONFUSION_MATRIX_FILE, PR_CURVE_FILE

    file_names = [REPORT_FILE, PR_CURVE_FILE, CONFUSION_MATRIX_FILE]
    if heat_maps:
        file_names.append(_HEAT_MAPS_FILE)
    if mistakes_path is None:
        file_names.append(_MISTAKES_FILE)
    output = OutputDirectory(directory, "evaluate")
    output.validate(file_names)
    return output


def _get_segmenter(model: Model, backend: str, threshold: float | None, scale: float | None) -> Segmenter:
    if not isinstance(model, Segmenter):
        return load_segmenter(None if model is None else os.fspath(model), backend, threshold, scale)
    if backend != "auto" or scale is not None:
        raise CoalError("backend and scale cannot change a loaded Segmenter; pass them to Segmenter.load")
    return model


def _evaluate_predictions(
    segmenter: Segmenter, samples: Sequence[Sample], classes: Sequence[str], threshold: float | None, agnostic: bool
) -> _Evaluation:
    label_classes = tuple(map(normalize_class_name, classes))
    if not agnostic and segmenter.classes == (DEFAULT_CLASS_NAME,) and label_classes != segmenter.classes:
        logger.info("This model knows no classes, so every lump is counted as one class.")
        agnostic = True
    if threshold is None:
        threshold = segmenter.spec.get_threshold(classes)
    report, results = evaluate_segmenter(segmenter, samples, classes, threshold, agnostic)
    report["latency"] = measure_latency(segmenter, samples, threshold)

    samples = ignore_instances_outside_roi(samples, segmenter.spec.preprocessing)
    if agnostic:
        samples, results = make_class_agnostic(samples, results)
    return _Evaluation(report, samples, results)


def _draw_mistakes(evaluation: _Evaluation) -> np.ndarray | None:
    report = evaluation.report
    if "lumps" not in report:
        return None
    threshold = report["lumps"]["threshold"]
    return draw_mistakes(evaluation.samples, get_report_classes(report), evaluation.results, threshold)


def _draw_heat_maps(model: Model, segmenter: Segmenter, scale: float | None, samples: Sequence[Sample]) -> np.ndarray:
    """Return a grid with a row for each of the 3 densest images and a column for each level of the neck."""
    if segmenter.spec.is_semantic:
        raise CoalError("--heat-maps draws the neck of a detector, and this semantic model has none; omit the option")
    if segmenter.backend.name != "torch":
        if isinstance(model, Segmenter):
            raise CoalError('heat_maps needs the torch network; pass Segmenter.load(path, backend="torch") or the path')
        segmenter = Segmenter.load(None if model is None else os.fspath(model), "torch", scale=scale)
    from coal_d2.workflows.heat_maps import draw_neck_heat_maps

    densest_samples = sorted(samples, key=lambda sample: -len(sample.instances))[:_HEAT_MAP_IMAGE_COUNT]
    cells = []
    for sample in densest_samples:
        for level_name, heat_map in draw_neck_heat_maps(segmenter, sample.read_image()).items():
            cells.append((heat_map, f"{sample.path.name}: {level_name}"))
    return make_image_grid(cells, len(cells) // len(densest_samples))


def _write_output(output: OutputDirectory, evaluation: _Evaluation, visualizations: dict[str, np.ndarray]) -> None:
    from coal_d2.visualization.evaluation_plots import write_evaluation_plots

    report = evaluation.report
    with output.stage() as staging_directory:
        write_json(staging_directory / REPORT_FILE, report, indent=1)
        classes = get_report_classes(report)
        write_evaluation_plots(staging_directory, evaluation.samples, classes, evaluation.results, report)
        for file_name, visualization in visualizations.items():
            write_image(staging_directory / file_name, visualization, mark_as_visualization=True)
    logger.info("The report and its plots are in %s", output.path)
