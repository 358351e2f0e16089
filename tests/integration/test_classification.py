"""The classifier of a fine-tuned model, through each inference path."""

import numpy as np
import pytest
import torch
from helpers import CLASSES

from coal_d2 import Segmenter
from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.data.reader import read_dataset
from coal_d2.evaluation.evaluate import evaluate_segmenter


@pytest.fixture(scope="module")
def validation_samples(belt_data):
    return read_dataset(belt_data).splits["val"]


@pytest.fixture(scope="module")
def trained_model(finetuned_run):
    return TrainedModel.load(finetuned_run / "model.safetensors")


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_backend_matches_detectron2_inference(backend, finetuned_run, trained_model, validation_samples):
    image = max(validation_samples, key=lambda sample: len(sample.instances)).read_image()
    (output,) = trained_model.network([{"image": torch.tensor(image).permute(2, 0, 1)}])
    expected = output["instances"][output["instances"].scores > 0.5]
    lumps = Segmenter.load(finetuned_run, backend)(image, 0.5)
    assert len(lumps) > 1
    assert lumps.classes.tolist() == expected.pred_classes.tolist()
    assert lumps.scores == pytest.approx(expected.scores.numpy(), abs=0.01)


def test_per_class_ap_is_near_class_agnostic_ap(finetuned_run, validation_samples):
    report, _ = evaluate_segmenter(Segmenter.load(finetuned_run, "openvino"), validation_samples, CLASSES, 0.4)
    assert report["segm"]["AP50"] > 0.7 * report["segm_agnostic"]["AP50"] > 50


def test_stored_confusion_matrix_is_mostly_diagonal(trained_model):
    assert np.shape(trained_model.confusion) == (2, 2)
    assert np.trace(trained_model.confusion) > 0.7 * np.sum(trained_model.confusion)
