"""The duration and peak memory of each command, including process startup, on small and large inputs."""

import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import Row

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.stream import BeltStream
from coal_d2.belt.tracking.events import LumpEvent
from coal_d2.belt.tracking.monitor import BeltMonitor
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.files import read_json, write_json
from coal_d2.io.images import read_image, write_image
from coal_d2.io.video import VideoFile
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import TRUTH_FILE, VIDEO_FILE, write_video

# On Linux, a child's ru_maxrss includes its parent's peak memory, so the child reports its own.
_MAIN_WITH_MEMORY_REPORT = """
import atexit, sys
from coal_d2.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""


def time_command(task: str, *args: object) -> Row:
    """Run `coal-d2` with `args`, and return a row with its duration and peak memory under the name `task`."""
    command = [sys.executable, "-c", _MAIN_WITH_MEMORY_REPORT, *map(str, args)]
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start_time
    return {"task": task, "seconds": seconds, "peak MB": int(process.stderr.split()[-1]) / 1024}


def replicate_split(source: Path, split: str, image_count: int, destination: Path) -> Path:
    """Repeat a COCO split to a train split of `image_count` images in `destination`, unless it exists already.

    The images are copies, because input discovery skips links to a file that it has already listed.
    """
    if (destination / "train.json").exists():
        return destination
    coco = read_json(source / f"{split}.json")
    annotations_by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    (destination / "train").mkdir(parents=True, exist_ok=True)
    images = []
    annotations = []
    for image_id in range(image_count):
        image = coco["images"][image_id % len(coco["images"])]
        file_name = f"{image_id}.jpg"
        shutil.copyfile(source / split / image["file_name"], destination / "train" / file_name)
        images.append(image | {"id": image_id, "file_name": file_name})
        annotations += [annotation | {"image_id": image_id} for annotation in annotations_by_image[image["id"]]]
    write_json(destination / "train.json", coco | {"images": images, "annotations": annotations})
    return destination


def time_inference_commands(dataset: Path, bundle: Path, work_directory: Path) -> Iterator[Row]:
    """Time `predict`, `evaluate` and `measure` with the model `bundle` on the val images of `dataset`."""
    output_directory = work_directory / "out"
    output_option = ["--output", output_directory]
    model_option = ["--model", bundle]
    predict_command = ["predict", "--no-overlays", *output_option]
    image_paths = sorted((dataset / "val").iterdir())
    rows = [time_command("predict, 1 image", *predict_command, image_paths[0], *model_option) for _ in range(3)]
    yield min(rows, key=lambda row: row["seconds"])

    inputs = replicate_split(dataset, "val", 1000, work_directory / "val1000")
    yield {"task": "Segmenter alone, 1,000 decoded images", "seconds": _time_segmenter(bundle, image_paths, 1000)}
    yield time_command("predict, 1,000 images", *predict_command, inputs, *model_option)
    yield time_command("predict, 1,000 images with overlays", "predict", inputs, *output_option, *model_option)
    for count in 100, 1000:
        inputs = replicate_split(dataset, "val", count, work_directory / f"val{count}")
        yield time_command(f"evaluate, {count} images", "evaluate", "--data", inputs, "--split", "train", *model_option)
        measure_command = ["measure", inputs, "--mm-per-pixel", 1]
        yield time_command(f"measure, {count} images", *measure_command, *model_option, *output_option)

    for width, height in (1024, 2048), (2048, 4096):
        image_path = work_directory / f"{width}.jpg"
        if not image_path.exists():
            write_image(image_path, Simulation("layer", width, height, size_mm=56).render_image(0)[0])
        for model in "rt", "dirunet":
            task = f"predict, {width}x{height}, shipped {model}"
            row = time_command(task, *predict_command, image_path, "--model", model)
            yield row | {"lumps": _count_annotations(output_directory / "predictions.json")}


def _time_segmenter(bundle: Path, image_paths: list[Path], call_count: int) -> float:
    segmenter = Segmenter.load(bundle)
    images = [read_image(path) for path in image_paths]
    segmenter(images[0])  # the first call compiles the network
    start_time = time.perf_counter()
    for index in range(call_count):
        segmenter(images[index % len(images)])
    return time.perf_counter() - start_time


def _count_annotations(coco_path: Path) -> int:
    return len(read_json(coco_path)["annotations"])


def time_training_commands(dataset: Path, work_directory: Path) -> Iterator[Row]:
    """Time `data check`, one step of `train` and `compare`, and `label` on copies of the train split of `dataset`."""

    def replicate_train_split(image_count: int) -> Path:
        return replicate_split(dataset, "train", image_count, work_directory / str(image_count))

    check_command = ["data", "check", "--sheet", work_directory / "sheet.jpg", "--overwrite"]
    for count in 1500, 15_000:
        yield time_command(f"data check, {count} images", *check_command, replicate_train_split(count))
    for lump_count, size_mm in (100, 95), (1000, 30):
        source = work_directory / f"dense{lump_count}"
        if not source.exists():
            write_simulated_dataset(Simulation("layer", 1600, 1440, size_mm=size_mm), source, {"train": 1})
        inputs = replicate_split(source, "train", 100, work_directory / f"100x{lump_count}")
        row = time_command(f"data check, 100 images of about {lump_count} lumps", *check_command, inputs)
        yield row | {"lumps": _count_annotations(source / "train.json")}

    output_directory = work_directory / "command-output"
    compare_command = ["compare", "paper/ablation_d", "--small", "--iterations", 1]
    for count in 150, 1500:
        options = ["--data", replicate_train_split(count), "--output", output_directory]
        shutil.rmtree(output_directory, ignore_errors=True)
        yield time_command(f"train, one step, {count} images", "train", *options, "SOLVER.MAX_ITER", 1)
        shutil.rmtree(output_directory)
        yield time_command(f"compare, a row of one step, {count} images", *compare_command, *options)
    for count in 150, 1500:
        shutil.rmtree(output_directory)
        image_directory = replicate_train_split(count) / "train"
        yield time_command(f"label, 40 of {count} images", "label", image_directory, "--output", output_directory)


class _TimedFunction:
    """Wraps a function, and accumulates its calls and their duration."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.seconds = 0.0
        self.call_count = 0

    def __call__(self, *args: Any) -> Any:
        start_time = time.perf_counter()
        result = self.function(*args)
        self.seconds += time.perf_counter() - start_time
        self.call_count += 1
        return result


def time_streams(work_directory: Path) -> Iterator[Row]:
    """Time `stream` on simulated videos, with keyframe selection and with every frame segmented."""
    for preset, width, height, fps in ("mixed", 640, 480, 25), ("layer", 640, 480, 25), ("layer", 1920, 1080, 30):
        directory = work_directory / f"video-{preset}-{width}"
        if not (directory / TRUTH_FILE).exists():
            shutil.rmtree(directory, ignore_errors=True)
            write_video(Simulation(preset, width, height, seed=7), directory, range(300), speed=2, fps=fps)
        segmenter = Segmenter.load()
        segmenter(np.zeros((height, width, 3), np.uint8))  # the first call compiles the network
        for every_frame in False, True:
            yield {"video": f"{preset}, {width}x{height}"} | time_stream(segmenter, directory / VIDEO_FILE, every_frame)


def time_stream(segmenter: Segmenter, video_path: Path, every_frame: bool) -> Row:
    """Time one video, in this process and as a command. Tracking and measuring is a step's time outside `segmenter`."""
    timed_segmenter = _TimedFunction(segmenter)
    stream = BeltStream(timed_segmenter, Calibration.from_scale(1), every_frame=every_frame)
    timed_step = _TimedFunction(stream.step)
    stream.step = timed_step  # type: ignore[assignment]
    start_time = time.perf_counter()
    events = BeltMonitor(stream).iterate_events(VideoFile(video_path))
    lump_count = sum(isinstance(event, LumpEvent) for event in events)
    seconds = time.perf_counter() - start_time

    flags = ["--every-frame"] if every_frame else []
    command_seconds = time_command("stream", "stream", video_path, "--mm-per-pixel", 1, *flags)["seconds"]
    return {
        "frames segmented": timed_segmenter.call_count,
        "lumps": lump_count,
        "frames a second": timed_step.call_count / seconds,
        "tracking and measuring %": 100 * (timed_step.seconds - timed_segmenter.seconds) / seconds,
        "the command's frames a second": timed_step.call_count / command_seconds,
    }
