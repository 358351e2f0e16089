"""Locates a model and selects the backend that runs it."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from coal_d2.checkpoint.bundle_manifest import MANIFEST_FILE, BundleManifest
from coal_d2.inference.backends.base import CpuEngine
from coal_d2.inference.backends.onnxruntime_engine import OnnxRuntimeEngine
from coal_d2.inference.backends.openvino_engine import OpenVinoEngine
from coal_d2.inference.bundle_cache import get_cached_bundle
from coal_d2.inference.graph_backend import GraphBackend
from coal_d2.io.files import compute_digest
from coal_d2.processing.backend import Backend
from coal_d2.processing.model_spec import MODEL_FILE, PRETRAINED_DIRECTORY, PRETRAINED_MODELS, ModelSpec
from coal_d2.utils.errors import CoalError, has_detectron2, require_detectron2

_ENGINES: dict[str, type[CpuEngine]] = {"openvino": OpenVinoEngine, "onnxruntime": OnnxRuntimeEngine}  # fastest first
_MIN_GPU_GMACS = 5  # a smaller model takes only milliseconds on a CPU
BACKENDS = ("auto", *_ENGINES, "torch", "cuda-graphs")


class ModelLocation(NamedTuple):
    """A model file and the bundle that was exported from it. One of the two may be None."""

    model_path: Path | None
    bundle_directory: Path | None


def locate_model(path: Path | str | None) -> ModelLocation:
    """Resolve a model file, a directory, a file of a bundle, or a pretrained model's name (None selects "rt")."""
    if path is None or (str(path) in PRETRAINED_MODELS and not Path(path).exists()):
        directory = PRETRAINED_DIRECTORY / (path or PRETRAINED_MODELS[0])
        return ModelLocation(directory / MODEL_FILE, directory)
    path = Path(path)
    if path.name == MANIFEST_FILE or path.suffix == ".onnx":
        path = path.parent
    if path.is_file():
        return ModelLocation(path, None)

    model_path = path / MODEL_FILE
    has_bundle = (path / MANIFEST_FILE).is_file()
    if not model_path.is_file():
        if has_bundle:
            return ModelLocation(None, path)
        raise CoalError(
            f"{path}: no model there; pass a {MODEL_FILE}, a bundle, or one of {', '.join(PRETRAINED_MODELS)}"
        )
    if has_bundle and BundleManifest.read(path).weights_digest == compute_digest(model_path):
        return ModelLocation(model_path, path)
    if has_bundle and not has_detectron2():
        raise CoalError(
            f"{path}: its bundle is not recorded as an export of its {MODEL_FILE}; export it again where Detectron2 "
            f"is installed, or move the {MODEL_FILE} away"
        )
    return ModelLocation(model_path, None)


def open_models(path: Path | str | None, backend: str, thread_count: int | None) -> list[tuple[Backend, ModelSpec]]:
    """Return the backend and spec of the lump model, followed by those of any foreign object model.

    Args:
        path: as for `locate_model`.
        backend: one of `BACKENDS`.
        thread_count: the number of CPU threads of an engine, or None for all.
    """
    if backend not in BACKENDS:
        raise CoalError(f"backend {backend}: choose one of {', '.join(BACKENDS)}")
    engine_class = _select_engine(backend)
    model_path, bundle_directory = locate_model(path)
    if engine_class is not None and model_path is not None and bundle_directory is None:
        bundle_directory = get_cached_bundle(model_path, required=backend != "auto")

    if engine_class is not None and bundle_directory is not None:
        manifest = BundleManifest.read(bundle_directory)
        may_use_gpu = backend == "auto" and model_path is not None and manifest.models[0].spec.gmacs > _MIN_GPU_GMACS
        if not (may_use_gpu and _has_gpu()):
            models: list[tuple[Backend, ModelSpec]] = []
            for index, model in enumerate(manifest.models):
                engine = engine_class(manifest.get_graph_paths(bundle_directory, index), thread_count)
                models.append((GraphBackend(engine, model.detector), model.spec))
            return models

    if model_path is None:
        raise CoalError(f"{bundle_directory}: a bundle runs on openvino or onnxruntime; torch needs the {MODEL_FILE}")
    require_detectron2(f"{model_path}: the torch backend")
    from coal_d2.inference.backends.torch_engine import open_cuda_graph_models, open_torch_models

    return open_cuda_graph_models(model_path) if backend == "cuda-graphs" else open_torch_models(model_path)


def _select_engine(backend: str) -> type[CpuEngine] | None:
    """Return the engine for `backend`, or None if torch has to run the model."""
    if backend == "auto":
        return next((engine_class for name, engine_class in _ENGINES.items() if find_spec(name)), None)
    if backend in _ENGINES and find_spec(backend) is None:
        raise CoalError(f"backend {backend}: not installed; run `pip install {backend}`")
    return _ENGINES.get(backend)


def _has_gpu() -> bool:
    # Importing torch takes seconds, so it is only queried where a driver is installed.
    if not shutil.which("nvidia-smi") or not has_detectron2():
        return False
    from coal_d2.inference.backends.torch_engine import has_cuda

    return has_cuda()
