import cv2
import numpy as np
import pytest
from label_files import INSTANCE_IDS, LUMP_IMAGE, assert_has_six_lumps, get_only_sample, write_files
from PIL import Image

from coal_d2.data.reader import read_dataset
from coal_d2.utils.errors import CoalError

BINARY = np.uint8(INSTANCE_IDS > 0) * 255
BINARY_16_BIT = BINARY.astype(np.uint16) * 257
CLASS_IDS = np.uint8([0, 1, 1, 1, 1, 2, 2])[INSTANCE_IDS]
PALETTE = [(255, 255, 255), (0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)]


def make_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(palette).tobytes())
    return image


def make_blocks(first_value, second_value, dtype=np.uint8):
    """Return blocks of 100 and 20 pixels with `first_value`, and one of 50 that touches the larger."""
    values = np.zeros(INSTANCE_IDS.shape, dtype)
    values[5:15, 5:15] = first_value
    values[25:30, 5:9] = first_value
    values[5:15, 15:20] = second_value
    return values


def compress_as_jpeg(image):
    _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])
    return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)


def write_masks(directory, *masks, mask_directory="masks"):
    (directory / mask_directory).mkdir()
    for index, mask in enumerate(masks):
        write_files(directory, {f"images/{index}.jpg": LUMP_IMAGE})
        suffix = "tif" if mask.mode == "I" else "png"
        mask.save(directory / mask_directory / f"{index}.{suffix}")
    return directory


SINGLE_CLASS_MASKS = {
    "16-bit, 65535": Image.fromarray(BINARY_16_BIT),
    "16-bit, 255": Image.fromarray(BINARY.astype(np.uint16)),
    "16-bit, blurred": Image.fromarray(cv2.GaussianBlur(BINARY_16_BIT, (0, 0), 1.5)),
    "blurred": Image.fromarray(cv2.GaussianBlur(BINARY, (0, 0), 2)),
    "JPEG artifacts": Image.fromarray(compress_as_jpeg(BINARY)),
    "instance ids": Image.fromarray(INSTANCE_IDS),
    "instance ids with a palette": make_palette_image(INSTANCE_IDS, PALETTE),
    "ImageJ's inverted palette": make_palette_image(BINARY, [(255 - level,) * 3 for level in range(256)]),
    "RGB converted to a palette": make_palette_image(np.uint8(INSTANCE_IDS == 0), PALETTE[:2]),
    "black on transparent": Image.fromarray(np.dstack([0 * LUMP_IMAGE, cv2.GaussianBlur(BINARY, (0, 0), 1)])),
}


@pytest.fixture
def palette_and_rgb_masks(tmp_path):
    mask = make_palette_image(make_blocks(1, 2), [(0, 0, 0), (128, 0, 0), (0, 128, 0)])
    return write_masks(tmp_path, mask, mask.convert("RGB"))


@pytest.mark.parametrize("encoding", SINGLE_CLASS_MASKS)
def test_single_class_encodings(encoding, tmp_path):
    assert_has_six_lumps(read_dataset(write_masks(tmp_path, SINGLE_CLASS_MASKS[encoding])), {"lump": 6})


@pytest.mark.parametrize(
    ("values", "expected_areas"),
    [
        (make_blocks(255, 255), [20, 150]),
        (make_blocks(1, 1) > 0, [20, 150]),
        (make_blocks(300, 7, np.uint16), [50, 120]),
        (make_blocks(70_000, 7, np.int32), [50, 120]),
    ],
)
def test_binary_masks_split_by_component_and_id_maps_by_value(values, expected_areas, tmp_path):
    dataset = read_dataset(write_masks(tmp_path, Image.fromarray(values)), "coal")
    assert dataset.classes == ("coal",)
    assert sorted(annotation.area for annotation in get_only_sample(dataset).instances) == expected_areas


@pytest.mark.parametrize("classes", ["coal=128,0,0 gangue=#008000", "coal=1,gangue=2", "coal,gangue"])
def test_class_names_apply_to_palette_and_rgb_masks(classes, palette_and_rgb_masks):
    assert read_dataset(palette_and_rgb_masks, classes).count_instances() == {"coal": 4, "gangue": 2}


def test_unnamed_colors_get_generated_names(palette_and_rgb_masks):
    assert read_dataset(palette_and_rgb_masks).count_instances() == {"value_0_128_0": 2, "value_128_0_0": 4}


def test_color_missing_from_the_class_names_is_an_error(palette_and_rgb_masks):
    assert "0,128,0 has no name" in str(read_dataset(palette_and_rgb_masks, "coal=128,0,0").problems.errors[0])


def test_malformed_class_names_are_rejected(palette_and_rgb_masks):
    with pytest.raises(CoalError, match="--classes coal=red"):
        read_dataset(palette_and_rgb_masks, "coal=red")


def test_white_next_to_class_ids_is_ignored(tmp_path):
    dataset = read_dataset(write_masks(tmp_path, Image.fromarray(make_blocks(1, 255))), "coal")
    annotations = get_only_sample(dataset).annotations
    assert [annotation.area for annotation in annotations if annotation.ignore] == [50]


def test_blurred_class_colors(tmp_path):
    colors = np.uint8([(0, 0, 0), (255, 0, 0), (0, 200, 0)])[CLASS_IDS]
    write_masks(tmp_path, Image.fromarray(cv2.GaussianBlur(colors, (0, 0), 1.2)))
    assert_has_six_lumps(read_dataset(tmp_path, "coal=255,0,0 gangue=0,200,0"))


def test_16_bit_class_ids(tmp_path):
    write_masks(tmp_path, Image.fromarray(CLASS_IDS.astype(np.uint16)))
    assert_has_six_lumps(read_dataset(tmp_path, "coal,gangue"))


def test_cvat_instance_mask_separates_touching_instances(tmp_path):
    instance_ids = INSTANCE_IDS.copy()
    upper_rows = instance_ids[:20]
    upper_rows[upper_rows == 1] = 7
    instance_colors = np.dstack([instance_ids * 30, 0 * instance_ids, instance_ids * 9])
    class_colors = np.uint8([(0, 0, 0), (250, 50, 83), (61, 245, 61)])[CLASS_IDS]
    write_masks(tmp_path, Image.fromarray(class_colors), mask_directory="SegmentationClass")
    write_masks(tmp_path, Image.fromarray(instance_colors), mask_directory="SegmentationObject")
    labelmap = "# label:rgb\r\nbackground:0,0,0::\r\ncoal:250,50,83::\r\ngangue:61,245,61::"
    dataset = read_dataset(write_files(tmp_path, {"labelmap.txt": labelmap}))
    assert dataset.count_instances() == {"coal": 5, "gangue": 2}
    assert dataset.problems == []
