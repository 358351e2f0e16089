import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks

from coal_d2.processing.model_spec import PostprocessConfig
from coal_d2.processing.preprocessing import PAD_VALUE
from coal_d2.training.targets import build_instance_input, build_semantic_input
from coal_d2.training.transforms.sample import UNLABELED_ID, VOID_ID, SegmentationSample


def test_mask_targets_match_detectron2_bitmasks():
    id_map = np.zeros((200, 200), np.uint16)
    id_map[40:120, 30:150] = 1
    id_map[100:180, 90:170] = 2
    sample = SegmentationSample(np.zeros((100, 100, 3), np.uint8), id_map, np.array([0, 1]))
    instances = build_instance_input(sample, id_map_scale=2)["instances"]
    assert instances.gt_boxes.tensor.tolist() == [[15, 20, 75, 60], [45, 50, 85, 90]]

    proposals = instances.gt_boxes.tensor + torch.tensor([-4.3, 2.1, 3.3, 5.2])
    expected = BitMasks(np.stack([id_map == 1, id_map == 2])).crop_and_resize(proposals * 2, 28)
    assert (instances.gt_masks.crop_and_resize(proposals, 28) != expected).float().mean() < 0.005


@pytest.mark.parametrize(("supports_ignore_mask", "unlabeled_value"), [(True, 7), (False, PAD_VALUE)])
def test_unlabeled_region_is_erased_unless_model_can_ignore_it(supports_ignore_mask, unlabeled_value):
    id_map = np.array([[0, UNLABELED_ID, VOID_ID]] * 8, np.uint16)
    sample = SegmentationSample(np.full((8, 3, 3), 7, np.uint8), id_map, np.zeros(0, np.int64))
    model_input = build_instance_input(sample, id_map_scale=1, supports_ignore_mask=supports_ignore_mask)
    assert model_input["image"][0, 0].tolist() == [7, unlabeled_value, PAD_VALUE]
    assert model_input["ignore_mask"][0].tolist() == [False, True, False]


def test_markers_of_touching_instances_are_separate():
    id_map = np.zeros((40, 60), np.uint16)
    id_map[5:35, 5:30] = 1
    id_map[5:35, 30:55] = 2
    id_map[:, 58:] = VOID_ID
    sample = SegmentationSample(np.zeros((40, 60, 3), np.uint8), id_map, np.array([1, 0]))
    model_input = build_semantic_input(sample, 2, PostprocessConfig())
    assert model_input["sem_seg"][20, [0, 10, 40, 59]].tolist() == [2, 1, 0, 255]
    assert model_input["markers"][20, [17, 28, 31, 42]].tolist() == [1, 0, 0, 1]
