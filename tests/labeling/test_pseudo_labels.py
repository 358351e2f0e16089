import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2 import Segmenter
from coal_d2.labeling.pseudo_labels import PseudoLabels, generate_pseudo_labels
from coal_d2.simulation.simulator import Simulation
from coal_d2.structures.masks import compute_mask_iou


class HalfRecallSegmenter:
    """Drops every second detection of the pretrained model."""

    def __init__(self):
        self.segmenter = Segmenter.load()
        self.spec = self.segmenter.spec

    def __call__(self, image, threshold=None):
        return self.segmenter(image, threshold)[::2]


def compute_matched_fraction(queries, references, min_iou):
    best_ious = [
        max((compute_mask_iou(query, reference) for reference in references.crops), default=0)
        for query in queries.crops
    ]
    return np.mean(np.array(best_ious) > min_iou)


@pytest.fixture(scope="module")
def results(teacher):
    """The true lumps, the detections and the pseudo-labels of one image."""
    image, truth = Simulation("layer", 256, 192, size_mm=45, seed=5).render_image(2)
    segmenter = HalfRecallSegmenter()
    return truth.lumps, segmenter(image), generate_pseudo_labels(image, segmenter, teacher).lumps


def test_point_prompts_recover_missed_lumps(results):
    true_lumps, detections, pseudo_labels = results
    assert compute_matched_fraction(true_lumps, detections, min_iou=0.8) < 0.7
    assert compute_matched_fraction(true_lumps, pseudo_labels, min_iou=0.8) > 0.7


def test_empty_belt_is_not_labeled(results):
    true_lumps, _, pseudo_labels = results
    assert compute_matched_fraction(pseudo_labels, true_lumps, min_iou=0.5) > 0.85


def test_confidence_is_area_weighted_and_counts_ignore_masks_as_zero():
    lumps = make_box_lumps([(0, 0, 10, 10)], scores=[0.8])
    ignore_masks = make_box_lumps([(20, 0, 50, 10)]).crops
    assert PseudoLabels(lumps, ignore_masks).confidence == pytest.approx(0.2)
