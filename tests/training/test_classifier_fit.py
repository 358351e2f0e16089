import cv2
import numpy as np
import torch
from helpers import make_sample
from model_helpers import load_config

from coal_d2.io.images import write_image
from coal_d2.processing.classifier_patches import extract_classifier_patches
from coal_d2.simulation.simulator import Simulation
from coal_d2.training.classifier_fit import fit_classifier


def render_single_class_images(preset, gain, seed):
    """Return four (image, lumps) pairs, with the brightness multiplied by `gain`."""
    pairs = []
    for index in range(4):
        image, ground_truth = Simulation(preset, 320, 240, size_mm=60, seed=seed).render_image(index)
        pairs.append((cv2.convertScaleAbs(image, alpha=gain), ground_truth.lumps))
    return pairs


def test_single_class_images_do_not_confound_class_with_illumination(tmp_path):
    training_pairs = render_single_class_images("coal", 0.6, 1) + render_single_class_images("gangue", 1.3, 2)
    samples = []
    for index, (image, lumps) in enumerate(training_pairs):
        write_image(tmp_path / f"{index}.png", image)
        samples.append(make_sample(lumps, tmp_path / f"{index}.png"))
    classifier = fit_classifier(load_config("mfccm_mask_rcnn_rt.yaml", "INPUT.SCALE", 1.0), samples, 2)

    # The gains are swapped.
    test_pairs = render_single_class_images("coal", 1.3, 3) + render_single_class_images("gangue", 0.6, 4)
    is_correct = []
    for image, lumps in test_pairs:
        logits = classifier(torch.from_numpy(extract_classifier_patches(image, lumps.crops)))
        is_correct.extend(logits.argmax(1).numpy() == lumps.classes)
    assert len(is_correct) > 15
    assert np.mean(is_correct) > 0.75
