"""The `measure` command: the size distribution and class composition of images, videos or labels."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from coal_d2.belt.calibration_resolution import ResolutionValidator, format_image_size
from coal_d2.belt.sizing.apertures import parse_sieve
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.comparison import read_compared_samples
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.mass import DEFAULT_THICKNESS, build_mass_model, validate_class_name
from coal_d2.belt.sizing.sieve import SieveAnalysis, read_sieve_analysis
from coal_d2.belt.sizing.summary import DEFAULT_PERCENTILES, SUMMARY_FILE, summarize, validate_window
from coal_d2.data.dataset import Dataset, Sample
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import select_split
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.inputs import Inputs, find_inputs
from coal_d2.io.output import OutputDirectory
from coal_d2.labeling.box_to_mask import convert_boxes_to_masks
from coal_d2.structures.classes import DEFAULT_CLASS_NAME
from coal_d2.utils.errors import CoalError
from coal_d2.visualization.size_overlays import OverlayGallery
from coal_d2.visualization.size_report import RunMetadata
from coal_d2.workflows.arguments import (
    PathLike,
    PolygonLike,
    ProgressWrapper,
    load_calibration,
    load_correction,
    load_segmenter,
    require_millimeters,
    skip_progress,
    to_path_list,
    validate_positive,
)
from coal_d2.workflows.measurement_collector import MAX_OVERLAYS_PER_VIDEO, MeasurementCollector
from coal_d2.workflows.measurement_result import (
    CORRECTION_FILE,
    IMAGES_FILE,
    LUMPS_FILE,
    REPORT_FILE,
    WORKBOOK_FILE,
    MeasurementResult,
)

logger = logging.getLogger(__name__)

_MAX_LISTED_FAILURES = 20
_MAX_LISTED_IMAGE_SIZES = 5


def measure_sizes(
    inputs: PathLike | Iterable[PathLike],
    *,
    output_directory: PathLike | None = None,
    mm_per_pixel: float | None = None,
    same_scale: bool = False,
    camera: PathLike | None = None,
    outline: PolygonLike | None = None,
    model: PathLike | None = None,
    from_labels: bool = False,
    split: str | None = None,
    sieves: Sequence[float | str] | None = None,
    percentiles: Sequence[float] | None = None,
    window: Sequence[float] | None = None,
    oversize: float | None = None,
    sieve: PathLike | None = None,
    correction: PathLike | None = None,
    compare: PathLike | Iterable[PathLike] = (),
    density: Mapping[str, float] | None = None,
    gangue_class: str | Sequence[str] = (),
    thickness: float = DEFAULT_THICKNESS,
    direction: str | None = None,
    belt_speed: float | None = None,
    period: int = 60,
    threshold: float | None = None,
    scale: float | None = None,
    backend: str = "auto",
    classes: str | None = None,
    overwrite: bool = False,
    progress: ProgressWrapper = skip_progress,
) -> MeasurementResult:
    """Measure the lumps in all inputs as one sample. The keywords are the flags of `coal-d2 measure`.

    >>> result = measure_sizes("images/", mm_per_pixel=0.8, density={"lump": 1.4})
    >>> result.summary["d50_mm"]
    >>> result.plots["passing"]

    Sizes are in millimeters with `mm_per_pixel` or `camera`, and otherwise in pixels. An input that cannot be measured
    is logged and listed in the result's `failures`. CoalError is raised for an invalid argument, or if no input can
    be measured.

    Args:
        inputs: images, videos, directories or glob patterns; with `from_labels`, datasets.
        output_directory: receives the tables, summary.json and the report. If it is None, no file is written.
        mm_per_pixel: the size of a pixel on the belt, at the most common resolution of the inputs.
        same_scale: whether `mm_per_pixel` is valid for images of every size, because they are crops.
        camera: a camera file from `coal-d2 calibrate`, instead of `mm_per_pixel`.
        outline: the belt's polygon, as (x, y) image points.
        model: a model file, a bundle, or the name of a pretrained model. The default is "rt".
        from_labels: whether to measure the annotations of datasets instead of running a model.
        split: with `from_labels`, the only split to measure.
        sieves: the limits of the size classes, as numbers or as text with a unit, such as "1/2 in".
        percentiles: the D values to report, in percent. The default is 10, 50 and 80, which the summary always has.
        window: the lower and upper limit of a size range whose mass percentage is reported.
        oversize: the size above which lumps are counted as oversize.
        sieve: a laboratory's sieve analysis as CSV or .xlsx, to plot and to fit a correction to.
        correction: a correction.json from an earlier run with `sieve`, to apply to the sizes.
        compare: the output directories of earlier runs, whose curves are plotted with this one's.
        density: t/m3 by class name. The default is 1.4 for coal and 2.3 for every other class.
        gangue_class: the classes that are gangue, in addition to those with a usual name of it.
        thickness: the ratio of a lump's height to its minimum Feret diameter.
        direction: the direction in which the belt moves in a video: "down", "up", "left" or "right".
        belt_speed: in m/s. By default it is estimated from the video.
        period: the seconds of video in one row of trend.csv, an even number.
        threshold, scale, backend: see `Segmenter.load`.
        classes: with `from_labels`, the names of YOLO class numbers or of mask values, in the syntax of `--classes`.
        overwrite: whether an existing correction.json may be replaced.
        progress: wraps the iteration over images and over video frames, to report progress.
    """
    if from_labels and model:
        raise CoalError("--from-labels and --model are mutually exclusive; pass only one")
    start_time = datetime.now().astimezone()
    apertures = [parse_sieve(size, "--sieves") if isinstance(size, str) else size for size in sieves or ()]
    sieve_names = {aperture: size for aperture, size in zip(apertures, sieves or ()) if isinstance(size, str)}
    percentiles = sorted(set(percentiles or DEFAULT_PERCENTILES))
    _validate_size_arguments(apertures, percentiles, window, oversize, period)
    calibration = load_calibration(mm_per_pixel=mm_per_pixel, camera=camera, direction=direction, outline=outline)
    if sieve_names:
        require_millimeters(calibration, "--sieves with a unit")
    earlier_samples = read_compared_samples(list(map(Path, to_path_list(compare))), calibration.unit)
    size_correction = load_correction(correction, calibration)
    sieve_analysis = None
    if sieve is not None:
        require_millimeters(calibration, "--sieve")
        sieve_analysis = read_sieve_analysis(Path(sieve))
    output = None
    if output_directory is not None:
        output = _prepare_output(Path(output_directory), overwrite, writes_correction=sieve is not None)

    input_paths = to_path_list(inputs)
    if from_labels:
        datasets = _read_datasets(input_paths, classes)
        class_names = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
        image_count = sum(len(_select_samples(dataset, split)) for dataset in datasets)
    else:
        input_files = find_inputs(input_paths)
        segmenter = load_segmenter(model, backend, threshold, scale, require_masks=True, log_notice=False)
        class_names = list(segmenter.classes)
        image_count = len(input_files.images) + MAX_OVERLAYS_PER_VIDEO * len(input_files.videos)
    gangue_classes = [gangue_class] if isinstance(gangue_class, str) else list(gangue_class)
    for name in gangue_classes:
        validate_class_name(name, class_names, f"--gangue-class {name}")
    mass_model = build_mass_model(density, class_names, thickness=thickness)
    batch = Batch(calibration, mass_model, size_correction, gangue_classes=gangue_classes)
    collector = MeasurementCollector(batch, period, oversize, progress)
    if mm_per_pixel is not None and not same_scale:
        collector.resolution_validator = ResolutionValidator()
    if output is not None:
        collector.gallery = OverlayGallery(class_names, image_count, calibration.roi_polygon)
    metadata = RunMetadata(
        start_time=start_time,
        inputs=list(map(str, input_paths)),
        mask_source="labels" if from_labels else f"model {model or 'rt'}",
        camera_file=None if camera is None else str(camera),
        percentiles=percentiles,
        sieve_names=sieve_names,
    )

    with ExitStack() as stack:
        # Lock the output directory before the slow work starts.
        staging_directory = None if output is None else stack.enter_context(output.stage())
        if from_labels:
            _measure_datasets(collector, datasets, split)
        else:
            _measure_files(collector, segmenter, input_files, belt_speed)
        if not batch.frame_count:
            reason = collector.failures[0] if collector.failures else "there is no image"
            raise CoalError(f"nothing could be measured: {reason}")

        summary = summarize(batch, apertures, window, oversize, percentiles)
        summary["warnings"] += _describe_failures(collector.failures) + _describe_crops(collector) + collector.warnings
        fitted_correction = None
        if sieve_analysis is not None:
            fitted_correction = _fit_correction(batch, sieve_analysis)
            summary["lab"] = sieve_analysis.to_json() | fitted_correction.to_json()
        summary["not_measured"] = collector.failures
        summary = json.loads(json.dumps(summary))  # converts NumPy scalars to Python's
        result = MeasurementResult(summary, fitted_correction, collector, metadata, sieve_analysis, earlier_samples)
        if staging_directory is not None:
            result._write_files(staging_directory)

    for warning in summary["warnings"]:
        logger.warning("%s", warning)
    return result


def _validate_size_arguments(
    sieves: Sequence[float],
    percentiles: Sequence[float],
    window: Sequence[float] | None,
    oversize: float | None,
    period: int,
) -> None:
    for percentile in percentiles:
        if not 0 < percentile < 100:
            raise CoalError(f"--percentiles must be in (0, 100), such as 20,50,80, got {percentile:g}")
    for size in sieves:
        validate_positive(size, "--sieves")
    if window is not None:
        validate_window(window)
        for size in window:
            validate_positive(size, "--window")
    validate_positive(oversize, "--oversize")
    if period < 2 or period % 2:  # a period is the sum of the monitor's intervals of 2 seconds
        raise CoalError(f"--period must be an even number of seconds, at least 2, got {period}")


def _prepare_output(path: Path, overwrite: bool, writes_correction: bool) -> OutputDirectory:
    """Return the output directory, after validating that the result files may be written."""
    output = OutputDirectory(path, "measure", overwrite, is_protected=lambda name: name == CORRECTION_FILE)
    file_names = [LUMPS_FILE, IMAGES_FILE, SUMMARY_FILE, REPORT_FILE, WORKBOOK_FILE]
    if writes_correction:
        file_names.append(CORRECTION_FILE)
    output.validate(file_names)
    return output


def _read_datasets(paths: list[PathLike], classes: str | None) -> list[Dataset]:
    unique_paths = dict.fromkeys(map(Path, paths))
    datasets = [read_dataset(path, classes, need_images=False) for path in unique_paths]
    for dataset in datasets:
        dataset.problems.report()
    return datasets


def _select_samples(dataset: Dataset, split: str | None) -> list[Sample]:
    return select_split(dataset, split)[1] if split else list(dataset)


def _measure_datasets(collector: MeasurementCollector, datasets: list[Dataset], split: str | None) -> None:
    labeled_samples = []
    for dataset in datasets:
        samples = _select_samples(dataset, split)
        labeled_samples += [(sample, dataset.classes) for sample in convert_boxes_to_masks(samples)]
        if any(sample.has_boxes for sample in samples):
            collector.warnings.append(f"{dataset.source}: its boxes were converted to masks by the teacher model.")
    collector.add_samples(labeled_samples)
    problem_count = sum(len(dataset.problems) for dataset in datasets)
    if problem_count:
        collector.warnings.append(f"The labels have {problem_count} warnings; `coal-d2 data check` lists them.")


def _measure_files(
    collector: MeasurementCollector, segmenter: Segmenter, inputs: Inputs, belt_speed: float | None
) -> None:
    collector.batch.confusion_counts = _get_confusion_counts(segmenter)
    collector.add_inputs(segmenter, inputs, belt_speed)
    # The notice of a model without classes is about densities and gangue, which the report explains where they apply.
    if segmenter.spec.notice and DEFAULT_CLASS_NAME not in segmenter.classes:
        collector.warnings.append(segmenter.spec.notice)


def _get_confusion_counts(segmenter: Segmenter) -> dict[str, dict[str, int]]:
    """Return the model's validation lumps, by true class and then by predicted class."""
    confusion_counts = {}
    for true_name, row in zip(segmenter.classes, segmenter.spec.confusion_matrix):
        confusion_counts[true_name] = dict(zip(segmenter.classes, row))
    return confusion_counts


def _describe_failures(failures: list[str]) -> list[str]:
    messages = [f"Not measured: {failure}." for failure in failures[:_MAX_LISTED_FAILURES]]
    if len(failures) > _MAX_LISTED_FAILURES:
        messages.append(f"{len(failures)} inputs in total are not measured; images.csv lists them.")
    return messages


def _describe_crops(collector: MeasurementCollector) -> list[str]:
    validator = collector.resolution_validator
    if validator is None or validator.reference_size is None or not validator.crop_sizes:
        return []
    listing = ", ".join(map(format_image_size, sorted(validator.crop_sizes)[:_MAX_LISTED_IMAGE_SIZES]))
    if len(validator.crop_sizes) > _MAX_LISTED_IMAGE_SIZES:
        listing += " and other sizes"
    reference = format_image_size(validator.reference_size)
    return [f"The images of {listing} are taken to be crops at the same scale as those of {reference}."]


def _fit_correction(batch: Batch, sieve_analysis: SieveAnalysis) -> Correction:
    curves = batch.compute_curves(corrected=False)
    if not curves:
        raise CoalError("--sieve: no complete lump was detected, so there is no curve to compare with it")
    return Correction.fit(curves["mass"], sieve_analysis)
