"""Runs a bundle's graphs in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from coal_d2.inference.backends.base import CpuEngine, make_unreadable_graph_error


class OnnxRuntimeEngine(CpuEngine):
    name = "onnxruntime"

    def __init__(self, graph_paths: Mapping[str, Path], thread_count: int | None) -> None:
        super().__init__(graph_paths, thread_count)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count or 0
        # Each session has its own thread pool, which would otherwise spin while the next graph needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.sessions = {}
        for graph_name, path in graph_paths.items():
            try:
                self.sessions[graph_name] = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            except Exception:  # ONNX Runtime's exceptions have no common base class
                raise make_unreadable_graph_error(path) from None

    def run(self, graph_name: str, inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.sessions[graph_name].run(None, {"input": inputs})
