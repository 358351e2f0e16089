import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as pycocotools_mask

from coal_d2.structures import rle
from coal_d2.structures.masks import crop_mask

MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))


def encode_full_mask(mask):
    return rle.encode(crop_mask(mask), mask.shape)


@given(MASKS)
def test_encode_matches_pycocotools(mask):
    expected = pycocotools_mask.encode(np.asfortranarray(mask.astype(np.uint8)))
    assert encode_full_mask(mask)["counts"] == expected["counts"].decode()


@given(MASKS)
def test_decode_inverts_encode(mask):
    crop = rle.decode(encode_full_mask(mask))
    decoded = np.zeros_like(mask)
    decoded[crop.window] = crop.mask
    np.testing.assert_array_equal(decoded, mask)


def test_polygon_rasterization_matches_pycocotools():
    for polygon in np.random.default_rng(0).uniform(-10, 70, (50, 12)).tolist():
        expected = pycocotools_mask.frPyObjects([polygon], 50, 60)[0]["counts"].decode()
        assert rle.from_polygons([polygon], (50, 60))["counts"] == expected


@given(arrays(bool, (2, 6, 7)))
def test_subtract_matches_boolean_difference(masks):
    mask, hole = masks
    assert rle.subtract(encode_full_mask(mask), encode_full_mask(hole)) == encode_full_mask(mask & ~hole)
