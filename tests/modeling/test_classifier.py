import cv2
import numpy as np
import torch

from coal_d2.checkpoint.model_file import TrainedModel
from coal_d2.processing.classifier_patches import extract_classifier_patches
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import paint_masks


def test_logits_are_independent_of_background(finetuned_run):
    image, ground_truth = Simulation("mixed", 256, 192, size_mm=45).render_image(0)
    crops = ground_truth.lumps.crops
    foreground = paint_masks(np.zeros(image.shape[:2], np.uint8), crops, [1] * len(crops))
    foreground = cv2.dilate(foreground, np.ones((5, 5)))
    white_background_image = np.where(foreground[..., None], image, np.uint8(255))

    classifier = TrainedModel.load(finetuned_run / "model.safetensors").network.classifier
    expected = classifier(torch.from_numpy(extract_classifier_patches(image, crops)))
    actual = classifier(torch.from_numpy(extract_classifier_patches(white_background_image, crops)))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
