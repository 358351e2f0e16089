"""The hook that keeps the best model of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from coal_d2.checkpoint.model_file import StoredModel, TrainedModel
from coal_d2.checkpoint.training_checkpoints import has_finite_weights
from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import Report
from coal_d2.training.scoring import flatten_metrics, score_model


class BestModel(HookBase):
    """Keep the model file at the weights with the best validation score.

    ValidationHook calls `validate`. The score is stored in the model file, so a kill cannot leave the two inconsistent.

    Attributes:
        score: mask AP; box AP without masks; and for a semantic model, the mean of mask AP and mIoU.
        iteration_count: the number of iterations that the best weights were trained for, if that is known.
        last_validated_count: the iteration count at the latest validation.
        evaluation: the best weights' report and results on val, if this process computed them.
    """

    def __init__(self, model: TrainedModel, dataset: Dataset, path: Path) -> None:
        self._model = model
        self._dataset = dataset
        self._path = path
        self.score = StoredModel.read(path).metadata["score"] if path.exists() else model.score
        self.iteration_count: int | None = None
        self.last_validated_count: int | None = None
        self.evaluation: tuple[Report, Results] | None = None

    def validate(self, iteration_count: int) -> dict[str, float]:
        """Score the model on val in the main process, save it if it is the best so far, and return the metrics."""
        if not comm.is_main_process():
            return {}
        report, results = score_model(self._model, self._dataset, "val", threshold=None)
        self.last_validated_count = iteration_count
        metrics = flatten_metrics(report)
        score = metrics.get("segm/AP" if "segm" in report else "bbox/AP", 0.0)
        if self._model.spec.is_semantic and "pixels" in report:
            score = (score + metrics.get("pixels/mIoU", 0.0)) / 2
        if score >= self.score and has_finite_weights(self._model.network):
            self._save(score, report)
            self.score = score
            self.iteration_count = iteration_count
            self.evaluation = (report, results)
        return metrics | {"score": score}

    def after_train(self) -> None:
        # A run that is interrupted before its first validation still leaves a model.
        is_unscored = self.score < 0 and self.trainer.iter > 0
        if comm.is_main_process() and is_unscored and has_finite_weights(self._model.network):
            self._model.save(self._path)

    def _save(self, score: float, report: Report) -> None:
        model = replace(self._model, score=score)
        if "lumps" in report:
            # The last row and column count false positives and false negatives, which have only one class.
            confusion = [row[:-1] for row in report["lumps"]["confusion"]["matrix"][:-1]]
            model = replace(model, threshold=report["lumps"]["threshold"], confusion=confusion)
        model.save(self._path)

    def state_dict(self) -> dict[str, Any]:
        return {
            "score": float(self.score),
            "iteration_count": self.iteration_count,
            "last_validated_count": self.last_validated_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_validated_count = state["last_validated_count"]
        if state["score"] == self.score:  # otherwise the model file is newer than the checkpoint
            self.iteration_count = state["iteration_count"]
