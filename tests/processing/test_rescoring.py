import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.processing import rescoring
from coal_d2.structures.surface import SurfaceMap

DECAY_ARGUMENTS = {"max_overlap_ratio": 0.6, "score_decay": 0.25}


def test_objectness_is_fused_as_a_geometric_mean():
    scores = rescoring.fuse_objectness(np.array([1.0, 0.9]), np.array([0.25, 0.4]))
    assert scores == pytest.approx([0.5, 0.6])


def test_mask_quality_scales_the_score_by_the_expected_iou():
    masks = np.ones((3, 4, 4), np.float32)
    masks[1] = 0.75
    masks[2, 2:] = 0.4  # 8 certain pixels, and an expected 3.2 that the binary mask misses
    assert rescoring.apply_mask_quality(np.full(3, 0.8), masks) == pytest.approx([0.8, 0.6, 0.8 * 8 / 11.2], abs=1e-5)


def test_marker_confidence_is_high_only_for_bimodal_probabilities():
    assert rescoring.compute_marker_confidence(np.array([0.0, 0.0, 1.0, 1.0])) == 1
    assert rescoring.compute_marker_confidence(np.full(4, 0.5)) == 0.5


def test_size_penalty_decreases_with_size():
    scores = rescoring.apply_size_penalty(np.full(2, 0.8), np.array([6.0, 54.0]), size_penalty=6)
    assert scores == pytest.approx([0.4, 0.72])


@pytest.mark.parametrize(
    ("load", "fines", "expected_score"),
    [(1.0, 0.0, 1.0), (0.72, 0.0, 0.81), (1.0, 0.28, 0.81), (0.0, 0.0, rescoring.MIN_SURFACE_FACTOR)],
)
def test_surface_penalty_applies_to_the_selected_instances(load, fines, expected_score):
    lumps = make_box_lumps([(0, 0, 50, 50), (50, 50, 100, 100)])
    surface_map = SurfaceMap(np.full((20, 20), load, np.float32), np.full((20, 20), fines, np.float32))
    rescored = rescoring.apply_surface_penalty(lumps, surface_map, np.array([0]), min_coarse_fraction=0.8)
    assert rescored.scores == pytest.approx([expected_score, 1.0], abs=1e-5)


def test_duplicate_decay_applies_above_the_overlap_ratio():
    boxes = [(0, 0, 50, 50), (43, 0, 53, 10), (45, 20, 55, 30)]  # 70% and 50% covered by the first
    lumps = make_box_lumps(boxes, scores=[0.9, 0.8, 0.8])
    assert rescoring.decay_duplicate_scores(lumps, **DECAY_ARGUMENTS).scores == pytest.approx([0.9, 0.2, 0.8])


def test_duplicate_decay_ranks_by_score():
    lumps = make_box_lumps([(10, 10, 20, 20), (0, 0, 50, 50)], scores=[0.8, 0.84])
    assert rescoring.decay_duplicate_scores(lumps, **DECAY_ARGUMENTS).scores == pytest.approx([0.2, 0.84])


def test_class_vote_decides_only_close_cases():
    logits = np.array([[0.1, 0.0], [2.0, 0.0]])
    assert rescoring.add_class_vote(logits, np.array([1, 1]), 0.3).argmax(axis=1).tolist() == [1, 0]


def test_class_confidence_is_the_square_root_of_the_top_probability():
    logits = np.log([[0.64, 0.36], [0.19, 0.81]])
    assert rescoring.apply_class_confidence(np.full(2, 0.5), logits) == pytest.approx([0.4, 0.45])
