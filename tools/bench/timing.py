"""Latency comparison of several predictors, timed in alternating rounds on the same frames."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from common import BENCH_DIRECTORY, PEERS_PYTHON, Row

from coal_d2.data.dataset import Sample
from coal_d2.evaluation.evaluate import score_results

type GroundTruth = tuple[Sequence[Sample], tuple[str, ...]]  # the samples and their class names

_ROUND_COUNT = 10
_MAX_FRAMES_PER_ROUND = 50
_MAX_WARMUP_FRAMES = 5


@dataclass(frozen=True)
class PredictorSpec:
    """A predictor to time, which runs at its own default threshold.

    Attributes:
        kind: a key of `worker.BUILDERS`.
        arguments: the keyword arguments of that builder.
        is_slow: whether to time only one frame in each round, and to skip the mask AP.
    """

    kind: str
    arguments: dict[str, Any] = field(default_factory=dict)
    is_slow: bool = False


class WorkerProcess:
    """The client of one worker.py process."""

    def __init__(self, spec: PredictorSpec, frame_paths: Sequence[Path]) -> None:
        self.spec = spec
        python = PEERS_PYTHON if spec.kind.startswith("yolo") else sys.executable
        self.process = subprocess.Popen(
            [python, BENCH_DIRECTORY / "worker.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._write_message({"kind": spec.kind, "arguments": spec.arguments, "frame_paths": frame_paths})

    def send_request(self, command: str, **arguments: Any) -> Any:
        """Send a command, and return the worker's reply."""
        assert self.process.stdout is not None
        self._write_message({"command": command} | arguments)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"the {self.spec.kind} worker exited with status {self.process.wait()}")
        return json.loads(reply)

    def close(self) -> None:
        """Close the worker's stdin, and wait for it to exit."""
        self.process.communicate()

    def _write_message(self, message: dict[str, Any]) -> None:
        print(json.dumps(message, default=str), file=self.process.stdin, flush=True)


def compare_predictors(
    specs: dict[str, PredictorSpec], frame_paths: Sequence[Path], ground_truth: GroundTruth | None = None
) -> list[Row]:
    """Return the latency and the peak memory of each predictor.

    Args:
        specs: the predictors by name. The first is the reference for the relative latency.
        frame_paths: the images to run on.
        ground_truth: the labels of those images. If it is set, predictors with trained weights also get a mask AP.
    """
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(WorkerProcess(spec, frame_paths))) for name, spec in specs.items()}
        measurements = _time_workers(workers, len(frame_paths))
        reference_seconds = np.median([seconds for seconds, _ in next(iter(measurements.values()))])
        rows = []
        for name, worker in workers.items():
            seconds, lump_counts = np.array(measurements[name]).T
            row = {
                "contender": name,
                "median ms": 1000 * np.median(seconds),
                "p99 ms": 1000 * np.percentile(seconds, 99),
                "x first row": np.median(seconds) / reference_seconds,
                "lumps": lump_counts.mean(),
                "peak MB": worker.send_request("memory"),  # before scoring increases it
            }
            if ground_truth is not None and "model" in worker.spec.arguments and not worker.spec.is_slow:
                report = score_results(*ground_truth, worker.send_request("results"), threshold=None)
                row["mask AP"] = report["segm"]["AP"]
            rows.append(row)
        return rows


def _time_workers(workers: dict[str, WorkerProcess], frame_count: int) -> dict[str, list[tuple[float, int]]]:
    """Return the seconds and the lump count of each timed prediction, by worker."""
    for worker in workers.values():  # warm-up, which compiles the network for each frame size
        worker.send_request("time", frame_indices=[0] if worker.spec.is_slow else list(range(frame_count)))
    measurements: dict[str, list[tuple[float, int]]] = {name: [] for name in workers}
    for round_index in range(_ROUND_COUNT):
        for name, worker in workers.items():
            timed_count = 1 if worker.spec.is_slow else min(_MAX_FRAMES_PER_ROUND, 2 * frame_count)
            # After another process's round, the caches are cold and its threads are still spinning.
            warmup_count = min(_MAX_WARMUP_FRAMES, timed_count // 2)
            start = round_index * timed_count
            indices = [index % frame_count for index in range(start - warmup_count, start + timed_count)]
            measurements[name] += worker.send_request("time", frame_indices=indices)[warmup_count:]
    return measurements
