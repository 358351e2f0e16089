"""`make bench ARGS="--sets DIR"`: benchmark this package and its peers on this machine.

DIR holds the datasets that docs/benchmarks.md describes. Missing models are trained first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import service
from commands import time_inference_commands, time_streams, time_training_commands
from common import BENCH_DIRECTORY, COMPOSITE, MUCK, PEERS_PYTHON, ROCK, TRAMP, Row, run_cli
from tabulate import tabulate
from timing import GroundTruth, PredictorSpec, compare_predictors

from coal_d2.data.dataset import merge_classes
from coal_d2.data.reader import read_dataset
from coal_d2.data.writer import write_dataset
from coal_d2.inference.backends.openvino_engine import has_native_bfloat16
from coal_d2.io.files import read_json
from coal_d2.io.images import write_image
from coal_d2.simulation.simulator import Simulation

RT_CONFIG = "mfccm_mask_rcnn_rt"
_BATCH_SIZE = 8  # of the rt config


@dataclass(frozen=True)
class Benchmark:
    """The sections of the benchmark, and the models that they need.

    Attributes:
        dataset_root: the directory that holds the datasets.
        work_directory: caches trained models and generated inputs. It must be an absolute path.
        minutes, peer_minutes: the training time for a missing model of this package, and for one of YOLO.
    """

    dataset_root: Path
    work_directory: Path
    minutes: float
    peer_minutes: float

    def prepare_run(self, config_name: str, dataset_name: str) -> Path:
        """Return a run directory that holds a trained model and its bundle/, and create whichever is missing."""
        run_directory = self.work_directory / f"{config_name}-{dataset_name}"
        if not (run_directory / "model_final.pth").exists():
            paths = ["--data", self.dataset_root / dataset_name, "--output", run_directory]
            run_cli("train", "--config-file", config_name, *paths, "--minutes", self.minutes, "--resume")
        if not (run_directory / "bundle/bundle.json").exists():
            run_cli("export", "--model", run_directory, "--output", run_directory / "bundle")
        return run_directory

    def prepare_yolo_run(self, dataset_name: str, image_size: int, minutes: float, retrain: bool = False) -> Path:
        """Return the directory of a YOLO run, and train it if it is missing or `retrain` is set."""
        label_directory = self.work_directory / f"yolo-labels-{dataset_name}"
        if not label_directory.exists():
            write_dataset(read_dataset(self.dataset_root / dataset_name), label_directory, "yolo")
        run_directory = self.work_directory / f"yolo-{dataset_name}-{image_size}"
        if retrain or not (run_directory / "training.json").exists():
            arguments = [BENCH_DIRECTORY / "yolo_peer.py", label_directory / "data.yaml", run_directory]
            command = [PEERS_PYTHON, *arguments, image_size, minutes]
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        return run_directory

    def read_val_split(self, dataset_name: str) -> tuple[list[Path], GroundTruth]:
        """Return the image paths and the labels of a dataset's val split."""
        dataset = read_dataset(self.dataset_root / dataset_name)
        samples = dataset.splits["val"]
        return [sample.path for sample in samples], (samples, dataset.classes)

    def compare_with_yolo_network(self) -> Iterable[Row]:
        """Time `Segmenter` from a decoded frame to final masks, against YOLO's network alone on the full frame."""
        large_frame = self.work_directory / "frames/4096x2168.jpg"
        if not large_frame.exists():
            write_image(large_frame, Simulation("layer", 4096, 2168, size_mm=68).render_image(0)[0])
        fine_tuned_model = self.prepare_run(RT_CONFIG, COMPOSITE) / "bundle"
        for dataset_name in COMPOSITE, TRAMP, MUCK:
            paths, (samples, _) = self.read_val_split(dataset_name)
            has_lump_labels = dataset_name != TRAMP
            ground_truth = (merge_classes(samples), ("lump",)) if has_lump_labels else None
            yield from self._compare_precisions(dataset_name, "rt", paths, ground_truth)
        yield from self._compare_precisions(large_frame.stem, "rt", [large_frame], None)
        yield from self._compare_precisions(COMPOSITE, fine_tuned_model, *self.read_val_split(COMPOSITE))

    def _compare_precisions(
        self, frames_name: str, model: Path | str, frame_paths: list[Path], ground_truth: GroundTruth | None
    ) -> Iterable[Row]:
        export_directory = self.work_directory / "yolo-networks"
        precisions = ["bf16", "f32"] if has_native_bfloat16() else ["f32"]
        for precision in precisions:
            specs = {
                "segmenter": PredictorSpec("segmenter", {"model": model, "precision": precision}),
                "yolo": PredictorSpec("yolo_network", {"export_directory": export_directory, "precision": precision}),
            }
            segmenter_row, yolo_row = compare_predictors(specs, frame_paths, ground_truth)
            yield {
                "frames": frames_name,
                "model": "shipped" if model == "rt" else "fine-tuned",
                "precision": precision,
                **{key: segmenter_row.get(key) for key in ("lumps", "mask AP", "peak MB", "median ms")},
                "YOLO's network ms": yolo_row["median ms"],
                "times ours": yolo_row["x first row"],
            }

    def compare_backends(self) -> Iterable[Row]:
        """Time the fine-tuned rt model on each backend, against Detectron2's Mask R-CNN."""
        run_directory = self.prepare_run(RT_CONFIG, COMPOSITE)
        bundle = run_directory / "bundle"
        specs = {
            "rt, OpenVINO": PredictorSpec("segmenter", {"model": bundle}),
            "rt, ONNX Runtime": PredictorSpec("segmenter", {"model": bundle, "backend": "onnxruntime"}),
            "rt, torch": PredictorSpec("segmenter", {"model": run_directory, "backend": "torch"}),
            "Mask R-CNN R50-FPN, torch": PredictorSpec("mask_rcnn", {"detection_count": 8}, is_slow=True),
        }
        return compare_predictors(specs, *self.read_val_split(COMPOSITE))

    def compare_accuracy(self) -> Iterable[Row]:
        """Score the rt model and YOLO, both trained on the composite dataset."""
        yolo_weights = self.prepare_yolo_run(COMPOSITE, 640, self.peer_minutes) / "weights/last.pt"
        specs = {
            "rt, OpenVINO": PredictorSpec("segmenter", {"model": self.prepare_run(RT_CONFIG, COMPOSITE) / "bundle"}),
            "YOLO26n-seg, OpenVINO": PredictorSpec("yolo", {"model": yolo_weights, "size": (480, 640)}),
        }
        return compare_predictors(specs, *self.read_val_split(COMPOSITE))

    def compare_wide_model(self) -> Iterable[Row]:
        """Time the wide MFCCM model against Detectron2's Mask R-CNN."""
        bundle = self.prepare_run("mfccm_mask_rcnn", ROCK) / "bundle"
        baseline_arguments = {"detection_count": 20, "scale": 512 / 250}  # belt-rock's tiles have 250 pixels a side
        specs = {
            "mfccm_mask_rcnn, OpenVINO": PredictorSpec("segmenter", {"model": bundle}),
            "Mask R-CNN R50-FPN, torch": PredictorSpec("mask_rcnn", baseline_arguments, is_slow=True),
        }
        return compare_predictors(specs, *self.read_val_split(ROCK))

    def compare_semantic_models(self) -> Iterable[Row]:
        """Time DIRU-Net against U-Net on 1080x720 frames at full resolution."""
        unet_bundle = self.export_untrained_unet()
        frame_paths = []
        for sample in read_dataset(self.dataset_root / MUCK).splits["val"]:
            frame_path = self.work_directory / "frames" / sample.path.with_suffix(".png").name
            write_image(frame_path, sample.read_image()[:720, 480:1560])
            frame_paths.append(frame_path)
        dirunet_bundle = self.prepare_run("dirunet", MUCK) / "bundle"
        specs = {
            "DIRU-Net, OpenVINO": PredictorSpec("segmenter", {"model": dirunet_bundle, "scale": 1}),
            "U-Net 34.5 M, OpenVINO": PredictorSpec("segmenter", {"model": unet_bundle}, is_slow=True),
        }
        return compare_predictors(specs, frame_paths)

    def export_untrained_unet(self) -> Path:
        """Return the bundle of a U-Net with random weights, biased so that it detects nothing."""
        from coal_d2.checkpoint.model_file import TrainedModel, build_network
        from coal_d2.training.config import load_config

        overrides: list[object] = ["MODEL.PIXEL_MEAN", [114.0], "MODEL.PIXEL_STD", [58.0]]
        overrides += ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 1, "MODEL.DEVICE", "cpu"]
        cfg = load_config("paper/unet", overrides)
        network = build_network(cfg, "paper/unet").eval()
        network.sem_seg_head.predictor.bias.data[1] = 100
        directory = self.work_directory / "unet"
        TrainedModel(network, cfg, ("muck",)).save(directory / "model.safetensors")
        run_cli("export", "--model", directory, "--output", directory / "bundle", "--overwrite")
        return directory / "bundle"

    def compare_training_throughput(self) -> Iterable[Row]:
        """Time training with batches of 8 images of 256x256 pixels, on all cores."""
        run_directory = self.work_directory / "training"
        paths = ["--data", self.dataset_root / COMPOSITE, "--output", run_directory]
        run_cli("train", *paths, "--overwrite", "--from-scratch", "SOLVER.MAX_ITER", 240)
        records = [json.loads(line) for line in (run_directory / "metrics.json").read_text().splitlines()]
        step_seconds = np.median([record["time"] for record in records if "time" in record])
        data_seconds = np.median([record["data_time"] for record in records if "time" in record])
        yield {
            "contender": "rt",
            "images a second": _BATCH_SIZE / step_seconds,
            "waiting for data %": 100 * data_seconds / step_seconds,
        }
        yolo_metrics = read_json(self.prepare_yolo_run(COMPOSITE, 256, minutes=0.4, retrain=True) / "training.json")
        yield {
            "contender": f"YOLO26n-seg, {yolo_metrics['threads']} threads",
            "images a second": yolo_metrics["images_per_second"],
        }

    def time_inference(self) -> Iterable[Row]:
        bundle = self.prepare_run(RT_CONFIG, COMPOSITE) / "bundle"
        return time_inference_commands(self.dataset_root / COMPOSITE, bundle, self.work_directory)

    def time_training(self) -> Iterable[Row]:
        return time_training_commands(self.dataset_root / COMPOSITE, self.work_directory)

    def time_streaming(self) -> Iterable[Row]:
        return time_streams(self.work_directory)

    def time_history_queries(self) -> Iterable[Row]:
        with tempfile.TemporaryDirectory() as directory:
            yield from service.measure_year_queries(Path(directory))


# The values of --only, in the default order.
SECTIONS: dict[str, Callable[[Benchmark], Iterable[Row]]] = {
    "network": Benchmark.compare_with_yolo_network,
    "backends": Benchmark.compare_backends,
    "wide": Benchmark.compare_wide_model,
    "semantic": Benchmark.compare_semantic_models,
    "training": Benchmark.compare_training_throughput,
    "commands": Benchmark.time_inference,
    "teaching": Benchmark.time_training,
    "stream": Benchmark.time_streaming,
    "api": Benchmark.time_history_queries,
    "accuracy": Benchmark.compare_accuracy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, default=Path("datasets"), help="the directory of the datasets")
    parser.add_argument("--work", type=Path, default=Path("output/bench"), help="caches models and inputs")
    parser.add_argument("--minutes", type=float, default=10, help="the training time of each missing model")
    parser.add_argument("--peer-minutes", type=float, default=120, help="the same for YOLO, which converges later")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    args = parser.parse_args()
    needs_datasets = not set(args.only) <= {"stream", "api"}
    if needs_datasets and not (args.sets / COMPOSITE).exists():
        parser.error(f"{args.sets / COMPOSITE} does not exist; pass --sets DIR, or --only stream api")
    benchmark = Benchmark(args.sets, args.work.absolute(), args.minutes, args.peer_minutes)
    for section in args.only:
        rows = list(SECTIONS[section](benchmark))
        print(f"\n{section}\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    main()
