"""Runs a model file in torch: eagerly, or on a GPU as the exported stages, replayed as CUDA graphs."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from coal_d2.checkpoint.model_file import TrainedModel, load_models
from coal_d2.export.graphs import build_graphs, describe_model
from coal_d2.inference.backends.base import Engine
from coal_d2.inference.graph_backend import GraphBackend
from coal_d2.modeling.meta_arch.torch_backend import TorchBackend
from coal_d2.modeling.roi_heads.pooler import pool_rows
from coal_d2.processing.backend import Backend
from coal_d2.processing.model_spec import ModelSpec
from coal_d2.utils.errors import CoalError

_MAX_CAPTURE_COUNT = 64  # each capture holds its own GPU memory
_WARMUP_RUN_COUNT = 3


def has_cuda() -> bool:
    return torch.cuda.is_available()


def open_torch_models(path: Path) -> list[tuple[Backend, ModelSpec]]:
    """Return an eager backend and a spec for each model in a model file."""
    models = load_models(path, "cuda" if has_cuda() else "cpu")
    return [(TorchBackend(model.network), model.spec) for model in models]


def open_cuda_graph_models(path: Path) -> list[tuple[Backend, ModelSpec]]:
    """Return a CUDA graph backend and a spec for each model in a model file."""
    if not has_cuda():
        raise CoalError("backend cuda-graphs: torch sees no GPU; use auto")
    return [(build_torch_graph_backend(model, "cuda"), model.spec) for model in load_models(path)]


def build_torch_graph_backend(model: TrainedModel, device: str) -> GraphBackend:
    detector = describe_model(model).detector  # first, since it rejects the models that have no graphs
    return GraphBackend(TorchEngine(model, device), detector)


class _Capture(NamedTuple):
    """A CUDA graph with its static input and outputs."""

    graph: Any
    inputs: torch.Tensor
    outputs: Sequence[torch.Tensor]


class TorchEngine(Engine):
    """Keeps feature maps on the device. On a CPU the stages run eagerly, which is how this class is tested."""

    name = "cuda-graphs"

    def __init__(self, model: TrainedModel, device: str) -> None:
        self.device = torch.device(device)
        dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        self.stages = {name: graph.stage.to(self.device, dtype) for name, graph in build_graphs(model).items()}
        self._captures: OrderedDict[tuple[str, torch.Size], _Capture] = OrderedDict()  # least recently used first

    def run(self, graph_name: str, inputs: Any) -> Sequence[torch.Tensor]:
        inputs = torch.as_tensor(inputs, device=self.device)
        if not inputs.is_cuda:
            return self.stages[graph_name](inputs)
        key = (graph_name, inputs.shape)
        if key not in self._captures:
            self._captures[key] = self._capture(graph_name, inputs)
        self._captures.move_to_end(key)
        if len(self._captures) > _MAX_CAPTURE_COUNT:
            self._captures.popitem(last=False)
        capture = self._captures[key]
        capture.inputs.copy_(inputs)
        capture.graph.replay()
        return capture.outputs

    def _capture(self, graph_name: str, inputs: torch.Tensor) -> _Capture:
        stage = self.stages[graph_name]
        static_inputs = inputs.clone()
        # cuDNN must select its kernels before the capture.
        warmup_stream = torch.cuda.Stream()
        warmup_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warmup_stream):
            for _ in range(_WARMUP_RUN_COUNT):
                stage(static_inputs)
        torch.cuda.current_stream().wait_stream(warmup_stream)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            static_outputs = stage(static_inputs)
        return _Capture(graph, static_inputs, static_outputs)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.float().cpu().numpy()

    def allocate(self, template: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return template.new_empty(shape)

    def build_table(self, levels: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([level.flatten(0, 1) for level in levels])

    def pool(self, table: torch.Tensor, rows: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        return pool_rows(table, rows, weights)
