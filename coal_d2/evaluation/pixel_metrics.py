"""Pixel metrics, as the DIRU-Net paper reports them."""

from collections.abc import Sequence

import cv2
import numpy as np

from coal_d2.data.dataset import Sample
from coal_d2.evaluation.coco import Metrics, Results
from coal_d2.evaluation.lump_metrics import to_percentage
from coal_d2.processing.preprocessing import Preprocessing, rasterize_polygon
from coal_d2.structures import rle
from coal_d2.structures.masks import paint_masks


class PixelConfusionMatrix:
    """Accumulates pixel counts over images. Crowd regions and pixels outside the belt's ROI are ignored.

    Attributes:
        counts: (C + 1, C + 1) counts of ground-truth class by predicted class. Index C is the background, or belt.
    """

    def __init__(self, classes: Sequence[str], preprocessing: Preprocessing | None = None) -> None:
        """
        Args:
            classes: the C class names.
            preprocessing: supplies the belt's ROI polygon, if the model has one.
        """
        self.classes = classes
        self.preprocessing = preprocessing or Preprocessing()
        self.counts = np.zeros((len(classes) + 1, len(classes) + 1), np.int64)

    def add_class_map(self, sample: Sample, class_map: np.ndarray) -> None:
        """Count one image, given its predicted (H, W) uint8 class indices."""
        bin_count = len(self.counts)
        # calcHist drops values outside its range, which excludes the ignored pixels.
        gt_map = self._build_gt_map(sample, ignore_value=bin_count)
        counts = cv2.calcHist([gt_map, class_map], [0, 1], None, [bin_count, bin_count], [0, bin_count, 0, bin_count])
        self.counts += counts.astype(np.int64)

    def add_results(self, sample: Sample, results: Results) -> None:
        """Count one image, given its predicted masks. Later results cover earlier ones."""
        class_map = np.full(sample.size, len(self.classes), np.uint8)
        crops = (rle.decode(result["segmentation"]) for result in results)
        paint_masks(class_map, crops, (result["category_id"] - 1 for result in results))
        self.add_class_map(sample, class_map)

    def compute_metrics(self) -> Metrics:
        """Return accuracy, precision, recall and F1 of foreground against background, and IoU by class."""
        counts = self.counts
        true_positives = counts[:-1, :-1].sum()
        true_negatives = counts[-1, -1]
        pred_positives = counts[:, :-1].sum()
        gt_positives = counts[:-1].sum()

        intersections = counts.diagonal()
        unions = counts.sum(axis=0) + counts.sum(axis=1) - intersections
        class_ious = [to_percentage(intersection, union) for intersection, union in zip(intersections, unions)]
        defined_ious = [iou for iou in class_ious if iou is not None]
        metrics = {
            "accuracy": to_percentage(true_positives + true_negatives, counts.sum()),
            "precision": to_percentage(true_positives, pred_positives),
            "recall": to_percentage(true_positives, gt_positives),
            "F1": to_percentage(2 * true_positives, pred_positives + gt_positives),
            "mIoU": float(np.mean(defined_ious)) if defined_ious else None,
        }
        for name, iou in zip([*self.classes, "belt"], class_ious):
            metrics[f"IoU-{name}"] = iou
        return metrics

    def _build_gt_map(self, sample: Sample, ignore_value: int) -> np.ndarray:
        # Instances cover crowd regions, and small instances cover large ones.
        annotations = sorted(sample.annotations, key=lambda annotation: (not annotation.crowd, -annotation.area))
        values = [ignore_value if annotation.crowd else annotation.class_id for annotation in annotations]
        gt_map = np.full(sample.size, len(self.classes), np.uint8)
        paint_masks(gt_map, (rle.decode(annotation.rle) for annotation in annotations), values)
        if roi_polygon := self.preprocessing.get_roi_polygon(*sample.size):
            gt_map[~rasterize_polygon(roi_polygon, sample.size)] = ignore_value
        return gt_map
