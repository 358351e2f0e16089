import cv2
import numpy as np
import pytest

from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.watershed import IGNORED_LABEL, build_semantic_targets, extract_instances


@pytest.fixture
def id_map():
    """Two touching instances, and an ignored region."""
    ids = np.zeros((40, 60), np.uint16)
    ids[10:30, 10:30] = 1
    ids[10:30, 30:50] = 2
    ids[34:, :10] = 9
    return ids


def test_semantic_labels_map_ids_to_classes(id_map):
    labels, _ = build_semantic_targets(id_map, [1, 0], 2, PostprocessConfig())
    assert labels[[20, 20, 0, 37], [20, 40, 0, 5]].tolist() == [1, 0, 2, IGNORED_LABEL]


def test_markers_of_touching_instances_are_disjoint(id_map):
    _, markers = build_semantic_targets(id_map, [1, 0], 2, PostprocessConfig())
    component_count, _ = cv2.connectedComponents((markers == 1).view(np.uint8))
    assert component_count == 3  # including the background


def test_markers_are_ignored_at_ignored_ids(id_map):
    _, markers = build_semantic_targets(id_map, [1, 0], 2, PostprocessConfig())
    assert np.array_equal(markers == IGNORED_LABEL, id_map == 9)


@pytest.mark.parametrize("scale", [1, 3])
def test_watershed_separates_touching_instances(scale):
    probabilities = np.zeros((4, 40, 60), np.float32)
    probabilities[0, 10:30, 10:30] = 1
    probabilities[1, 10:30, 30:50] = 1
    probabilities[2] = 1 - probabilities[0] - probabilities[1]
    probabilities[3, 13:27, 13:27] = 1
    probabilities[3, 13:27, 33:47] = 1
    lumps = extract_instances(probabilities, (40 * scale, 60 * scale), (), PostprocessConfig())
    assert lumps.classes.tolist() == [0, 1]
    assert np.array_equal(lumps.boxes, np.array([[10, 10, 30, 30], [30, 10, 50, 30]]) * scale)
    assert lumps.class_map[20 * scale, np.array([5, 20, 40]) * scale].tolist() == [2, 0, 1]
