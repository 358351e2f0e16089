import shutil

import numpy as np
import pytest

from coal_d2.io.copies import LABEL_IMAGES_KEY
from coal_d2.io.images import write_image
from coal_d2.io.inputs import find_inputs
from coal_d2.io.output import MANIFEST_FILE, OutputDirectory


def write_gray_image(path, gray_level):
    write_image(path, np.full((32, 32, 3), gray_level, np.uint8))


def write_output_image(directory, manifest_key, name, gray_level):
    with OutputDirectory(directory, manifest_key).stage() as staging_directory:
        write_gray_image(staging_directory / name, gray_level)


def list_input_paths(root, *entries):
    inputs = find_inputs([root / entry for entry in entries])
    return [source.path.relative_to(root).as_posix() for source in inputs.images]


@pytest.mark.parametrize("entry", [".", "**/*.png"])
@pytest.mark.parametrize(
    ("manifest_key", "name"), [(LABEL_IMAGES_KEY, "a.png"), ("predict", "a.png"), ("data", "images/train/a.png")]
)
def test_generated_image_below_other_inputs_is_skipped(manifest_key, name, entry, tmp_path):
    write_gray_image(tmp_path / "a.png", 50)
    write_output_image(tmp_path / "output", manifest_key, name, 60)
    assert list_input_paths(tmp_path, entry) == ["a.png"]


@pytest.mark.parametrize("entry", [".", "output", "output/*.png"])
def test_generated_image_without_other_inputs_is_used(entry, tmp_path):
    write_output_image(tmp_path / "output", LABEL_IMAGES_KEY, "a.png", 50)
    assert list_input_paths(tmp_path, entry) == ["output/a.png"]


def test_identical_copy_in_another_entry_is_skipped(tmp_path):
    write_gray_image(tmp_path / "photos/a.png", 50)
    write_output_image(tmp_path / "output", "predict", "a.png", 50)
    assert list_input_paths(tmp_path, "output", "photos") == ["photos/a.png"]


def test_unrecorded_image_in_a_label_directory_is_skipped_only_if_identical(tmp_path):
    write_gray_image(tmp_path / "a.png", 50)
    with OutputDirectory(tmp_path / "output", "label").stage() as staging_directory:
        (staging_directory / "review.csv").touch()
    shutil.copy(tmp_path / "a.png", tmp_path / "output")
    write_gray_image(tmp_path / "output/b.png", 60)
    assert list_input_paths(tmp_path, ".") == ["a.png", "output/b.png"]


def test_damaged_manifest_does_not_prevent_reading(tmp_path):
    write_gray_image(tmp_path / "photos/a.png", 50)
    (tmp_path / MANIFEST_FILE).write_text("{")
    assert list_input_paths(tmp_path, "photos") == ["photos/a.png"]
