import numpy as np
import pytest
from helpers import CLASSES, make_box_lumps, make_sample

from coal_d2.data.formats.coco import to_coco_results
from coal_d2.io.images import write_image
from coal_d2.visualization import mistakes

BOXES = [(0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 60, 20)]


@pytest.fixture
def sample(tmp_path):
    write_image(tmp_path / "belt.png", np.zeros((100, 100, 3), np.uint8))
    return make_sample(make_box_lumps(BOXES, [0, 0, 1]), tmp_path / "belt.png")


def test_mistake_types_are_interleaved_by_severity(sample, monkeypatch):
    monkeypatch.setattr(mistakes, "make_image_grid", lambda cells, columns: [caption for _, caption in cells])
    predictions = make_box_lumps([BOXES[0], BOXES[1], (80, 80, 90, 90)], [1, 0, 0], [0.9, 0.1, 0.8])
    assert mistakes.draw_mistakes([sample], CLASSES, to_coco_results(predictions, 1), 0.5) == [
        "belt.png: coal, called gangue 0.90",
        "belt.png: no lump, called coal 0.80",
        "belt.png: gangue, missed",
        "belt.png: coal, missed",
    ]


def test_perfect_predictions_produce_no_image(sample):
    assert mistakes.draw_mistakes([sample], CLASSES, to_coco_results(sample.to_lumps(), 1), 0.5) is None


def test_missing_image_files_are_skipped(sample):
    sample.path.unlink()
    assert mistakes.draw_mistakes([sample], CLASSES, [], 0.5) is None
