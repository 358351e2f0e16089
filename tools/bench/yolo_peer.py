"""YOLO26n-seg, run in the .peers environment. This is the only file that imports Ultralytics, which is AGPL."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_ARCHITECTURE = "yolo26n-seg.yaml"
_BATCH_SIZE = 8
_STRIDE = 32


def import_yolo() -> Any:
    """Return the YOLO class, with network access, analytics and automatic installs disabled."""
    import matplotlib
    import torch

    config_directory = Path(sys.prefix, "config")
    (config_directory / "Ultralytics").mkdir(parents=True, exist_ok=True)
    # Ultralytics downloads this font if it is missing.
    font_path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font_path, config_directory / "Ultralytics/Arial.ttf")
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=str(config_directory))
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    thread_count = torch.get_num_threads()
    import ultralytics

    ultralytics.settings.update({"sync": False, "tensorboard": False})
    ultralytics.utils.torch_utils.NUM_THREADS = thread_count  # its default leaves one core unused
    return ultralytics.YOLO


def train_yolo(data_file: Path, output_directory: Path, image_size: int, minutes: float) -> dict[str, float]:
    """Train from random weights, and return the throughput.

    The recipe is Ultralytics' default, without gradient accumulation, because a short run needs every step.
    """
    import torch

    model = import_yolo()(_ARCHITECTURE)
    step_times: list[float] = []
    model.add_callback("on_train_batch_end", lambda _: step_times.append(time.perf_counter()))
    model.train(
        data=str(data_file),
        project=str(output_directory.absolute().parent),
        name=output_directory.name,
        exist_ok=True,
        imgsz=image_size,
        batch=_BATCH_SIZE,
        nbs=_BATCH_SIZE,
        time=minutes / 60,
        device="cpu",
        amp=False,
        plots=False,
        val=False,
        cache="ram",
    )
    return {
        "images_per_second": _BATCH_SIZE / float(np.median(np.diff(step_times))),
        "steps": len(step_times),
        "threads": torch.get_num_threads(),
    }


def _export_to_openvino(model: Any, directory: Path, size: tuple[int, int]) -> Path:
    """Return the directory of Ultralytics' OpenVINO export for (height, width) `size`. The export is cached."""
    height, width = size
    export_directory = directory / f"{height}x{width}_openvino_model"
    if not export_directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(directory):
            Path(model.export(format="openvino", imgsz=list(size))).rename(export_directory)
    return export_directory


def load_predictor(weights_path: Path, size: tuple[int, int]) -> Callable[[np.ndarray, float], Any]:
    """Return a function that maps an image and a score threshold to Ultralytics' result."""
    yolo_class = import_yolo()
    export_directory = _export_to_openvino(yolo_class(str(weights_path)), weights_path.parent, size)
    model = yolo_class(str(export_directory), task="segment")

    def predict(image: np.ndarray, threshold: float) -> Any:
        return model.predict(image, conf=threshold, imgsz=list(size), retina_masks=True, device="cpu")[0]

    return predict


def build_network() -> Any:
    """Return the two-class network as a torch module. Its weights are random, which does not affect latency."""
    network_class = type(import_yolo()(_ARCHITECTURE).model)
    return network_class(_ARCHITECTURE, nc=2, verbose=False)


def preprocess_frame(frame: np.ndarray) -> np.ndarray:
    """Convert an (H, W, 3) uint8 frame to the network's (1, 3, H', W') float32 input, padded to its stride."""
    padding = [(0, -frame.shape[0] % _STRIDE), (0, -frame.shape[1] % _STRIDE), (0, 0)]
    return np.ascontiguousarray(np.pad(frame, padding).transpose(2, 0, 1)[None] / np.float32(255))


def create_infer_request(directory: Path, size: tuple[int, int], precision: str) -> Any:
    """Return an OpenVINO request for the network of `build_network`."""
    model = import_yolo()(_ARCHITECTURE)
    model.model = build_network()
    model.model.args = {"imgsz": 640, "data": ""}
    model.model.task = "segment"
    import openvino  # after `import_yolo` has disabled its telemetry

    properties = {"PERFORMANCE_HINT": "LATENCY"}
    if precision:
        properties["INFERENCE_PRECISION_HINT"] = precision
    graph_path = next(_export_to_openvino(model, directory, size).glob("*.xml"))
    return openvino.Core().compile_model(graph_path, "CPU", properties).create_infer_request()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_file", type=Path, help="the dataset's data.yaml")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("image_size", type=int)
    parser.add_argument("minutes", type=float)
    args = parser.parse_args()
    metrics = train_yolo(args.data_file, args.output_directory, args.image_size, args.minutes)
    (args.output_directory / "training.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
