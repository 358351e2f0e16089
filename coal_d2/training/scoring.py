"""Score a model that is in memory."""

from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import Report, evaluate_segmenter
from coal_d2.inference.segmenter import Segmenter
from coal_d2.modeling.meta_arch.torch_backend import TorchBackend

_METRIC_GROUPS = ("segm", "bbox", "segm_agnostic", "lumps", "pixels")


def score_model(
    model: TrainedModel,
    dataset: Dataset,
    split: str,
    threshold: float | None,
    foreign_model: TrainedModel | None = None,
) -> tuple[Report, Results]:
    """Return the report and the COCO results on a split.

    Args:
        threshold: the score threshold of `model`, or None for the one with the best F1 on this split.
        foreign_model: the model for foreign objects that is composed with `model`.
    """
    segmenter = Segmenter(TorchBackend(model.network), model.spec)
    if foreign_model:
        segmenter.add_foreign_model(Segmenter(TorchBackend(foreign_model.network), foreign_model.spec))
        if segmenter.spec.is_foreign_only(dataset.classes):
            threshold = foreign_model.threshold
    max_detections = model.cfg.TEST.DETECTIONS_PER_IMAGE
    limit = None if model.spec.is_semantic or max_detections < 0 else max_detections
    report, results = evaluate_segmenter(segmenter, dataset.splits[split], dataset.classes, threshold, limit=limit)
    return report | {"split": split}, results


def flatten_metrics(report: Report) -> dict[str, float]:
    """Return the report's numbers under names such as "segm/AP"."""
    return {
        f"{group}/{name}": value
        for group in _METRIC_GROUPS
        for name, value in report.get(group, {}).items()
        if isinstance(value, float)
    }
