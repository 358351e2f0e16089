"""One predictor in its own process, so that its memory is measured in isolation.

timing.py starts it, and exchanges JSON lines with it over stdin and stdout.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from common import read_memory_megabytes

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.images import read_image
from coal_d2.processing.preprocessing import resize_image
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import crop_mask

# Ultralytics' default thresholds for prediction and for AP.
_YOLO_THRESHOLD = 0.25
_YOLO_AP_THRESHOLD = 0.001


@dataclass
class Predictor:
    """The callables of one benchmarked model.

    Attributes:
        predict: the timed call, which receives the result of `preprocess`.
        predict_for_ap: maps a frame to its lumps at the lowest score threshold.
        preprocess: the untimed conversion of a decoded frame.
    """

    predict: Callable[[Any], Sized]
    predict_for_ap: Callable[[np.ndarray], Lumps] | None = None
    preprocess: Callable[[np.ndarray], Any] = lambda frame: frame


def build_segmenter(
    model: str, backend: str = "openvino", scale: float | None = None, precision: str = ""
) -> Predictor:
    """Return this package's `Segmenter`."""
    os.environ["COAL_D2_PRECISION"] = precision
    segmenter = Segmenter.load(model, backend, scale=scale)
    return Predictor(segmenter, lambda frame: segmenter(frame, segmenter.spec.min_score))


def build_yolo(model: str, size: tuple[int, int]) -> Predictor:
    """Return Ultralytics' predictor for the weights `model` and frames of (height, width) `size`."""
    from yolo_peer import load_predictor

    predict = load_predictor(Path(model), size)

    def predict_for_ap(frame: np.ndarray) -> Lumps:
        result = predict(frame, _YOLO_AP_THRESHOLD)
        crops = [crop_mask(mask.numpy() > 0) for mask in result.masks.data] if len(result) else []
        return Lumps.from_crops(result.orig_shape, crops, result.boxes.cls.numpy(), result.boxes.conf.numpy())

    return Predictor(lambda frame: predict(frame, _YOLO_THRESHOLD), predict_for_ap)


def build_yolo_network(export_directory: str, precision: str = "") -> Predictor:
    """Return YOLO's network without preprocessing and mask decoding, which is a lower bound on its latency."""
    from yolo_peer import create_infer_request, preprocess_frame

    @cache
    def get_request(size: tuple[int, int]) -> Any:
        return create_infer_request(Path(export_directory), size, precision)

    def preprocess(frame: np.ndarray) -> tuple[Any, np.ndarray]:
        batch = preprocess_frame(frame)
        return get_request(batch.shape[2:]), batch

    def predict(inputs: tuple[Any, np.ndarray]) -> Sized:
        request, batch = inputs
        request.infer(batch, share_inputs=True, share_outputs=True)
        return ()

    return Predictor(predict, preprocess=preprocess)


def build_mask_rcnn(detection_count: int, scale: float = 1.0, device: str = "cpu") -> Predictor:
    """Return Detectron2's Mask R-CNN R50-FPN. Its weights are random, so `detection_count` is fixed."""
    import torch
    from detectron2.modeling import GeneralizedRCNN

    from coal_d2.checkpoint.model_file import build_network
    from coal_d2.training.config import load_config

    overrides = {
        "TEST.DETECTIONS_PER_IMAGE": detection_count,
        "MODEL.DEVICE": device,
        "MODEL.ROI_HEADS.NUM_CLASSES": 2,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
    }
    cfg = load_config("paper/ablation_a", [item for pair in overrides.items() for item in pair])
    network = build_network(cfg, "paper/ablation_a").eval()
    for layer in network.modules():  # keeps an untrained ResNet's activations, and so its boxes, in range
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.fill_(4)

    @torch.inference_mode()
    def predict(image: np.ndarray) -> Any:
        tensor = torch.from_numpy(resize_image(image, scale)).permute(2, 0, 1)
        inputs = [{"image": tensor, "height": image.shape[0], "width": image.shape[1]}]
        return GeneralizedRCNN.inference(network, inputs)[0]["instances"]  # without this package's postprocessing

    return Predictor(predict)


BUILDERS: dict[str, Callable[..., Predictor]] = {
    "segmenter": build_segmenter,
    "yolo": build_yolo,
    "yolo_network": build_yolo_network,
    "mask_rcnn": build_mask_rcnn,
}


def time_prediction(predictor: Predictor, inputs: Any) -> tuple[float, int]:
    """Return the seconds that one prediction takes, and its number of detections."""
    start_time = time.perf_counter()
    detections = predictor.predict(inputs)
    return time.perf_counter() - start_time, len(detections)


def collect_coco_results(predictor: Predictor, frames: list[np.ndarray]) -> list[dict[str, Any]]:
    """Return the COCO results of all frames, with image ids from 1."""
    assert predictor.predict_for_ap is not None
    results = []
    for image_id, frame in enumerate(frames, 1):
        results.extend(to_coco_results(predictor.predict_for_ap(frame), image_id))
    return results


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    reply_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a library's output on stdout must not be parsed as a reply
    setup = json.loads(sys.stdin.readline())
    frames = [read_image(path) for path in setup["frame_paths"]]
    predictor = BUILDERS[setup["kind"]](**setup["arguments"])
    inputs = [predictor.preprocess(frame) for frame in frames]
    for request in map(json.loads, sys.stdin):
        reply: Any
        if request["command"] == "time":
            reply = [time_prediction(predictor, inputs[index]) for index in request["frame_indices"]]
        elif request["command"] == "results":
            reply = collect_coco_results(predictor, frames)
        else:
            reply = read_memory_megabytes("VmHWM")
        print(json.dumps(reply), file=reply_stream)


if __name__ == "__main__":
    main()
