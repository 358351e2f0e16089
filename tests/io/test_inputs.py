import os

import numpy as np
import pytest
from PIL import Image

from coal_d2.io.images import write_image
from coal_d2.io.inputs import find_inputs
from coal_d2.io.video import VideoWriter
from coal_d2.utils.errors import CoalError

IMAGE = np.full((32, 32, 3), 50, np.uint8)


def list_file_names(inputs):
    return [source.file_name.name for source in inputs.images] + [path.name for path in inputs.videos]


def write_video(path, mark_as_visualization=False):
    with VideoWriter(path, 25, mark_as_visualization) as writer:
        writer.write(IMAGE, 0)


@pytest.mark.parametrize(("pattern", "expected"), [(".", ["f2.PNG", "f10.png"]), ("f1*", ["f10.png"])])
def test_directories_and_globs_expand_in_natural_order(pattern, expected, tmp_path):
    for name in ("f10.png", "f2.PNG", "._f2.png"):
        write_image(tmp_path / name, IMAGE)
    assert list_file_names(find_inputs([tmp_path / pattern])) == expected


def test_linked_files_are_deduplicated(tmp_path):
    original_path = tmp_path / "monday/a.png"
    write_image(original_path, IMAGE)
    (tmp_path / "latest").symlink_to("monday")
    (tmp_path / "monday/up").symlink_to("..")
    os.link(original_path, tmp_path / "monday/hard.png")
    inputs = find_inputs([tmp_path, original_path])
    assert [source.path for source in inputs.images] == [original_path]
    (warning,) = inputs.warnings
    assert "hard.png" in warning
    assert "latest/a.png" in warning


def test_visualizations_are_skipped_unless_named_explicitly(tmp_path):
    write_image(tmp_path / "a.png", IMAGE)
    write_image(tmp_path / "overlay.jpg", IMAGE, mark_as_visualization=True)
    write_video(tmp_path / "annotated.mp4", mark_as_visualization=True)
    inputs = find_inputs([tmp_path])
    assert list_file_names(inputs) == ["a.png"]
    (warning,) = inputs.warnings
    assert "overlay.jpg" in warning
    assert "annotated.mp4" in warning
    explicit_inputs = find_inputs([tmp_path / "overlay.jpg", tmp_path / "annotated.mp4"])
    assert list_file_names(explicit_inputs) == ["overlay.jpg", "annotated.mp4"]


def test_unknown_suffix_is_classified_by_content(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "no_suffix", "JPEG")
    write_video(tmp_path / "clip.mp4")
    (tmp_path / "clip.mp4").rename(tmp_path / "clip.dav")
    (tmp_path / "notes.nfo").write_text("words " * 400)
    inputs = find_inputs([tmp_path])
    assert [source.path.name for source in inputs.images] == ["no_suffix"]
    assert inputs.videos == [tmp_path / "clip.dav"]
    assert "notes.nfo" in inputs.warnings[0]
    assert not inputs.failures


def test_unsupported_image_and_broken_link_are_failures(tmp_path):
    (tmp_path / "broken.png").symlink_to("nowhere")
    (tmp_path / "phone.heic").touch()
    format_failure, link_failure = find_inputs([tmp_path]).failures
    assert "phone.heic" in format_failure
    assert "broken.png" in link_failure


def test_tiff_pages_are_separate_images(tmp_path):
    pages = [Image.fromarray(IMAGE + offset) for offset in (0, 10, 20)]
    pages[0].save(tmp_path / "stack.tif", save_all=True, append_images=pages[1:])
    assert [source.read().mean() for source in find_inputs([tmp_path]).images] == [50, 60, 70]


def test_directory_without_media_is_rejected(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(CoalError, match="no images or videos"):
        find_inputs([tmp_path])
