"""Constants and functions that many tests use."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from coal_d2.data.dataset import Annotation, Sample
from coal_d2.structures import rle
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import crop_mask, paint_masks

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
TRAIN_NET = [sys.executable, str(ROOT / "tools" / "train_net.py")]
COAL_D2 = [sys.executable, "-m", "coal_d2"]
CLASSES = ("coal", "gangue")
QUICK = ["INPUT.PATCH_SIZE", "128", "SOLVER.IMS_PER_BATCH", "2", "MODEL.DEVICE", "cpu"]
ALL_CONFIGS = sorted(
    str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.yaml") if not path.name.startswith(("base_", "small_"))
)
FEW_ROIS = [
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
    16,
    "MODEL.RPN.POST_NMS_TOPK_TEST",
    8,
    "TEST.DETECTIONS_PER_IMAGE",
    2,
]


def setup_small_run(config_file, data, *overrides):
    """Return the config and data set of any config, with random weights and inputs so small that a step is fast."""
    from coal_d2.workflows.train.request import TrainingRequest
    from coal_d2.workflows.train.yaml_run import setup_run

    small_input = ["INPUT.PATCH_SIZE", 64, "INPUT.MIN_SIZE_TRAIN", (96,), "SOLVER.IMS_PER_BATCH", 2]
    overrides = [*small_input, *FEW_ROIS, "SEED", 0, "MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", *overrides]
    cfg, dataset, _ = setup_run(TrainingRequest(config_file, overrides, data, check_overrides=False))
    return cfg, dataset


def train_briefly(data, output_directory, *overrides, **options):
    """Train for two small steps with one validation, unless `overrides` say otherwise."""
    from coal_d2 import train_model

    defaults = [*QUICK, "SEED", 0, "SOLVER.MAX_ITER", 2, "TEST.VALIDATIONS", 1]
    return train_model(data, output_directory, overrides=[*defaults, *overrides], **options)


def require_shared(name):
    """Return the path of external test data, or skip the test if it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the external test data {name} is absent")
    return path


def run_command(*args, command=COAL_D2, ok=True, **kwargs):
    """Run a command, and assert that it prints no traceback and that its exit status matches `ok`."""
    process = subprocess.run([*command, *map(str, args)], capture_output=True, text=True, **kwargs)
    assert "Traceback" not in process.stderr, process.stderr
    assert (process.returncode == 0) == ok, process.stderr
    return process


def read_json_file(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def decode_full_mask(annotation):
    return paint_masks(np.zeros(annotation.rle["size"], bool), [rle.decode(annotation.rle)], [True])


def make_box_lumps(boxes, classes=None, scores=None, size=(100, 100)):
    """Return Lumps whose masks fill these XYXY boxes."""
    crops = [crop_mask(np.ones((y1 - y0, x1 - x0), bool), x0, y0) for x0, y0, x1, y1 in boxes]
    return Lumps.from_crops(size, crops, classes or [0] * len(boxes), scores, CLASSES)


def make_sample(lumps, path=Path("image.png")):
    annotations = [
        Annotation.from_rle(class_id, rle.encode(crop, lumps.image_size))
        for class_id, crop in zip(lumps.classes.tolist(), lumps.crops)
    ]
    return Sample(path, *lumps.image_size[::-1], annotations)


def draw_discs(size, spacing, radius):
    """Return an image of a grid of bright, slightly noisy discs on a dark belt, and their centers."""
    image = np.random.default_rng(0).integers(36, 44, (*size, 1), np.uint8).repeat(3, 2)
    margin = spacing // 2
    rows = range(margin, size[0] - margin + 1, spacing)
    columns = range(margin, size[1] - margin + 1, spacing)
    centers = [(x, y) for y in rows for x in columns]
    for center in centers:
        cv2.circle(image, center, radius, (125, 125, 125), -1, cv2.LINE_AA)
    return image + np.random.default_rng(1).integers(0, 10, (*size, 1), np.uint8), np.array(centers)
