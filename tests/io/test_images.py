import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from coal_d2.io.images import BitDepthConverter, apply_orientation, load_image, read_header, read_image, write_image
from coal_d2.io.inputs import find_inputs
from coal_d2.utils.errors import CoalError

GRAY = np.arange(240, dtype=np.uint8).reshape(12, 20)
GRAY_AS_BGR = np.dstack([GRAY] * 3)
GRAY_10_BIT = GRAY.astype(np.uint16) << 2
GRAY_12_BIT = GRAY.astype(np.uint16) << 4
GRAY_16_BIT = GRAY.astype(np.uint16) * 257
COLOR = np.dstack([GRAY, GRAY // 2, GRAY // 3])


def write_oriented_image(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100} if path.suffix == ".jpg" else {}
    Image.fromarray(GRAY).save(path, exif=exif, **options)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("gray.png", GRAY),
        ("煤.bmp", GRAY),
        ("rgba.png", np.dstack([GRAY_AS_BGR, np.full_like(GRAY, 255)])),
        ("16.png", GRAY_16_BIT),
        ("12.tif", GRAY_12_BIT),
        ("10.png", GRAY_10_BIT),
        ("color16.tif", np.dstack([GRAY_16_BIT] * 3)),
    ],
)
def test_every_bit_depth_is_read_as_8_bit_bgr(tmp_path, name, pixels):
    write_image(tmp_path / name, pixels)
    np.testing.assert_array_equal(read_image(tmp_path / name), GRAY_AS_BGR, strict=True)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    write_oriented_image(path, orientation)
    image = read_image(path)[..., 0]
    header = read_header(path)
    assert (header.height, header.width) == image.shape
    assert np.abs(image.astype(int) - apply_orientation(GRAY, orientation)).max() <= 2


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif"])
def test_truncated_file_is_rejected(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8)
    content = cv2.imencode(suffix, noise)[1].tobytes()
    (tmp_path / f"a{suffix}").write_bytes(content[: len(content) // 2])
    with pytest.raises(CoalError, match=f"a{suffix}"):
        read_image(tmp_path / f"a{suffix}")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    content = cv2.imencode(".png", GRAY)[1].tobytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(CoalError, match="megapixels"):
        read_image(tmp_path / "a.png")


def test_dark_image_uses_bit_depth_of_its_directory(tmp_path):
    write_image(tmp_path / "bright.png", GRAY_12_BIT)
    write_image(tmp_path / "dark.png", GRAY_10_BIT)
    np.testing.assert_array_equal(read_image(tmp_path / "dark.png"), GRAY_AS_BGR // 4)


def test_dark_image_uses_bit_depth_of_other_inputs(tmp_path):
    write_image(tmp_path / "bright.png", GRAY_12_BIT)
    write_image(tmp_path / "night/dark.png", GRAY_10_BIT)
    inputs = find_inputs([tmp_path / "night", tmp_path / "bright.png"])
    np.testing.assert_array_equal(inputs.images[0].read(), GRAY_AS_BGR // 4)


def test_dark_frame_uses_bit_depth_of_previous_frames():
    converter = BitDepthConverter()
    converter(GRAY_12_BIT)
    np.testing.assert_array_equal(converter(GRAY_10_BIT), GRAY_AS_BGR // 4)


def test_environment_variable_overrides_bit_depth(tmp_path, monkeypatch):
    monkeypatch.setenv("COAL_D2_BITS", "14")
    write_image(tmp_path / "a.png", GRAY.astype(np.uint16) << 6)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), GRAY_AS_BGR)


def test_load_image_returns_array_unchanged():
    assert load_image(GRAY_12_BIT) is GRAY_12_BIT


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_load_image_converts_pil_image_to_bgr(mode):
    np.testing.assert_array_equal(load_image(Image.fromarray(COLOR[..., ::-1]).convert(mode)), COLOR)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_load_image_keeps_16_bit_pil_values(dtype):
    np.testing.assert_array_equal(load_image(Image.fromarray(GRAY_12_BIT.astype(dtype))), GRAY_12_BIT, strict=True)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_load_image_orients_pil_image_like_its_file(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    write_oriented_image(path, 6)
    # Opened from a file object, because Pillow decodes a rotated TIFF incorrectly when it memory-maps the path.
    with path.open("rb") as file, Image.open(file) as image:
        np.testing.assert_array_equal(load_image(image), load_image(path))


@pytest.mark.parametrize(
    ("source", "message"),
    [("missing.png", "image not found"), (None, "got NoneType"), (Image.new("F", (2, 2)), "mode F")],
)
def test_load_image_rejects_invalid_source(source, message):
    with pytest.raises(CoalError, match=message):
        load_image(source)
