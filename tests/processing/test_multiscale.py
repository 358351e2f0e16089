import numpy as np
import pytest

from coal_d2.processing.backend import Detections
from coal_d2.processing.model_spec import ModelSpec, PostprocessConfig
from coal_d2.processing.multiscale import predict_multiscale
from coal_d2.processing.preprocessing import Preprocessing

IMAGE = np.zeros((300, 300, 3), np.uint8)


class FakeBackend:
    """Returns fixed boxes for each frame height, with a score of 0.8, and records the heights."""

    def __init__(self, boxes_by_height):
        self.boxes_by_height = boxes_by_height
        self.heights = []

    def detect(self, frame, size, detection_filter, config):
        self.heights.append(size[0])
        boxes = np.array(self.boxes_by_height.get(size[0], []), np.float32).reshape(-1, 4)
        masks = np.ones((len(boxes), 28, 28), np.float32)
        return Detections(boxes, np.zeros(len(boxes), int), np.full(len(boxes), 0.8), masks)


def predict_lumps(backend, **config_fields):
    config = PostprocessConfig(min_multiscale_size=100, large_instance_size=90, **config_fields)
    spec = ModelSpec(("lump",), False, Preprocessing(), 1, postprocess_config=config)
    return predict_multiscale(backend, spec, IMAGE, 0.1, None).lumps


def test_passes_continue_until_the_frame_is_below_the_minimum_size():
    backend = FakeBackend({})
    predict_lumps(backend)
    assert backend.heights == [300, 100, 33]


def test_coarse_pass_contributes_only_large_instances_in_image_coordinates():
    lumps = predict_lumps(FakeBackend({100: [(10, 10, 60, 60), (70, 70, 90, 90)]}))
    assert lumps.boxes.tolist() == [[30, 30, 180, 180]]


def test_coarse_pass_drops_a_frame_spanning_instance():
    assert len(predict_lumps(FakeBackend({100: [(0, 20, 100, 60)]}))) == 0


def test_coarse_pass_skips_a_box_of_the_finer_pass():
    assert len(predict_lumps(FakeBackend({300: [(30, 30, 180, 180)], 100: [(10, 10, 60, 60)]}))) == 1


def test_enabled_postprocessing_applies_size_penalty_and_duplicate_decay():
    lumps = predict_lumps(FakeBackend({300: [(0, 0, 54, 54), (0, 0, 24, 24)]}), size_penalty=6)
    assert lumps.scores == pytest.approx([0.72, 0.16])


def test_disabled_postprocessing_runs_one_pass_without_rescoring():
    backend = FakeBackend({300: [(0, 0, 54, 54), (0, 0, 24, 24)]})
    lumps = predict_lumps(backend, size_penalty=6, enabled=False)
    assert backend.heights == [300]
    assert lumps.scores == pytest.approx([0.8, 0.8])
