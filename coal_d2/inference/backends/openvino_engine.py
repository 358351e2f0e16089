"""Runs a bundle's graphs in OpenVINO."""

import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.inference.backends.base import CpuEngine, make_unreadable_graph_error
from coal_d2.utils.openvino_runtime import FIRST_RUN_LOCK, create_openvino_core

_MAX_CACHED_PIXELS = 4_000_000  # each compiled frame size holds its own feature maps
_PYRAMID_PIXEL_RATIO = 1.5  # bounds the pixels of all passes over one frame, relative to the first pass
# Compiling a head for a static shape costs as much time as 150 runs save, and 3 MB of memory.
_STATIC_HEAD_MIN_RUNS = 20
_MAX_STATIC_HEADS = 32

_Shape = tuple[int, ...]


@cache
def has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. OpenVINO's default precision shows that; torch has no API."""
    return create_openvino_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "bf16"


def _infer(request: Any, inputs: np.ndarray) -> Sequence[np.ndarray]:
    return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


class OpenVinoEngine(CpuEngine):
    """Uses bfloat16 where the CPU supports it, unless COAL_D2_PRECISION is f32.

    The dense graph is compiled for each frame size. A head is compiled for a dynamic batch size, and in the
    background for the static batch sizes that recur.
    """

    name = "openvino"

    def __init__(self, graph_paths: Mapping[str, Path], thread_count: int | None) -> None:
        super().__init__(graph_paths, thread_count)
        self.core = create_openvino_core()
        self.config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        if thread_count:
            self.config["INFERENCE_NUM_THREADS"] = thread_count
        if precision := os.environ.get("COAL_D2_PRECISION"):
            self.config["INFERENCE_PRECISION_HINT"] = precision
        self.models = {}
        for graph_name, path in graph_paths.items():
            try:
                self.models[graph_name] = self.core.read_model(path)
            except RuntimeError:
                raise make_unreadable_graph_error(path) from None
        self._dense_requests: OrderedDict[_Shape, Any] = OrderedDict()  # least recently used first
        self._dynamic_head_requests: dict[str, Any] = {}
        self._static_head_requests: dict[tuple[str, _Shape], Any] = {}
        self._head_run_counts: Counter[tuple[str, _Shape]] = Counter()

    def run(self, graph_name: str, inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self._run_dense(inputs) if graph_name == "dense" else self._run_head(graph_name, inputs)

    def _run_dense(self, frame: np.ndarray) -> Sequence[np.ndarray]:
        if frame.shape in self._dense_requests:
            self._dense_requests.move_to_end(frame.shape)
            return _infer(self._dense_requests[frame.shape], frame)
        with FIRST_RUN_LOCK:
            self._dense_requests[frame.shape] = self._compile("dense", frame.shape)
            self._evict_dense_requests()
            return _infer(self._dense_requests[frame.shape], frame)

    def _run_head(self, graph_name: str, inputs: np.ndarray) -> Sequence[np.ndarray]:
        key = (graph_name, inputs.shape)
        if key in self._static_head_requests:
            return _infer(self._static_head_requests[key], inputs)
        self._head_run_counts[key] += 1
        if self._head_run_counts[key] == _STATIC_HEAD_MIN_RUNS and len(self._static_head_requests) < _MAX_STATIC_HEADS:
            threading.Thread(target=self._compile_static_head, args=key).start()
        if graph_name in self._dynamic_head_requests:
            return _infer(self._dynamic_head_requests[graph_name], inputs)
        with FIRST_RUN_LOCK:
            self._dynamic_head_requests[graph_name] = self._compile(graph_name, None)
            return _infer(self._dynamic_head_requests[graph_name], inputs)

    def _compile_static_head(self, graph_name: str, shape: _Shape) -> None:
        with FIRST_RUN_LOCK:
            self._static_head_requests[graph_name, shape] = self._compile(graph_name, shape)

    def _evict_dense_requests(self) -> None:
        """Drop the least recently used frame sizes, but never one that the passes over the largest frame need."""
        while True:
            pixel_counts = [height * width for _, height, width, _ in self._dense_requests]
            if sum(pixel_counts) <= max(_MAX_CACHED_PIXELS, _PYRAMID_PIXEL_RATIO * max(pixel_counts)):
                return
            self._dense_requests.popitem(last=False)

    def _compile(self, graph_name: str, shape: _Shape | None) -> Any:
        """Return an inference request for a static input `shape`, or for dynamic shapes if it is None."""
        model = self.models[graph_name].clone()
        if shape is not None:
            model.reshape(list(shape))
        return self.core.compile_model(model, "CPU", self.config).create_infer_request()
