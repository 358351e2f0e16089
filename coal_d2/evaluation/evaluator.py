"""A Detectron2 evaluator that computes the report of `coal-d2 evaluate`."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.evaluation.catalog_reader import read_catalog
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import Report, align_classes, score_results
from coal_d2.evaluation.pixel_metrics import PixelConfusionMatrix
from coal_d2.evaluation.report_files import write_report_files
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import crop_mask
from coal_d2.utils.errors import CoalError


class CoalEvaluator(DatasetEvaluator):
    """Computes COCO AP without the limit of 100 detections, and lump and pixel metrics, from `Instances`.

    >>> evaluator = CoalEvaluator("belt_val")
    >>> inference_on_dataset(model, build_detection_test_loader(cfg, "belt_val"), evaluator)["segm"]["AP"]

    Attributes:
        report: after `evaluate`, the complete report. It includes the confusion matrix, which `evaluate` cannot
            return because Detectron2's hooks accept only scalars.
    """

    def __init__(self, dataset_name: str, output_dir: Path | str | None = None, threshold: float | None = None) -> None:
        """
        Args:
            dataset_name: a name in Detectron2's DatasetCatalog.
            output_dir: if set, the report and the COCO results are written to its `inference` subdirectory.
            threshold: the minimum score for the lump and pixel metrics. None selects the one with the best F1.
        """
        self.output_dir = output_dir
        self.threshold = threshold
        self.dataset = read_catalog({"val": [dataset_name]})
        self.dataset.problems.report()
        self.samples = self.dataset.splits["val"]
        self._image_ids = {sample.path: image_id for image_id, sample in enumerate(self.samples, 1)}
        # The model numbers its classes as the catalog does, which may list classes that no label uses.
        self._catalog_classes = MetadataCatalog.get(dataset_name).thing_classes
        self.classes, self._class_lookup = align_classes(self._catalog_classes, self.dataset.classes)
        self.report: Report = {}
        self.results: Results = []
        self.reset()

    def reset(self) -> None:
        self._results: Results = []
        self._pixel_confusion = PixelConfusionMatrix(self.classes)

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        """
        Args:
            inputs: dataset dicts, each with a "file_name".
            outputs: the model's outputs, each with "instances" and optionally (C + 1, H, W) "sem_seg" logits whose
                last channel is the background.
        """
        for record, output in zip(inputs, outputs):
            image_id = self._image_ids[Path(record["file_name"])]
            self._results += self._convert_instances(output["instances"].to("cpu"), image_id)
            if "sem_seg" in output and len(output["sem_seg"]) == len(self._class_lookup):
                class_map = self._class_lookup[output["sem_seg"].argmax(dim=0).cpu().numpy()]
                self._pixel_confusion.add_class_map(self.samples[image_id - 1], class_map)

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the scalar metrics of each section of the report, with NaN for those that are undefined."""
        process_outputs = comm.gather((self._results, self._pixel_confusion.counts))
        if not comm.is_main_process():
            return {}
        results: Results = []
        pixel_confusion = PixelConfusionMatrix(self.classes)
        for process_results, pixel_counts in process_outputs:
            results += process_results
            pixel_confusion.counts += pixel_counts
        self.results = results
        self.report = score_results(self.samples, self.classes, results, self.threshold, pixel_confusion)
        if self.output_dir is not None:
            write_report_files(Path(self.output_dir), self.report, results, self.dataset)
        return _extract_scalars(self.report)

    def _convert_instances(self, instances: Instances, image_id: int) -> Results:
        class_count = len(self._catalog_classes)
        if len(instances) and instances.pred_classes.max() >= class_count:
            raise CoalError(
                f"{self.dataset.source}: has fewer classes than the model; set NUM_CLASSES to {class_count}"
            )
        classes = self._class_lookup[instances.pred_classes.numpy()]
        scores = instances.scores.detach().float().numpy()
        if instances.has("pred_masks"):
            crops = [crop_mask(mask) for mask in instances.pred_masks.bool().numpy()]
            return to_coco_results(Lumps.from_crops(instances.image_size, crops, classes, scores), image_id)

        results = []
        boxes = instances.pred_boxes.tensor.tolist()
        for (x0, y0, x1, y1), class_index, score in zip(boxes, classes.tolist(), scores.tolist()):
            xywh = [x0, y0, x1 - x0, y1 - y0]
            results.append({"image_id": image_id, "category_id": class_index + 1, "bbox": xywh, "score": score})
        return results


def _extract_scalars(report: Report) -> dict[str, dict[str, float]]:
    scalars: dict[str, dict[str, float]] = OrderedDict()  # the type that Detectron2's print_csv_format requires
    for section, metrics in report.items():
        if isinstance(metrics, dict):
            scalars[section] = {
                name: math.nan if value is None else value for name, value in metrics.items() if name != "confusion"
            }
    return scalars
