import numpy as np
import pytest

from coal_d2 import CoalError
from coal_d2.visualization.image_grids import make_image_grid, validate_grid_path, write_image_grid


@pytest.fixture
def grid():
    images = [(np.full((30, 40, 3), level, np.uint8), "caption") for level in (100, 150, 200)]
    return make_image_grid(images, 2)


def test_cells_are_filled_in_row_major_order(grid):
    assert grid.shape == (600, 800, 3)
    assert grid[100::300, 100::400, 0].tolist() == [[100, 150], [200, 32]]


def test_existing_grid_is_replaced_only_with_overwrite(grid, tmp_path):
    path = write_image_grid(grid, tmp_path / "grid.jpg")
    validate_grid_path(path, overwrite=True)
    with pytest.raises(CoalError, match="--overwrite"):
        validate_grid_path(path, overwrite=False)


def test_image_of_the_user_is_never_replaced(tmp_path):
    (tmp_path / "belt.jpg").write_bytes(b"image")
    with pytest.raises(CoalError, match="not written by"):
        validate_grid_path(tmp_path / "belt.jpg", overwrite=True)
