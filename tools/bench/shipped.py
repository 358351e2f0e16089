"""A model's accuracy without fine-tuning: python tools/bench/shipped.py --sets DIR [--model M] [--sheet FILE]

DIR holds the datasets that docs/benchmarks.md describes. Classes are ignored.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from common import COAL_REAL, COMPOSITE, MUCK, ROCK, SORTING, TRAMP
from tabulate import tabulate

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.curves import evaluate_rosin_rammler
from coal_d2.belt.sizing.summary import summarize_percentiles
from coal_d2.data.dataset import Sample
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import evaluate_segmenter
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.images import write_image
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import compute_mask_iou
from coal_d2.structures.overlay import draw_lumps
from coal_d2.visualization.image_grids import make_image_grid

type Rows = Iterator[tuple[str, str]]  # a description and its value

RESIZE_FACTORS = (0.5, 1, 2, 3)
_MATCH_IOU = 0.5
_SIEVE_MM = 25
_RUN_OF_MINE_UNIFORMITY = 0.8
_LARGE_LUMP_PIXELS = 100


def read_val_samples(directory: Path, name_prefix: str = "") -> list[Sample]:
    """Return the val samples whose file names start with `name_prefix`."""
    return [sample for sample in read_dataset(directory).splits["val"] if sample.path.name.startswith(name_prefix)]


def measure_real_coal_recall(segmenter: Segmenter, dataset_root: Path) -> Rows:
    """Count the labeled lumps of real coal that a detection matches."""
    for name_prefix in "rom", "sorting":
        is_matched = []
        for sample in read_val_samples(dataset_root / COAL_REAL, name_prefix):
            predicted_crops = segmenter(sample.read_image()).crops
            for true_crop in sample.to_lumps().crops:
                is_matched.append(any(compute_mask_iou(true_crop, crop) >= _MATCH_IOU for crop in predicted_crops))
        yield f"{COAL_REAL}, {name_prefix}: lumps found", f"{sum(is_matched)} of {len(is_matched)}"


def measure_average_precision(segmenter: Segmenter, dataset_root: Path) -> Rows:
    """Compute the class-agnostic mask AP on each fully labeled dataset."""
    for name in MUCK, SORTING, COMPOSITE, ROCK:
        report = evaluate_segmenter(segmenter, read_val_samples(dataset_root / name), (), None, agnostic=True)[0]
        yield f"{name}: mask AP, AP50", f"{report['segm']['AP']:.1f}, {report['segm']['AP50']:.1f}"


def measure_scale_invariance(segmenter: Segmenter, dataset_root: Path) -> Rows:
    """Measure the D50 of the same images at several resolutions."""
    for name, name_prefix in (COAL_REAL, "rom"), (COAL_REAL, "sorting"), (MUCK, ""):
        samples = read_val_samples(dataset_root / name, name_prefix)
        values = [_format_resized_d50(segmenter, samples, factor) for factor in RESIZE_FACTORS]
        yield f"{name} {name_prefix}: D50 when resized by {RESIZE_FACTORS}", ", ".join(values)


def _format_resized_d50(segmenter: Segmenter, samples: list[Sample], factor: float) -> str:
    batch = Batch(Calibration.from_scale(1 / factor))
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    for sample in samples:
        image = cv2.resize(sample.read_image(), None, fx=factor, fy=factor, interpolation=interpolation)
        batch.add_image(segmenter(image))
    percentiles = summarize_percentiles(batch)
    if percentiles["d50_mm"]:
        return f"{percentiles['d50_mm']:.1f}"
    return f"under {percentiles['d50_under_mm']:.1f}"


def measure_run_of_mine_passing(segmenter: Segmenter) -> Rows:
    """Compare the measured and the true mass fraction that passes a sieve, on simulated run-of-mine."""
    for size_mm in 15, 28, 50:
        simulation = Simulation("run-of-mine", size_mm=size_mm, uniformity=_RUN_OF_MINE_UNIFORMITY, seed=9)
        batch = Batch(Calibration.from_scale(1))
        for index in range(20):
            image, _ = simulation.render_image(index)
            batch.add_image(segmenter(image))
        measured_percent = 100 * batch.compute_curves()["mass"].compute_passing(_SIEVE_MM)
        true_percent = 100 * evaluate_rosin_rammler(_SIEVE_MM, size_mm, _RUN_OF_MINE_UNIFORMITY)
        description = f"simulated run-of-mine, xc {size_mm} mm: % under {_SIEVE_MM} mm, and true"
        yield description, f"{measured_percent:.1f}, {true_percent:.1f}"


def draw_large_lumps(segmenter: Segmenter, dataset_root: Path) -> np.ndarray:
    """Return a grid of the belt-tramp frames with large detections, for visual inspection. Only those are drawn."""
    captioned_images = []
    for sample in read_val_samples(dataset_root / TRAMP):
        image = sample.read_image()
        lumps = segmenter(image)
        box_sizes = lumps.boxes[:, 2:] - lumps.boxes[:, :2]
        large_lumps = lumps[box_sizes.max(1) > _LARGE_LUMP_PIXELS]
        if len(large_lumps):
            captioned_images.append((draw_lumps(image, large_lumps), sample.path.name))
    return make_image_grid(captioned_images, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, required=True, help="the directory of the datasets")
    parser.add_argument("--model", help="the pretrained rt model by default")
    parser.add_argument("--sheet", type=Path, help="the output image for belt-tramp's large lumps")
    args = parser.parse_args()
    segmenter = Segmenter.load(args.model)
    rows = [
        *measure_real_coal_recall(segmenter, args.sets),
        *measure_average_precision(segmenter, args.sets),
        *measure_scale_invariance(segmenter, args.sets),
        *measure_run_of_mine_passing(segmenter),
    ]
    print(tabulate(rows, tablefmt="pipe"))
    if args.sheet:
        write_image(args.sheet, draw_large_lumps(segmenter, args.sets), mark_as_visualization=True)


if __name__ == "__main__":
    main()
