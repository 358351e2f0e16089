"""The `predict` command: a COCO file, overlays and LabelMe pre-labels for images and videos."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.data.formats.coco import build_coco_file, to_coco_results
from coal_d2.data.formats.labelme import to_labelme
from coal_d2.data.writer import copy_upright_image
from coal_d2.inference.batch import segment_files
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.files import write_json
from coal_d2.io.images import write_image
from coal_d2.io.inputs import ImageSource, Inputs, find_inputs
from coal_d2.io.listing import make_unique_names
from coal_d2.io.output import OutputDirectory
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.overlay import draw_lumps
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.arguments import PathLike, ProgressWrapper, load_segmenter, skip_progress, to_path_list

logger = logging.getLogger(__name__)

PREDICTIONS_FILE = "predictions.json"
OVERLAY_DIRECTORY = "overlays"

type CocoEntry = dict[str, Any]


@dataclass(frozen=True)
class PredictionResult:
    """The result of `predict_lumps`.

    Attributes:
        coco: the content of predictions.json, with the keys `images`, `categories` and `annotations`.
        failures: an error message for each input that could not be read.
    """

    coco: dict[str, Any] = field(repr=False)
    failures: list[str]


def predict_lumps(
    inputs: PathLike | Iterable[PathLike],
    *,
    output_directory: PathLike | None = None,
    model: PathLike | None = None,
    threshold: float | None = None,
    label_format: str = "coco",
    overlays: bool = True,
    scale: float | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: ProgressWrapper = skip_progress,
) -> PredictionResult:
    """Segment images and each frame of videos. The keywords are the flags of `coal-d2 predict`.

    Lumps are not tracked between frames. An input that cannot be read is logged and listed in the result's `failures`.
    CoalError is raised for an invalid argument, or if no input can be read.

    Args:
        inputs: images, videos, directories or glob patterns.
        output_directory: receives predictions.json, the overlays and the pre-labels. If it is None, no file is written.
        model: a model file, a bundle, or the name of a pretrained model. The default is "rt".
        threshold, scale, backend: see `Segmenter.load`.
        label_format: "coco", or "labelme" to also write each image with a LabelMe file that can be corrected.
        overlays: whether to write each input with its lumps drawn.
        overwrite: whether existing pre-labels may be replaced.
        progress: wraps the iteration over images and over video frames, to report progress.
    """
    if label_format not in ("coco", "labelme"):
        raise CoalError(f"--format must be coco or labelme, got {label_format}")
    if label_format == "labelme" and output_directory is None:
        raise CoalError("label_format='labelme' requires output_directory")
    input_files = find_inputs(to_path_list(inputs))
    runner = _PredictionRunner(input_files, label_format == "labelme", progress)
    output = None
    if output_directory is not None:
        output = runner.prepare_output(Path(output_directory), overlays, overwrite)
    segmenter = load_segmenter(model, backend, threshold, scale)
    for message in input_files.warnings:
        logger.warning("%s", message)

    if output is None:
        return runner.run(segmenter)
    with output.stage() as staging_directory:
        result = runner.run(segmenter, staging_directory)
        write_json(staging_directory / PREDICTIONS_FILE, result.coco)
    return result


class _PredictionRunner:
    """Segments the inputs of one run, collects their COCO entries, and writes the files of each input."""

    def __init__(self, inputs: Inputs, writes_labelme: bool, progress: ProgressWrapper) -> None:
        self._inputs = inputs
        self._writes_labelme = writes_labelme
        self._progress = progress
        self._writes_overlays = False
        self._staging_directory = Path()
        self._images_in_output: set[ImageSource] = set()  # these need no copy beside their LabelMe file
        self._image_entries: list[CocoEntry] = []
        self._annotations: list[CocoEntry] = []
        self._failures: list[str] = []

        # An image named predictions.jpg must not get the LabelMe file predictions.json.
        reserved_stems = [Path(PREDICTIONS_FILE).stem] if writes_labelme else []
        file_names = [source.file_name for source in inputs.images] + inputs.videos
        unique_names = map(Path, make_unique_names(file_names, reserved_stems))
        self._output_names: dict[ImageSource | Path, Path] = dict(zip([*inputs.images, *inputs.videos], unique_names))

    def prepare_output(self, directory: Path, writes_overlays: bool, overwrite: bool) -> OutputDirectory:
        """Return the output directory, after validating that no file of the user's would be replaced."""
        self._writes_overlays = writes_overlays
        resolved_directory = directory.resolve()
        file_names = [PREDICTIONS_FILE]
        for source in self._inputs.images:
            name = self._output_names[source]
            source_directory = source.path.resolve().parent
            if source.page is None and source_directory == resolved_directory:
                self._images_in_output.add(source)
            if writes_overlays:
                if source_directory == resolved_directory / OVERLAY_DIRECTORY:
                    raise CoalError(f"{source}: its overlay would replace it; choose another output")
                file_names.append(f"{OVERLAY_DIRECTORY}/{name.stem}.jpg")
            if self._writes_labelme:
                file_names.append(f"{name.stem}.json")
                if source not in self._images_in_output:
                    file_names.append(name.name)
        output = OutputDirectory(directory, "predict", overwrite, is_protected=_is_pre_label)
        output.validate(file_names)
        return output

    def run(self, segmenter: Segmenter, staging_directory: Path | None = None) -> PredictionResult:
        """Process all inputs. `staging_directory` is required if `prepare_output` was called."""
        if staging_directory is not None:
            self._staging_directory = staging_directory
        for message in self._inputs.failures:
            self._record_failure(message)
        sources = self._inputs.images
        for _, result in self._progress(segment_files(segmenter, sources, self._process_image), len(sources)):
            if isinstance(result, CoalError):
                self._record_failure(str(result))
            else:
                self._record_image(*result)
        for path in self._inputs.videos:
            try:
                self._process_video(segmenter, path)
            except CoalError as error:
                self._record_failure(str(error))
        if not self._image_entries:
            raise CoalError("none of the inputs could be read, so no file was written or replaced")
        coco = build_coco_file(self._image_entries, self._annotations, segmenter.classes)
        return PredictionResult(coco, self._failures)

    def _process_image(self, source: ImageSource, image: np.ndarray, lumps: Lumps) -> tuple[CocoEntry, list[CocoEntry]]:
        """Write the files of one image, and return its entry and its annotations. Several threads call this."""
        name = self._output_names[source]
        annotations = to_coco_results(lumps, 0)
        if self._writes_overlays:
            overlay_path = self._staging_directory / OVERLAY_DIRECTORY / f"{name.stem}.jpg"
            write_image(overlay_path, draw_lumps(image, lumps), mark_as_visualization=True)
        if self._writes_labelme:
            self._write_labelme_file(name.stem, self._copy_image(source, image), lumps, annotations)
        entry = _make_image_entry(name, source.path, lumps)
        if source.page is not None:
            entry["page"] = source.page + 1
        return entry, annotations

    def _copy_image(self, source: ImageSource, image: np.ndarray) -> str:
        """Copy an image into the output, unless it is already there, and return its file name there."""
        if source in self._images_in_output:
            return source.path.name
        path = self._staging_directory / self._output_names[source]
        if source.page is None:
            return copy_upright_image(Sample(source.path, 0, 0, []), path).name
        write_image(path, image)
        return path.name

    def _process_video(self, segmenter: Segmenter, path: Path) -> None:
        from coal_d2.io.video import VideoFile, VideoWriter  # FFmpeg is slow to import, and images do not need it

        stem = self._output_names[path].stem
        with ExitStack() as stack:
            video = stack.enter_context(VideoFile(path))
            overlay_writer = None
            if self._writes_overlays:
                overlay_path = self._staging_directory / OVERLAY_DIRECTORY / f"{stem}.mp4"
                overlay_writer = stack.enter_context(VideoWriter(overlay_path, video.fps, mark_as_visualization=True))
            for frame_index, frame in enumerate(self._progress(video, None)):
                lumps = segmenter(frame.image)
                annotations = to_coco_results(lumps, 0)
                name = Path(f"{stem}_frame{frame_index:06d}.jpg")
                if overlay_writer is not None:
                    overlay_writer.write(draw_lumps(frame.image, lumps), frame.time)
                if self._writes_labelme:
                    write_image(self._staging_directory / name, frame.image)
                    self._write_labelme_file(name.stem, name.name, lumps, annotations)
                entry = _make_image_entry(name, path, lumps) | {"frame": frame_index, "time": round(frame.time, 4)}
                self._record_image(entry, annotations)
        for message in video.warnings:
            logger.warning("%s", message)

    def _write_labelme_file(self, stem: str, image_name: str, lumps: Lumps, entries: list[CocoEntry]) -> None:
        height, width = lumps.image_size
        annotations = [Annotation.from_rle(entry["category_id"] - 1, entry["segmentation"]) for entry in entries]
        sample = Sample(Path(image_name), width, height, annotations)
        content = to_labelme(sample, lumps.class_names, image_name, editable=True)
        write_json(self._staging_directory / f"{stem}.json", content, indent=1)

    def _record_image(self, entry: CocoEntry, annotations: list[CocoEntry]) -> None:
        image_id = len(self._image_entries) + 1
        self._image_entries.append({"id": image_id} | entry)
        self._annotations += [annotation | {"image_id": image_id, "iscrowd": 0} for annotation in annotations]

    def _record_failure(self, message: str) -> None:
        logger.warning("%s", message)
        self._failures.append(message)


def _is_pre_label(relative_path: str) -> bool:
    return relative_path != PREDICTIONS_FILE and not relative_path.startswith(f"{OVERLAY_DIRECTORY}/")


def _make_image_entry(name: Path, source_path: Path, lumps: Lumps) -> CocoEntry:
    height, width = lumps.image_size
    return {"file_name": name.name, "path": str(source_path), "width": width, "height": height}
