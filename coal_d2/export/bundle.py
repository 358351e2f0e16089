"""Writes an ONNX bundle."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from coal_d2.checkpoint.bundle_manifest import BundleManifest
from coal_d2.checkpoint.model_file import TrainedModel, load_models
from coal_d2.export.graphs import Graph, NotExportableError, build_graphs, describe_model
from coal_d2.io.files import compute_digest, write_atomically
from coal_d2.utils.openvino_runtime import FIRST_RUN_LOCK, create_openvino_core

_OPSET_VERSION = 17
_MIN_PROBE_STRIDE = 32
_PROBE_TOLERANCE = 1e-3
_EXPORT_LOCK = threading.Lock()  # the exporter and the warning filters use global state


def export_bundle(model_path: Path, directory: Path) -> None:
    """Export a model file into `directory`, or raise NotExportableError."""
    write_bundle(load_models(model_path), model_path, directory)


def write_bundle(models: Sequence[TrainedModel], model_path: Path, directory: Path) -> None:
    """Write the graphs and manifest of `models`, which were loaded from `model_path`."""
    try:
        manifest = BundleManifest([describe_model(model) for model in models], compute_digest(model_path))
        for model_index, model in enumerate(models):
            graphs = build_graphs(model)
            graph_paths = manifest.get_graph_paths(directory, model_index)
            for name, path in graph_paths.items():
                dynamic_axes = {1: "height", 2: "width"} if name == "dense" else {0: "rois"}
                _write_graph(graphs[name], dynamic_axes, path)
            probe_stride = max(_MIN_PROBE_STRIDE, model.spec.size_divisibility)
            _validate_dynamic_size(graphs["dense"], graph_paths["dense"], probe_stride)
    except (NotExportableError, torch.onnx.errors.OnnxExporterError) as error:
        raise NotExportableError(f"{model_path}: {error}; use --backend torch") from None
    manifest.write(directory)  # last, so that a directory with a manifest is complete


def _write_graph(graph: Graph, dynamic_axes: dict[int, str], path: Path) -> None:
    output_names = [f"output{index}" for index in range(len(graph.stage(graph.example_input)))]
    axes_by_tensor = {}
    for tensor_name in ["input", *output_names]:
        axes_by_tensor[tensor_name] = {axis: f"{tensor_name}_{label}" for axis, label in dynamic_axes.items()}
    # The tracing exporter takes under a tenth of the time of the torch.export one, and a first prediction waits for it.
    with write_atomically(path) as temporary_path, _suppress_exporter_warnings():
        torch.onnx.export(
            graph.stage.eval(),
            (graph.example_input,),
            temporary_path,
            input_names=["input"],
            output_names=output_names,
            dynamic_axes=axes_by_tensor,
            opset_version=_OPSET_VERSION,
            dynamo=False,
        )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The tracer warns of sizes that may have become constants, which `_validate_dynamic_size` tests for."""
    with _EXPORT_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _validate_dynamic_size(graph: Graph, path: Path, stride: int) -> None:
    """Compare the exported dense graph with its stage, at a frame size other than the example's.

    Tracing turns any size that a backbone computes in plain Python into a constant, as in many transformers.
    """
    frame_shape = (1, 5 * stride, 3 * stride, graph.example_input.shape[3])
    frame = np.random.default_rng(0).integers(0, 256, frame_shape, np.uint8)
    core = create_openvino_core()
    try:
        expected_outputs = graph.stage(torch.from_numpy(frame))
        with FIRST_RUN_LOCK:
            exported_model = core.read_model(path)
            exported_model.reshape(list(frame_shape))
            outputs = core.compile_model(exported_model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(frame).to_tuple()
        for output, expected in zip(outputs, expected_outputs):
            # Rounding errors are proportional to a map's largest values.
            tolerance = _PROBE_TOLERANCE * max(1.0, float(expected.nan_to_num().abs().max()))
            torch.testing.assert_close(torch.from_numpy(output), expected, atol=tolerance, rtol=0, equal_nan=True)
    except (RuntimeError, AssertionError):
        raise NotExportableError("its backbone's graph would be valid for one frame size only") from None
