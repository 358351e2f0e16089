import numpy as np
import pytest
from helpers import make_box_lumps

from coal_d2.data.reader import read_dataset
from coal_d2.io.images import write_image
from coal_d2.io.inputs import ImageSource, find_inputs
from coal_d2.labeling.frame_selection import FrameReference
from coal_d2.labeling.labelme_directory import label_frame
from coal_d2.labeling.pseudo_labels import PseudoLabels


def generate_two_lumps(image):
    return PseudoLabels(make_box_lumps([(5, 5, 30, 30), (50, 50, 80, 90)], [0, 1], [0.75, 0.75]), [])


def raise_if_called(image):
    pytest.fail("labels were generated for a frame that has a label file")


def write_source_image(path, gray_level):
    write_image(path, np.full((100, 100, 3), gray_level, np.uint8))
    return FrameReference(ImageSource(path))


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "labels").mkdir()
    return tmp_path / "labels"


@pytest.fixture
def frame(tmp_path):
    return write_source_image(tmp_path / "monday/belt.jpg", 50)


@pytest.mark.parametrize(("class_name", "expected"), [(None, {"coal": 1, "gangue": 1}), ("shale", {"shale": 2})])
def test_class_name_overrides_the_predicted_classes(class_name, expected, frame, output_directory):
    label_frame(frame, frame.source.read(), output_directory, generate_two_lumps, class_name)
    assert read_dataset(output_directory).count_instances() == expected


def test_corrected_label_file_is_preserved(frame, output_directory):
    first = label_frame(frame, frame.source.read(), output_directory, generate_two_lumps, "coal")
    corrected_text = first.label_path.read_text().replace('"coal"', '"shale"', 1)
    first.label_path.write_text(corrected_text)
    second = label_frame(frame, frame.source.read(), output_directory, raise_if_called, "coal")
    assert first.is_new
    assert not second.is_new
    assert second.confidence == 0.75
    assert first.label_path.read_text() == corrected_text


def test_different_images_with_the_same_name_are_both_labeled(frame, output_directory, tmp_path):
    other_frame = write_source_image(tmp_path / "tuesday/belt.jpg", 150)
    label_frame(frame, frame.source.read(), output_directory, generate_two_lumps, "coal")
    label_frame(other_frame, other_frame.source.read(), output_directory, generate_two_lumps, "gangue")
    dataset = read_dataset(output_directory)
    assert dataset.count_instances() == {"coal": 2, "gangue": 2}
    assert dataset.problems == []


def test_saved_video_frame_is_not_an_input_beside_its_video(frame, output_directory, tmp_path):
    label_frame(FrameReference(tmp_path / "belt.mp4", 0), frame.source.read(), output_directory, generate_two_lumps)
    assert find_inputs([tmp_path]).images == [frame.source]


def test_image_labeled_in_its_own_directory_remains_an_input(frame, tmp_path):
    other_frame = write_source_image(tmp_path / "tuesday/belt.jpg", 150)
    label_frame(frame, frame.source.read(), frame.source.path.parent, generate_two_lumps)
    assert find_inputs([tmp_path]).images == [frame.source, other_frame.source]
