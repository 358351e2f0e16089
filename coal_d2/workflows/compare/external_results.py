"""Another tool's COCO results, as a row of a table."""

import logging
import math
from pathlib import Path

from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.evaluate import score_results
from coal_d2.evaluation.result_ids import IdConventions
from coal_d2.evaluation.results_file import read_results
from coal_d2.structures import rle
from coal_d2.structures.lumps import Lumps

logger = logging.getLogger(__name__)


class ExternalResults:
    """A results file, scored on one split at the threshold with its best F1."""

    def __init__(self, path: Path, dataset: Dataset, split: str, conventions: IdConventions | None = None) -> None:
        self.samples = dataset.splits[split]
        self.results, self.classes = read_results(path, dataset, split, self.samples, conventions)
        self.report = score_results(self.samples, self.classes, self.results, threshold=None)
        if "segm" not in self.report:
            logger.warning("%s: has boxes but no masks, and the tables score masks, so its row is empty", path)

    def get_lumps(self, sample_index: int) -> Lumps:
        """Return the masks that pass the threshold in the sample at this 0-based index."""
        threshold = self.report["lumps"]["threshold"] if "lumps" in self.report else math.inf
        results = [
            result
            for result in self.results
            if result["image_id"] == sample_index + 1 and result["score"] >= threshold and "segmentation" in result
        ]
        crops = [rle.decode(result["segmentation"]) for result in results]
        classes = [result["category_id"] - 1 for result in results]
        scores = [result["score"] for result in results]
        return Lumps.from_crops(self.samples[sample_index].size, crops, classes, scores, self.classes)
