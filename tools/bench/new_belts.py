"""The accuracy of the default recipe: python tools/bench/new_belts.py --sets DIR [--only ROW...] [KEY VALUE...]

Each row trains with `coal-d2 train`, and is scored on its dataset's val split. Finished runs are cached in --work.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from common import COMPOSITE, MUCK, ROCK, SORTING, TRAMP, run_cli

from coal_d2.data.dataset import Sample
from coal_d2.data.reader import read_dataset
from coal_d2.io.files import read_json, write_json

# A function that prepares a row receives the dataset and a directory for derived data, and returns `train` options.
type TrainOptions = list[object]

_FRAMES_PER_CLASS = 20


def use_full_dataset(source: Path, _: Path) -> TrainOptions:
    return ["--data", source]


def use_foreign_classes(source: Path, _: Path) -> TrainOptions:
    return ["--data", source, "--foreign", "armature,wood,other"]


def reduce_train_split(
    source: Path, directory: Path, image_count: int | None = None, boxes_only: bool = False
) -> TrainOptions:
    """Copy the dataset with only its first `image_count` train images, or with only the boxes of its train split."""
    shutil.copytree(source, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
    coco = read_json(source / "train.json")
    images = coco["images"][:image_count]
    image_ids = {image["id"] for image in images}
    annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] in image_ids]
    if boxes_only:
        annotations = [annotation | {"segmentation": []} for annotation in annotations]
    write_json(directory / "train.json", coco | {"images": images, "annotations": annotations})
    return ["--data", directory]


def pseudo_label_train_split(source: Path, directory: Path) -> TrainOptions:
    """Replace the train split's labels with those of `coal-d2 label`."""
    image_paths = _copy_images(read_dataset(source).splits["train"], directory / "images")
    run_cli("label", *image_paths, "--output", directory / "labels")
    return ["--data", directory / "labels"]


def pseudo_label_single_class_images(source: Path, directory: Path) -> TrainOptions:
    """Run `coal-d2 label` on unlabeled images that each show a single, known class."""
    dataset = read_dataset(source)
    inputs = []
    for class_id, class_name in enumerate(dataset.classes):
        samples = [sample for sample in dataset.splits["train"] if _get_class_ids(sample) == {class_id}]
        image_paths = _copy_images(samples[:_FRAMES_PER_CLASS], directory / class_name)
        inputs += [f"{class_name}={path}" for path in image_paths]
    run_cli("label", *inputs, "--output", directory / "labels")
    return ["--data", directory / "labels"]


def _get_class_ids(sample: Sample) -> set[int]:
    return {instance.class_id for instance in sample.instances}


def _copy_images(samples: Sequence[Sample], directory: Path) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    return [shutil.copyfile(sample.path, directory / sample.path.name) for sample in samples]


ROWS: dict[str, tuple[str, Callable[[Path, Path], TrainOptions]]] = {
    "composite": (COMPOSITE, use_full_dataset),
    "20-frames": (COMPOSITE, partial(reduce_train_split, image_count=20)),
    "boxes": (COMPOSITE, partial(reduce_train_split, boxes_only=True)),
    "pure-runs": (COMPOSITE, pseudo_label_single_class_images),
    "muck-unlabelled": (MUCK, pseudo_label_train_split),
    "sorting": (SORTING, use_full_dataset),
    "rock": (ROCK, use_full_dataset),
    "tramp": (TRAMP, use_foreign_classes),
}


def select_metrics(report: dict[str, Any]) -> dict[str, float]:
    """Return the metrics to print from the report of `evaluate --json`."""
    if "segm" not in report:
        return {key: value for key, value in report["bbox"].items() if key.startswith("AP50") and value is not None}
    return {
        "mask AP": report["segm"]["AP"],
        "AP50": report["segm"]["AP50"],
        "class-agnostic mask AP": report["segm_agnostic"]["AP"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="KEY VALUE pairs for `train`")
    parser.add_argument("--sets", type=Path, required=True, help="the directory of the datasets")
    parser.add_argument("--work", type=Path, default=Path("output/new-belts"), help="caches the runs")
    parser.add_argument("--minutes", type=float, default=10, help="the training time of each row")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    args = parser.parse_args()
    for row_name in args.only:
        dataset_name, prepare_data = ROWS[row_name]
        source = args.sets / dataset_name
        run_directory = args.work / row_name / "run"
        if not (run_directory / "model_final.pth").exists():
            options = prepare_data(source, args.work / row_name / "data")
            run_cli(
                "train", *options, "--output", run_directory, "--minutes", args.minutes, "--resume", *args.overrides
            )
        report = json.loads(run_cli("evaluate", "--data", source, "--model", run_directory, "--json"))
        metrics = select_metrics(report)
        print(row_name, ", ".join(f"{name} {value:.1f}" for name, value in metrics.items()), flush=True)


if __name__ == "__main__":
    main()
