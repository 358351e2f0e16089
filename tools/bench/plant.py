"""The accuracy of `measure` and `stream`: python tools/bench/plant.py sizes|tracking|memory [--data DIR --model M]

The inputs are the val images of --data, or else simulated belts.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Row, read_memory_megabytes
from tabulate import tabulate

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.curves import PassingCurve
from coal_d2.belt.sizing.mass import MassModel
from coal_d2.belt.sizing.shape import measure_shape
from coal_d2.belt.stream import BeltStream, LumpEvent
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.data.reader import read_dataset
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.video import Frame
from coal_d2.simulation.optics import Camera, Lamp
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import crop_visible_masks
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import CroppedMask

CALIBRATION = Calibration.from_scale(1)
FRAME_HEIGHT = 480
FPS = 25


class BeltStrip(NamedTuple):
    """An image of a long belt section, and its true lumps."""

    image: np.ndarray
    lumps: Lumps


def _create_batch() -> Batch:
    """Return a batch with one density for all classes, so that only sizes affect the errors."""
    return Batch(CALIBRATION, MassModel(densities={}))


def _compute_size_errors(name: str, batch: Batch, true_curve: PassingCurve) -> Row:
    measured_sizes = batch.compute_curves()["mass"].compute_quantile([0.5, 0.8])
    true_sizes = true_curve.compute_quantile([0.5, 0.8])
    errors = 100 * (measured_sizes / true_sizes - 1)
    return {
        "belt": name,
        "true D50": true_sizes[0],
        "D50 error %": errors[0],
        "true D80": true_sizes[1],
        "D80 error %": errors[1],
    }


def evaluate_sizes(segmenter: Segmenter, data: Path | None) -> Iterator[Row]:
    """Compare the measured D50 and D80 with those of the labels of `data`, or with the simulator's true values."""
    if data is not None:
        dataset = read_dataset(data)
        predicted = _create_batch()
        labeled = _create_batch()
        for sample in dataset.splits["val"]:
            predicted.add_image(segmenter(sample.read_image()))
            labeled.add_image(sample.to_lumps(dataset.classes))
        yield _compute_size_errors(data.name, predicted, labeled.compute_curves()["mass"])
        return
    for preset in "layer", "heap":
        predicted = _create_batch()
        labeled = _create_batch()
        true_sizes = []
        true_volumes = []
        for index in range(60):
            image, scene = Simulation(preset, seed=11).render_image(index)
            predicted.add_image(segmenter(image))
            labeled.add_image(scene.lumps)
            true_sizes.append(scene.all_sizes)
            true_volumes.append(scene.all_volumes)
        true_curve = PassingCurve(np.concatenate(true_sizes), np.concatenate(true_volumes))
        yield _compute_size_errors(f"{preset}, predicted", predicted, true_curve)
        yield _compute_size_errors(f"{preset}, true visible masks", labeled, true_curve)


def render_strip(preset: str, seed: int, length: int = 4096) -> BeltStrip:
    """Render `length` rows of a simulated belt."""
    rng = np.random.default_rng(seed)
    simulation = Simulation(preset)
    load = simulation.sample_load(rng)
    scene = simulation.render_section(rng, load, Lamp.sample(rng), belt_seed=0, length=length)
    return BeltStrip(Camera.sample(rng, is_varied=False).capture(rng, scene.radiance), scene.lumps)


def stack_val_images(data: Path, max_count: int = 30) -> BeltStrip:
    """Concatenate a dataset's first val images vertically."""
    dataset = read_dataset(data)
    samples = dataset.splits["val"][:max_count]
    crops = []
    classes = []
    top = 0
    for sample in samples:
        lumps = sample.to_lumps()
        crops += [CroppedMask(crop.x, crop.y + top, crop.mask) for crop in lumps.crops]
        classes += lumps.classes.tolist()
        top += sample.height
    image = np.concatenate([sample.read_image() for sample in samples])
    return BeltStrip(image, Lumps.from_crops(image.shape[:2], crops, classes, None, dataset.classes))


def _stream_strip(strip: BeltStrip, frame_tops: range, segmenter: Segmenter | None) -> list[tuple[LumpEvent, int]]:
    """Return each event with the top row of the frame that emitted it. With no segmenter, true masks are tracked."""
    stream = BeltStream(segmenter, CALIBRATION)
    frame_size = (FRAME_HEIGHT, strip.image.shape[1])
    events = []
    for index, top in enumerate(frame_tops):
        if segmenter is None:
            crops = crop_visible_masks(strip.lumps, top, FRAME_HEIGHT)
            classes = strip.lumps.classes[list(crops)]
            lumps = Lumps.from_crops(frame_size, list(crops.values()), classes, None, strip.lumps.class_names)
            frame_events = stream.push_lumps(lumps, index / FPS)
        else:
            frame_events = stream.push(strip.image[top : top + FRAME_HEIGHT], index / FPS)
        events += [(event, top) for event in frame_events]
    return events + [(event, frame_tops[-1]) for event in stream.finish()]


def _contains_point(crop: CroppedMask, x: int, y: int) -> bool:
    x0, y0, x1, y1 = crop.box
    return x0 <= x < x1 and y0 <= y < y1 and bool(crop.mask[y - y0, x - x0])


def count_tracking_outcomes(strip: BeltStrip, pixels_per_frame: int, segmenter: Segmenter | None) -> Counter[str]:
    """Move `strip` past the camera, and match each event to the nearest true lump.

    Returns:
        The number of true lumps ("lumps"), of those with an event ("reported") and with exactly one ("reported_once"),
        of events with and without a true lump ("matched_events", "false_events"), and of pick points that lie on their
        lump ("correct_picks").
    """
    frame_tops = range(0, len(strip.image) - FRAME_HEIGHT + 1, pixels_per_frame)

    def is_evaluated(y: float) -> bool:  # lumps at the two ends never cross the entire field of view
        return FRAME_HEIGHT / 2 < y < frame_tops[-1] + FRAME_HEIGHT / 2

    true_crops = strip.lumps.crops
    shapes = [measure_shape(crop, CALIBRATION) for crop in true_crops]
    centers = np.array([(shape.x, shape.y) for shape in shapes])
    event_counts = np.zeros(len(shapes), int)
    counts = Counter(lumps=sum(is_evaluated(shape.y) for shape in shapes))
    for event, top in _stream_strip(strip, frame_tops, segmenter):
        y = event.lump.shape.y + top
        distances = np.hypot(*(centers - (event.lump.shape.x, y)).T)
        nearest = int(distances.argmin())
        if distances[nearest] > shapes[nearest].equivalent_diameter / 3:
            counts["false_events"] += is_evaluated(y)
        elif is_evaluated(shapes[nearest].y):
            event_counts[nearest] += 1
            pick_x, pick_y = event.pick_px
            counts["correct_picks"] += _contains_point(true_crops[nearest], int(pick_x), int(pick_y + top))
    counts["reported"] = int(np.count_nonzero(event_counts))
    counts["reported_once"] = int(np.count_nonzero(event_counts == 1))
    counts["matched_events"] = int(event_counts.sum())
    return counts


def evaluate_tracking(segmenter: Segmenter, data: Path | None) -> Iterator[Row]:
    """Score the tracker at three belt speeds, on true masks and on predicted ones."""
    if data is None:
        strips_by_name = {
            f"simulated {preset}": [render_strip(preset, seed) for seed in range(4)] for preset in ("mixed", "layer")
        }
    else:
        strips_by_name = {data.name: [stack_val_images(data)]}
    for name, strips in strips_by_name.items():
        for speed in 0.5, 2, 4:
            pixels_per_frame = round(speed * 1000 / FPS)
            oracle: Counter[str] = Counter()
            predicted: Counter[str] = Counter()
            for strip in strips:
                oracle.update(count_tracking_outcomes(strip, pixels_per_frame, None))
                predicted.update(count_tracking_outcomes(strip, pixels_per_frame, segmenter))
            event_count = predicted["matched_events"] + predicted["false_events"]
            yield {
                "belt": name,
                "m/s": speed,
                "lumps": oracle["lumps"],
                "once, true masks": _compute_percent(oracle["reported_once"], oracle["lumps"]),
                "precision": _compute_percent(predicted["reported"], event_count),
                "recall": _compute_percent(predicted["reported"], oracle["lumps"]),
                "picks on the lump": _compute_percent(predicted["correct_picks"], predicted["matched_events"]),
            }


def _compute_percent(count: int, total: int) -> float:
    return 100 * count / total if total else float("nan")


class _LoopingSource:
    """A `Source` of 256x192 frames from a looped belt, which calls `on_frame` with each frame's index."""

    _FRAME_COUNT = 100_001
    _BELT_LENGTH = 1536
    _PIXELS_PER_FRAME = 48

    def __init__(self, on_frame: Callable[[int], None]) -> None:
        self.name = "loop"
        self.fps = float(FPS)
        self.skipped_frame_count = 0
        self.warnings: list[str] = []
        self.on_frame = on_frame

    def get_current_time(self) -> None:
        return None

    def __iter__(self) -> Iterator[Frame]:
        image, _ = Simulation("layer", 256, self._BELT_LENGTH, size_mm=45).render_image(0)
        belt = np.concatenate([image, image])
        for index in range(self._FRAME_COUNT):
            self.on_frame(index)
            top = index * self._PIXELS_PER_FRAME % self._BELT_LENGTH
            yield Frame(belt[top : top + 192], index / FPS)


def measure_memory(segmenter: Segmenter, _: Path | None) -> Iterator[Row]:
    """Record the resident memory while 100,000 frames pass through the pipeline of `stream`."""
    monitor = BeltMonitor(BeltStream(segmenter, CALIBRATION), heartbeat_period=1, statistics_period=60)
    rows = []

    def record_memory(index: int) -> None:
        if index % 20_000 == 0 or index == 1000:
            rows.append({"frame": index, "lumps": monitor.lump_count, "resident MB": read_memory_megabytes("VmRSS")})

    for _event in monitor.iterate_events(_LoopingSource(record_memory)):
        pass
    return iter(rows)


def main() -> None:
    checks = {"sizes": evaluate_sizes, "tracking": evaluate_tracking, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path, help="a labeled dataset")
    parser.add_argument("--model", help="the pretrained rt model by default")
    args = parser.parse_args()
    rows = list(checks[args.check](Segmenter.load(args.model), args.data))
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
