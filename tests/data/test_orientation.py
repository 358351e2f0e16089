import cv2
import numpy as np
import pytest
from helpers import decode_full_mask
from label_files import (
    IMAGE_SIZE,
    LUMP_IMAGE,
    POLYGONS,
    assert_has_six_lumps,
    build_lump_coco,
    get_only_sample,
    write_files,
)
from PIL import ExifTags, Image

from coal_d2.data.reader import read_dataset
from coal_d2.data.segmentation import box_to_polygon
from coal_d2.io.images import apply_orientation


def save_jpeg(path, stored_image, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored_image).save(path, exif=exif, **options)


@pytest.mark.parametrize("is_labeled_upright", [True, False])
@pytest.mark.parametrize("stored_size", [(120, 120), (90, 140)])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_mask_is_aligned_with_the_upright_image(orientation, stored_size, is_labeled_upright, tmp_path):
    stored_image = np.full(stored_size, 30, np.uint8)
    stored_image[8:30, 45:85] = 200
    save_jpeg(tmp_path / "a.jpg", stored_image, orientation, quality=95)
    labeled_image = apply_orientation(stored_image, orientation) if is_labeled_upright else stored_image
    polygon = box_to_polygon(cv2.boundingRect(np.uint8(labeled_image > 100)))
    write_files(tmp_path, {"labels.json": build_lump_coco([[polygon]], "a.jpg", labeled_image.shape)})
    sample = get_only_sample(read_dataset(tmp_path))
    np.testing.assert_array_equal(decode_full_mask(sample.annotations[0]), sample.read_image()[..., 0] > 100)


@pytest.mark.parametrize("info", [{"contributor": "Label Studio"}, {}])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(6, 1), (8, -1)])
def test_upright_polygons_scaled_by_the_stored_size(orientation, rotation_count, info, tmp_path):
    save_jpeg(tmp_path / "a.jpg", np.rot90(LUMP_IMAGE, rotation_count), orientation)
    height, width = IMAGE_SIZE
    segmentations = [[(polygon * (height / width, width / height)).ravel().tolist()] for polygon in POLYGONS]
    coco = build_lump_coco(segmentations, "a.jpg", (width, height)) | {"info": info}
    assert_has_six_lumps(read_dataset(write_files(tmp_path, {"result.json": coco})))
