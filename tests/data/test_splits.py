import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_box_lumps, make_sample

from coal_d2.data.dataset import UNSPLIT, Dataset
from coal_d2.data.splits import ensure_validation_split, group_related_samples, select_split, split_samples
from coal_d2.io.images import write_image

IMAGE_SIZE = (40, 50)
RATIOS = {"train": 80, "val": 20}


def write_noise_samples(directory, stems, class_id=0):
    rng = np.random.default_rng(class_id)
    template = make_sample(make_box_lumps([(0, 0, 5, 5)], [class_id], size=IMAGE_SIZE))
    samples = [replace(template, path=directory / f"{stem}.png") for stem in stems]
    for sample in samples:
        write_image(sample.path, rng.integers(0, 255, (*IMAGE_SIZE, 3), np.uint8))
    return samples


def write_crops(directory, pattern):
    stems = [pattern.format(10 * source**2, crop) for source in range(1, 11) for crop in range(4)]
    return write_noise_samples(directory, stems)


def get_source_names(samples):
    return {sample.path.stem.split("_")[0] for sample in samples}


@pytest.mark.parametrize("pattern", ["photo{}_{}", "p{}_crop{}", "p{}_jpg.rf.ab{}", "p{}_x{}_y0"])
def test_crops_of_one_image_share_a_split(pattern, tmp_path):
    splits = split_samples(write_crops(tmp_path, pattern), RATIOS, seed=1)
    assert get_source_names(splits["train"]).isdisjoint(get_source_names(splits["val"]))
    assert len(get_source_names(splits["val"])) == 2


def test_splits_do_not_depend_on_the_sample_order(tmp_path):
    samples = write_crops(tmp_path, "photo{}_{}")
    assert split_samples(samples, RATIOS, seed=1) == split_samples(samples[::-1], RATIOS, seed=1)


def test_frames_are_split_in_contiguous_segments(tmp_path):
    samples = write_noise_samples(tmp_path, [f"cam1_{index:04d}" for index in range(100)])
    frame_numbers = [int(sample.path.stem[-4:]) for sample in split_samples(samples, RATIOS)["val"]]
    assert len(frame_numbers) == 20
    assert np.count_nonzero(np.diff(frame_numbers) > 1) <= 1


def test_duplicate_images_share_a_group(tmp_path):
    samples = write_noise_samples(tmp_path, ["a", "b", "c"])
    shutil.copy(samples[0].path, samples[2].path)
    assert group_related_samples(samples) == [[0, 2], [1]]


@pytest.mark.parametrize("seed", range(8))
def test_single_class_runs_contribute_to_every_split(seed, tmp_path):
    samples = []
    for class_id, name in enumerate(["coal", "gangue"]):
        samples += write_noise_samples(tmp_path, [f"{name}_{index:06}" for index in range(20)], class_id)
    for split in split_samples(samples, {"train": 6, "val": 1}, seed).values():
        assert {sample.instances[0].class_id for sample in split} == {0, 1}


def test_explicit_val_split_is_the_one_that_training_holds_out(tmp_path):
    dataset = Dataset("data", ("coal",), {UNSPLIT: write_noise_samples(tmp_path, "abcdefghijklmn")})
    _, samples = select_split(dataset, "val")
    assert len(samples) == 2
    assert samples == ensure_validation_split(dataset).splits["val"]
