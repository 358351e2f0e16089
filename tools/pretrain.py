#!/usr/bin/env python
"""One round of pretraining: label real rock with the current weights, simulate belts of it, and train on both.

python tools/pretrain.py rt --rock-heaps DIR --belt-rock DIR --pebbles DIR [KEY VALUE ...]

Each step's result is cached in --work, so an interrupted round resumes. Use a new directory for each round.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pretraining_data import add_belt_rock_surface_labels, mark_fully_loaded, write_heap_dataset

from coal_d2.cli.error_handling import handle_cli_errors
from coal_d2.data.dataset import Dataset, Sample, merge_classes
from coal_d2.data.reader import read_dataset
from coal_d2.labeling.review import REVIEW_TABLE_FILE
from coal_d2.processing.model_spec import PRETRAINED_DIRECTORY
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.classes import DEFAULT_CLASS_NAME
from coal_d2.utils.cpu import create_process_pool
from coal_d2.workflows.label import label_inputs

NOTICE = (
    "The shipped model finds lumps and does not tell coal from gangue. For a gangue share, film a run of each, and "
    "teach it with `coal-d2 label coal=A gangue=B --output labels` and `coal-d2 train --data labels`. Until then, "
    "masses are those of rock; for coal, add --density lump=1.4."
)
SCORE_THRESHOLD = 0.3  # slightly above the optimum for simulated scenes, because real belts cause more false positives
SAM_MODEL = "facebook/sam2.1-hiera-small"
HELD_OUT_STEMS = ("155",)  # the boulder image that the tests use
# The number of images of a real dataset, relative to the number of simulated images.
BELT_ROCK_RATIO = 0.07
PEBBLES_RATIO = 0.025


class Recipe(NamedTuple):
    """How one model is pretrained. `heap_ratio` is the number of real heap images over that of simulated images."""

    config_file: str
    heap_ratio: float
    overrides: dict[str, Any]


COMMON_OVERRIDES = {
    "SEED": 0,
    "DATALOADER.CACHE_GB": 8.0,
    "MODEL.GROUND.ENABLED": True,
    "INPUT.AUGMENT.COPY_PASTE": 0.0,
    "INPUT.AUGMENT.FINES": 0.0,
    "TEST.VALIDATIONS": 1,
}
RECIPES = {
    "rt": Recipe(
        config_file="mfccm_mask_rcnn_rt.yaml",
        heap_ratio=0.33,
        overrides={
            "INPUT.SCALE": 1.0,
            "INPUT.AUGMENT.CAMERA": 0.6,
            "SOLVER.MAX_ITER": 16000,
            "SOLVER.BASE_LR": 0.006,
            "SOLVER.EMA_DECAY": 0.999,
            "MODEL.SMALL_MASK_HEAD.ENABLED": True,
            "MODEL.SMALL_MASK_HEAD.BOX_SIZE": 48,
            # In a heap, the ground-truth boxes would displace the proposals that the box head must learn to refine.
            "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": False,
            "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 600,
            "MODEL.RPN.POST_NMS_TOPK_TRAIN": 96,
        },
    ),
    "dirunet": Recipe(
        config_file="dirunet.yaml",
        heap_ratio=0.2,
        overrides={
            "INPUT.SCALE": 0.75,
            "INPUT.ENHANCE": False,
            "INPUT.AUGMENT.CAMERA": 0.4,
            "SOLVER.MAX_ITER": 5000,
            "SOLVER.BASE_LR": 0.005,
            "SOLVER.IMS_PER_BATCH": 8,
        },
    ),
}


def prepare_heap_dataset(image_directory: Path, work_directory: Path, name: str, scales: Sequence[float]) -> Path:
    """Pseudo-label the heap images, write them at `scales` as the dataset `name`, and return its directory."""
    label_directory = work_directory / "labelled"
    if not (label_directory / REVIEW_TABLE_FILE).exists():
        label_inputs({None: image_directory}, label_directory, max_frames=1000, teacher=SAM_MODEL)
    dataset_directory = work_directory / name
    if not (dataset_directory / "train.json").exists():
        samples = [sample for sample in read_dataset(label_directory) if sample.path.stem not in HELD_OUT_STEMS]
        write_heap_dataset(samples, dataset_directory, scales)
    return dataset_directory


def prepare_simulated_splits(
    directory: Path, simulation: Simulation, image_counts: dict[str, int]
) -> dict[str, list[Sample]]:
    """Render a dataset unless `directory` holds it already, and return its splits with a single class."""
    if not all((directory / f"{split}.json").exists() for split in image_counts):
        with create_process_pool() as pool:
            write_simulated_dataset(simulation, directory, image_counts, pool=pool)
    return {split: merge_classes(samples) for split, samples in read_dataset(directory).splits.items()}


def build_pretraining_dataset(args: argparse.Namespace, heap_ratio: float) -> Dataset:
    """Combine simulated images with real datasets, each repeated to reach its ratio. The val split is simulated."""
    texture_directory = prepare_heap_dataset(args.rock_heaps, args.work, "textures", scales=(1,))
    simulation = Simulation("varied", 448, 448, seed=args.seed, texture_directory=texture_directory)
    splits = prepare_simulated_splits(args.work / "simulated", simulation, {"train": 3540, "val": 60})
    # Multiscale inference ends on small frames, so the network must also be trained on their borders.
    small_simulation = replace(simulation, width=200, height=144, seed=args.seed + 1)
    splits["train"] += prepare_simulated_splits(args.work / "small", small_simulation, {"train": 200})["train"]
    simulated_count = len(splits["train"])

    heap_directory = prepare_heap_dataset(args.rock_heaps, args.work, "heaps", scales=(0.4, 0.65, 1, 1.6))
    belt_rock_samples = merge_classes(read_dataset(args.belt_rock).splits["train"])
    pebble_samples = merge_classes(list(read_dataset(args.pebbles)))
    real_datasets = [
        (heap_ratio, list(read_dataset(heap_directory))),
        (BELT_ROCK_RATIO, [add_belt_rock_surface_labels(sample) for sample in belt_rock_samples]),
        (PEBBLES_RATIO, [mark_fully_loaded(sample) for sample in pebble_samples]),
    ]
    for ratio, samples in real_datasets:
        repeat_count = max(1, round(ratio * simulated_count / len(samples)))
        splits["train"] += samples * repeat_count
    return Dataset("the pretraining sets", (DEFAULT_CLASS_NAME,), splits)


def install_pretrained_model(model_path: Path, name: str) -> None:
    """Store a model in the package in float16, and export from that file so that all backends have equal weights."""
    import torch

    from coal_d2.checkpoint.model_file import TrainedModel
    from coal_d2.export.bundle import export_bundle
    from coal_d2.training.config import load_config

    model = TrainedModel.load(model_path)
    cfg = model.cfg.clone()
    cfg.defrost()
    cfg.MODEL.TUNING = load_config(RECIPES[name].config_file).MODEL.TUNING  # these keys affect inference only
    installed_path = PRETRAINED_DIRECTORY / name / "model.safetensors"
    replace(model, cfg=cfg, threshold=SCORE_THRESHOLD, notice=NOTICE).save(installed_path, torch.float16)
    export_bundle(installed_path, installed_path.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("--rock-heaps", type=Path, required=True, help="unlabeled images of rock heaps")
    parser.add_argument("--belt-rock", type=Path, required=True, help="the belt-rock dataset")
    parser.add_argument("--pebbles", type=Path, required=True, help="the pebbles dataset")
    parser.add_argument("--work", type=Path, default=Path("output/pretrain"), help="caches each step's result")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulated scenes")
    parser.add_argument("--no-ship", action="store_true", help="do not replace the package's weights")
    args, extra_overrides = parser.parse_known_args()
    recipe = RECIPES[args.model]
    run_directory = args.work / args.model
    overrides = [*chain.from_iterable((COMMON_OVERRIDES | recipe.overrides).items()), *extra_overrides]
    with handle_cli_errors():
        from coal_d2 import train_model

        dataset = build_pretraining_dataset(args, recipe.heap_ratio)
        # The common overrides include keys that only one of the models reads.
        train_model(
            dataset,
            run_directory,
            config_file=recipe.config_file,
            overrides=overrides,
            resume=True,
            check_overrides=False,
        )
        if not args.no_ship:
            install_pretrained_model(run_directory / "model.safetensors", args.model)


if __name__ == "__main__":
    main()
