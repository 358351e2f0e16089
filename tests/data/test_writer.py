import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import decode_full_mask, make_sample
from hypothesis import given, strategies
from hypothesis.extra.numpy import arrays
from label_files import BOX_IMAGE, assert_has_two_boxes, build_voc_boxes, write_files

from coal_d2.data.dataset import Dataset
from coal_d2.data.reader import read_dataset
from coal_d2.data.writer import FORMATS, write_dataset
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.masks import crop_mask
from coal_d2.utils.errors import CoalError

MASK_SIZE = (9, 12)
NONEMPTY_MASKS = arrays(bool, MASK_SIZE).filter(np.any)


@pytest.mark.parametrize("label_format", FORMATS)
@given(
    masks=strategies.lists(NONEMPTY_MASKS, min_size=2, max_size=3, unique_by=np.ndarray.tobytes),
    class_name=strategies.sampled_from(["煤", "no", "007", "a: b"]),
)
def test_round_trip_preserves_classes_and_masks(label_format, masks, class_name):
    class_names = (class_name, "gangue")
    class_ids = [index % 2 for index in range(len(masks))]
    lumps = Lumps.from_crops(MASK_SIZE, [crop_mask(mask) for mask in masks], class_ids)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = write_files(Path(directory_name), {"a.png": np.zeros((*MASK_SIZE, 3), np.uint8)})
        original = Dataset("", class_names, {"val": [make_sample(lumps, directory / "a.png")]})
        write_dataset(original, directory / "output", label_format)
        restored = read_dataset(directory / "output")
    (sample,) = restored.splits["val"]
    actual_names = [restored.classes[annotation.class_id] for annotation in sample.annotations]
    assert actual_names == [class_names[class_id] for class_id in class_ids]
    np.testing.assert_array_equal([decode_full_mask(annotation) for annotation in sample.annotations], masks)


@pytest.mark.parametrize("label_format", FORMATS)
def test_round_trip_preserves_boxes(label_format, tmp_path):
    source = write_files(tmp_path / "input", {"images/a.png": BOX_IMAGE, "Annotations/a.xml": build_voc_boxes()})
    write_dataset(read_dataset(source), tmp_path / "output", label_format)
    assert_has_two_boxes(read_dataset(tmp_path / "output"))


def test_source_directory_is_rejected_as_output(belt_data):
    with pytest.raises(CoalError, match="being read"):
        write_dataset(read_dataset(belt_data), belt_data)
