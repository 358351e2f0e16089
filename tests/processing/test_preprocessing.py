import numpy as np

from coal_d2.processing.preprocessing import PAD_VALUE, Preprocessing


def test_preprocessing_resizes_enhances_and_masks_outside_roi():
    image = np.random.default_rng(0).integers(20, 40, (100, 200, 3), np.uint8)
    frame = Preprocessing(0.5, enhance=True, roi_polygon=[[0, 0], [100, 0], [100, 100], [0, 100]])(image)
    assert frame.shape == (50, 100, 1)
    assert (frame[:, 52:] == PAD_VALUE).all()
    assert frame[:, :48].mean() > 45
