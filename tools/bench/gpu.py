"""Check and time training and inference on a GPU. The exit status is 1 if a check fails."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import BENCH_DIRECTORY, Row
from detectron2.engine import HookBase
from tabulate import tabulate
from worker import build_mask_rcnn
from yolo_peer import build_network, preprocess_frame

from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import ensure_validation_split
from coal_d2.inference.segmenter import Segmenter
from coal_d2.modeling.meta_arch.torch_backend import TorchBackend
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import compute_mask_iou
from coal_d2.training.config import load_config
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.train import train_model

_PRETRAINED_CONFIGS = ("mfccm_mask_rcnn_rt", "mfccm_mask_rcnn", "dirunet")
_PAPER_CONFIGS = ("paper/ablation_d", "paper/ablation_a")  # the paper's network, and Mask R-CNN R50-FPN
_BACKENDS = ("torch", "cuda-graphs")

# So few images that the loader's cache fills during the first half of a run, which is not timed.
_IMAGE_COUNTS = {"train": 32, "val": 10}
_ITERATION_COUNT = 100
_TIMED_ROUND_COUNT = 10
_WARMUP_RUN_COUNT = 3
_MASK_RCNN_DETECTION_COUNT = 8

# A lump agrees with the CPU's if it has the same class and this mask IoU. In float16, a few cross the threshold.
_MIN_AGREEMENT_IOU = 0.9
_MIN_AGREEMENT_FRACTION = 0.9


class StepTimer(HookBase):
    """Records the time at which each iteration starts."""

    def __init__(self) -> None:
        self.start_times: list[float] = []

    def before_step(self) -> None:
        self.start_times.append(time.perf_counter())

    def get_mean_seconds(self) -> float:
        """Return the mean duration of an iteration in the second half of the run."""
        return float(np.diff(self.start_times[len(self.start_times) // 2 :]).mean())


class GpuBenchmark:
    """The sections of the benchmark, which share a subset of the data and the models that are trained on it."""

    def __init__(self, data_directory: Path, work_directory: Path) -> None:
        dataset = ensure_validation_split(read_dataset(data_directory))
        splits = {split: dataset.splits[split][:count] for split, count in _IMAGE_COUNTS.items()}
        self.dataset = replace(dataset, splits=splits)
        self.work_directory = work_directory
        self._training_rows: dict[str, Row] = {}

    @cached_property
    def frames(self) -> list[np.ndarray]:
        return [sample.read_image() for sample in self.dataset.splits["val"]]

    def run_tests(self) -> Iterator[Row]:
        """Run one training step and one prediction of every config."""
        command = [sys.executable, "-m", "pytest", "-q", "tests/integration/test_cuda.py", "-k", "real"]
        process = subprocess.run(command, cwd=BENCH_DIRECTORY.parent.parent, capture_output=True, text=True)
        output = (process.stderr + process.stdout).strip()
        if process.returncode:
            print(output, file=sys.stderr)
        yield {"pytest": output.splitlines()[-1], "passed": process.returncode == 0}

    def time_training(self) -> Iterator[Row]:
        """Time each config's own recipe, data loading included."""
        for config_name in (*_PRETRAINED_CONFIGS, *_PAPER_CONFIGS):
            self._train_once(config_name)
            yield self._training_rows[config_name]

    def check_agreement(self) -> Iterator[Row]:
        """Compare each backend's lumps with those of torch on the CPU."""
        for config_name in _PRETRAINED_CONFIGS:
            model_path = self._train_once(config_name)
            cpu_model = TrainedModel.load(model_path, "cpu")
            expected = list(map(Segmenter(TorchBackend(cpu_model.network), cpu_model.spec), self.frames))
            expected_count = sum(map(len, expected))
            for backend in _BACKENDS:
                actual = list(map(Segmenter.load(model_path, backend), self.frames))
                actual_count = sum(map(len, actual))
                matched_count = sum(map(count_matching_lumps, expected, actual))
                yield {
                    "config": config_name,
                    "backend": backend,
                    "CPU lumps": expected_count,
                    "GPU lumps": actual_count,
                    "matched": matched_count,
                    "passed": matched_count >= _MIN_AGREEMENT_FRACTION * max(expected_count, actual_count, 1),
                }

    def time_inference(self) -> Iterator[Row]:
        """Time each model at a batch size of 1. All but YOLO are timed from a decoded frame to masks."""
        for config_name in _PRETRAINED_CONFIGS:
            for backend in _BACKENDS:
                segmenter = Segmenter.load(self._train_once(config_name), backend)
                yield {"model": config_name, "backend": backend} | time_calls(segmenter, self.frames)
        mask_rcnn = build_mask_rcnn(_MASK_RCNN_DETECTION_COUNT, device="cuda")
        yield {"model": "Mask R-CNN R50-FPN", "backend": "torch"} | time_calls(mask_rcnn.predict, self.frames)
        if find_spec("ultralytics") is None:
            yield {"model": "YOLO26n-seg's network", "backend": "skipped: ultralytics is not installed"}
            return
        for backend, timings in time_yolo_network(self.frames[0]).items():
            yield {"model": "YOLO26n-seg's network", "backend": backend} | timings

    def _train_once(self, config_name: str) -> Path:
        """Return the model file of a short run of a config. The first call trains it."""
        output_directory = self.work_directory / config_name
        if config_name not in self._training_rows:
            timer = StepTimer()
            overrides = {"MODEL.DEVICE": "cuda", "SOLVER.MAX_ITER": _ITERATION_COUNT, "TEST.VALIDATIONS": 1, "SEED": 0}
            torch.cuda.reset_peak_memory_stats()
            train_model(self.dataset, output_directory, config_file=config_name, overrides=overrides, hooks=[timer])
            batch_size = load_config(config_name).SOLVER.IMS_PER_BATCH
            self._training_rows[config_name] = {
                "config": config_name,
                "batch size": batch_size,
                "ms per iteration": 1000 * timer.get_mean_seconds(),
                "images per second": batch_size / timer.get_mean_seconds(),
                "peak GPU MB": torch.cuda.max_memory_allocated() / 2**20,
            }
        return output_directory / MODEL_FILE


def count_matching_lumps(expected: Lumps, actual: Lumps) -> int:
    """Return how many of `expected` have a lump in `actual` with the same class and nearly the same mask."""
    matched_count = 0
    for name, crop in zip(expected.names, expected.crops):
        candidates = [other for other_name, other in zip(actual.names, actual.crops) if other_name == name]
        matched_count += any(compute_mask_iou(crop, other) >= _MIN_AGREEMENT_IOU for other in candidates)
    return matched_count


def time_calls(predict: Callable[[Any], object], inputs: Sequence[Any]) -> Row:
    """Return the latency of `predict` on each of `inputs`, until the GPU is idle."""
    milliseconds = []
    for round_index in range(_WARMUP_RUN_COUNT + _TIMED_ROUND_COUNT):
        for model_input in inputs:
            start_time = time.perf_counter()
            predict(model_input)
            torch.cuda.synchronize()
            if round_index >= _WARMUP_RUN_COUNT:
                milliseconds.append(1000 * (time.perf_counter() - start_time))
    return {"median ms": np.median(milliseconds), "p95 ms": np.percentile(milliseconds, 95)}


@torch.inference_mode()
def time_yolo_network(frame: np.ndarray) -> dict[str, Row]:
    """Return, by backend, the latency of YOLO's fused float16 network on an input that is already on the GPU."""
    network = build_network().eval().fuse(verbose=False).to("cuda", torch.float16)
    batch = torch.from_numpy(preprocess_frame(frame)).to("cuda", torch.float16)
    batches = [batch] * _IMAGE_COUNTS["val"]
    eager_timings = time_calls(network, batches)  # also the warm-up that a capture requires
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(batch)
    return {"torch": eager_timings, "cuda-graphs": time_calls(lambda _: graph.replay(), batches)}


SECTIONS = {
    "tests": GpuBenchmark.run_tests,
    "training": GpuBenchmark.time_training,
    "agreement": GpuBenchmark.check_agreement,
    "inference": GpuBenchmark.time_inference,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="labeled images; `coal-d2 simulate` creates some")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU; install a CUDA build of PyTorch, or use run.py to benchmark a CPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    has_failure = False
    with tempfile.TemporaryDirectory() as work_directory:
        try:
            benchmark = GpuBenchmark(args.data, Path(work_directory))
        except CoalError as error:
            sys.exit(str(error))
        for section in args.only:
            rows = list(SECTIONS[section](benchmark))
            print(f"\n{section}\n{tabulate(rows, 'keys', 'github', floatfmt='.1f')}", flush=True)
            has_failure |= not all(row.get("passed", True) for row in rows)
    sys.exit(int(has_failure))


if __name__ == "__main__":
    main()
