import numpy as np
import pytest
import torch
from model_helpers import load_config, write_color_coded_sample

from coal_d2.structures.surface import COARSE, FINES
from coal_d2.training.dataset_mapper import CoalDatasetMapper

NO_PHOTOMETRIC_AUGMENTATION = [
    *["INPUT.AUGMENT.LIGHT", 0.0, "INPUT.AUGMENT.COLOUR", 0.0, "INPUT.AUGMENT.DUST", 0.0],
    *["INPUT.AUGMENT.BLUR", 0.0, "INPUT.AUGMENT.NOISE", 0.0],
]


@pytest.fixture
def sample(tmp_path):
    return write_color_coded_sample(tmp_path)


def map_repeatedly(cfg, sample, input_count):
    mapper = CoalDatasetMapper(cfg, [sample])
    rng = np.random.default_rng(0)
    return [mapper(0, rng) for _ in range(input_count)]


def count_mislabeled_pixels(model_input, class_id):
    instances = model_input["instances"]
    masks = instances.gt_masks[instances.gt_classes == class_id]
    coverage = np.isin(masks.id_map, masks.ids).reshape(model_input["height"], 2, -1, 2).mean((1, 3))
    class_channel = model_input["image"][class_id].numpy()
    is_mislabeled = ((coverage == 1) & (class_channel < 100)) | ((coverage == 0) & (class_channel > 200))
    # A fragment along the border is not an instance.
    return is_mislabeled[3:-3, 3:-3].sum()


@pytest.mark.parametrize("patch_size", [0, 128])
def test_masks_stay_aligned_under_rotation_zoom_and_copy_paste(sample, patch_size):
    overrides = ["INPUT.SCALE", 0.7, "INPUT.PATCH_SIZE", patch_size, *NO_PHOTOMETRIC_AUGMENTATION]
    model_inputs = map_repeatedly(load_config("mfccm_mask_rcnn_rt.yaml", *overrides), sample, 40)
    assert max(len(model_input["instances"]) for model_input in model_inputs) > len(sample.instances)
    for model_input in model_inputs:
        assert count_mislabeled_pixels(model_input, class_id=0) < 30
        assert count_mislabeled_pixels(model_input, class_id=1) < 30


@pytest.mark.parametrize(("flip", "flipped_dims"), [("none", []), ("horizontal", [2]), ("vertical", [1])])
def test_random_flip_key_selects_flip_axis(sample, flip, flipped_dims):
    overrides = ["INPUT.RANDOM_FLIP", flip, "INPUT.MIN_SIZE_TRAIN", [200], "INPUT.MIN_SIZE_TEST", 200]
    model_inputs = map_repeatedly(load_config("paper/ablation_d.yaml", *overrides), sample, 12)
    image = torch.from_numpy(sample.read_image()).permute(2, 0, 1)
    expected = {image.numpy().tobytes(), image.flip(flipped_dims).numpy().tobytes()}
    assert {model_input["image"].numpy().tobytes() for model_input in model_inputs} == expected


@pytest.fixture(scope="module")
def rehearsal_inputs(tmp_path_factory):
    overrides = ["INPUT.SCALE", 1.0, "MODEL.GROUND.ENABLED", True, "INPUT.AUGMENT.FINES", 1.0]
    sample = write_color_coded_sample(tmp_path_factory.mktemp("rehearsal"))
    return map_repeatedly(load_config("mfccm_mask_rcnn_rt.yaml", *overrides), sample, 5)


def test_rehearsal_inputs_have_fines_and_no_instances(rehearsal_inputs):
    assert [len(model_input["instances"]) for model_input in rehearsal_inputs] == [0] * 5
    assert sum((model_input["surface"] == FINES).float().mean() for model_input in rehearsal_inputs) > 0.5


def test_rehearsal_ignore_mask_covers_coarse_material(rehearsal_inputs):
    coverages = []
    for model_input in rehearsal_inputs:
        is_coarse = model_input["surface"] == COARSE
        if is_coarse.any():
            coverages.append(model_input["ignore_mask"][::4, ::4][is_coarse].float().mean())
    assert len(coverages) >= 2
    assert min(coverages) > 0.9
