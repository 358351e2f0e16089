import cv2
import numpy as np
import pytest

from coal_d2.data.formats.yolo_pose import is_pose_dataset


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8])
@pytest.mark.parametrize("radius", [20, 100, 250])
def test_polygons_of_equal_length_are_not_poses(vertex_count, radius):
    generator = np.random.default_rng(0)
    rows = []
    for center in generator.integers(radius, 1000 - radius, (20, 2)).tolist():
        angle = int(generator.integers(360))
        vertices = cv2.ellipse2Poly(center, (radius, radius // 2), angle, 0, 360, 360 // vertex_count)[:vertex_count]
        rows.append((vertices / 1000).ravel().tolist())
    assert not is_pose_dataset(rows)


def test_rows_of_different_lengths_are_not_poses():
    row = [0.7, 0.7, 0.1, 0.1, 0.71, 0.72]
    assert is_pose_dataset([row, row])
    assert not is_pose_dataset([row, [*row, 0.69, 0.7]])
