import cv2
import numpy as np
import pytest
from label_files import get_only_sample, write_files

from coal_d2.data.reader import read_dataset


@pytest.mark.parametrize(
    ("last_polygon", "expected_box_count"),
    [
        pytest.param("0.1 0.5 0.2 0.5 0.2 0.9 0.1 0.9", 31, id="rectangle"),
        pytest.param("0.1 0.5 0.2 0.5 0.2 0.9", 0, id="triangle"),
    ],
)
def test_polygons_are_boxes_only_if_all_are_rectangles(last_polygon, expected_box_count, tmp_path):
    rows = [f"0 {x} 0.1 {x + 0.02} 0.1 {x + 0.02} 0.4 {x} 0.4" for x in np.arange(30) / 32]
    rows.append(f"0 {last_polygon}")
    write_files(tmp_path, {"images/a.png": np.zeros((50, 1000, 3), np.uint8), "labels/a.txt": "\n".join(rows)})
    annotations = get_only_sample(read_dataset(tmp_path, "coal")).annotations
    assert sum(annotation.is_box for annotation in annotations) == expected_box_count


def read_polygons(directory, polygons):
    rows = [" ".join(map(str, [0, *(polygon / (200, 100)).ravel().round(5)])) for polygon in polygons]
    write_files(directory, {"images/a.png": np.zeros((100, 200, 3), np.uint8), "labels/a.txt": "\n".join(rows)})
    return get_only_sample(read_dataset(directory, "coal")).annotations


ORIENTED_BOX = cv2.boxPoints(((100, 50), (60, 20), 30))


@pytest.mark.parametrize(
    "polygons",
    [
        pytest.param([ORIENTED_BOX], id="exact"),
        pytest.param([ORIENTED_BOX.round()], id="rounded"),
        pytest.param([ORIENTED_BOX * (1.5, 1)], id="stretched"),
        pytest.param([ORIENTED_BOX, np.maximum(ORIENTED_BOX - (80, 0), 0)], id="clipped"),
    ],
)
def test_yolo_oriented_boxes_are_boxes(polygons, tmp_path):
    assert [annotation.is_box for annotation in read_polygons(tmp_path, polygons)] == [True] * len(polygons)


def test_oriented_box_is_read_as_its_bounding_box(tmp_path):
    (annotation,) = read_polygons(tmp_path, [cv2.boxPoints(((100, 50), (20 * 2**0.5, 20 * 2**0.5), 45))])
    assert annotation.xywh == pytest.approx([80, 30, 40, 40], abs=0.01)


def test_irregular_quadrilateral_keeps_all_polygons(tmp_path):
    trapezoid = np.array([[10, 10], [50, 10], [40, 30], [20, 30]])
    assert [annotation.is_box for annotation in read_polygons(tmp_path, [ORIENTED_BOX, trapezoid])] == [False, False]
