"""Write a data set in COCO, LabelMe or YOLO format."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import yaml

from coal_d2.data.dataset import UNSPLIT, Dataset, Sample
from coal_d2.data.formats.coco import to_coco
from coal_d2.data.formats.labelme import to_labelme
from coal_d2.data.formats.yolo import to_yolo
from coal_d2.io.files import write_json
from coal_d2.io.images import read_header, write_image
from coal_d2.io.listing import make_unique_names
from coal_d2.io.output import OutputDirectory, list_recorded_files
from coal_d2.utils.errors import CoalError

_MANIFEST_KEY = "data"


def write_dataset(dataset: Dataset, output_directory: Path, label_format: str = "coco") -> None:
    """Write the labels and copies of the images, replacing all files of a data set written there earlier.

    Args:
        dataset: the data set. Samples that belong to no split are written as train.
        output_directory: the destination, which must not contain the source images.
        label_format: one of `FORMATS`.
    """
    if label_format not in FORMATS:
        raise CoalError(f"--format must be one of {', '.join(FORMATS)}, got {label_format}")
    if UNSPLIT in dataset.splits and "train" in dataset.splits:
        raise CoalError(f"{dataset.source}: some images are in no split; add --split, or move them into one")
    if not any(dataset.splits.values()):
        raise CoalError(f"{dataset.source}: no valid image remains to be written")
    resolved_directory = output_directory.resolve()
    if any(sample.path.resolve().is_relative_to(resolved_directory) for sample in dataset):
        raise CoalError(f"{output_directory}: contains the images that are being read; choose another output")
    splits = {"train" if split == UNSPLIT else split: samples for split, samples in dataset.splits.items()}
    with OutputDirectory(output_directory, _MANIFEST_KEY).stage() as staging_directory:
        _WRITERS[label_format](splits, dataset.classes, staging_directory)


def validate_dataset_output(output_directory: Path, overwrite: bool) -> None:
    """Raise CoalError if `write_dataset` would replace an earlier data set and `overwrite` is not set."""
    if output_directory.is_file():
        raise CoalError(f"{output_directory}: is a file, but a directory is required; choose another output")
    # `write_dataset` itself protects no file, so that no image of an earlier split outlives the next run.
    if not overwrite and any(path.exists() for path in list_recorded_files(output_directory, _MANIFEST_KEY)):
        raise CoalError(f"{output_directory}: already contains a data set; choose another output or add --overwrite")


def copy_upright_image(sample: Sample, destination: Path) -> Path:
    """Copy a sample's image and return the path of the copy.

    An image with an EXIF orientation is rotated and saved as PNG, so that every tool reads the same pixels.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    if read_header(sample.path, sample.content).orientation != 1:
        destination = destination.with_suffix(".png")
        write_image(destination, sample.read_image())
    elif sample.content:
        destination.write_bytes(sample.content)
    else:
        shutil.copyfile(sample.path, destination)
    return destination


def _copy_images(samples: list[Sample], directory: Path) -> list[Path]:
    file_names = make_unique_names([sample.path for sample in samples])
    return [copy_upright_image(sample, directory / file_name) for sample, file_name in zip(samples, file_names)]


def _write_coco(splits: dict[str, list[Sample]], class_names: Sequence[str], root: Path) -> None:
    for split, samples in splits.items():
        file_names = [path.name for path in _copy_images(samples, root / split)]
        write_json(root / f"{split}.json", to_coco(samples, class_names, file_names))


def _write_labelme(splits: dict[str, list[Sample]], class_names: Sequence[str], root: Path) -> None:
    for split, samples in splits.items():
        for sample, image_path in zip(samples, _copy_images(samples, root / split)):
            write_json(image_path.with_suffix(".json"), to_labelme(sample, class_names, image_path.name), indent=1)


def _write_yolo(splits: dict[str, list[Sample]], class_names: Sequence[str], root: Path) -> None:
    for split, samples in splits.items():
        for sample, image_path in zip(samples, _copy_images(samples, root / "images" / split)):
            label_path = root / "labels" / split / f"{image_path.stem}.txt"
            label_path.parent.mkdir(parents=True, exist_ok=True)
            label_path.write_text(to_yolo(sample))
    config = {split: f"images/{split}" for split in splits} | {"names": dict(enumerate(class_names))}
    (root / "data.yaml").write_text(yaml.safe_dump(config, allow_unicode=True, sort_keys=False), "utf-8")


_WRITERS = {"coco": _write_coco, "labelme": _write_labelme, "yolo": _write_yolo}
FORMATS = tuple(_WRITERS)
