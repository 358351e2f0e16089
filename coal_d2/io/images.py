"""Image reading and writing, shared by training and inference."""

import io
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, ImageSequence

from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import MAX_PIXELS, check_pixels

logger = logging.getLogger(__name__)

ImageLike = np.ndarray | str | os.PathLike[str] | Image.Image
VISUALIZATION_MARKER = "drawn by coal-d2"

_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_THUMBNAIL_OR_MASK_FLAGS = 0b101
_BIT_DEPTH_VARIABLE = "COAL_D2_BITS"
_SENSOR_BIT_DEPTHS = (10, 12, 16)
_16_BIT_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_MAX_BIT_DEPTH_SAMPLES = 200


@dataclass(frozen=True)
class ImageHeader:
    """The metadata of an image file.

    Attributes:
        width, height: the size after the EXIF orientation is applied.
        orientation: the EXIF orientation, from 1 to 8.
        pages: the indices of a TIFF's full-resolution pages.
        format: Pillow's name of the file format.
    """

    width: int
    height: int
    orientation: int
    pages: Sequence[int] = (0,)
    format: str = ""


def read_header(path: Path, content: bytes | None = None) -> ImageHeader:
    """Read an image's metadata without decoding its pixels. `content` is the file's bytes, if already read."""
    pages: Sequence[int] = (0,)
    try:
        with Image.open(io.BytesIO(content) if content else path) as image:
            width, height = image.size
            # The base method reads only the header. The PNG override would decode every pixel.
            orientation = Image.Image.getexif(image).get(_EXIF_ORIENTATION_TAG, 1)
            if image.format == "TIFF":  # Pillow has already applied the orientation to its size.
                pages = _list_tiff_pages(path, image)
            elif orientation in _TRANSPOSED_ORIENTATIONS:
                width, height = height, width
    except FileNotFoundError:
        raise CoalError(f"{path}: image not found; restore it or remove it from the labels") from None
    except Image.DecompressionBombError:
        raise CoalError(f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels; split it into tiles") from None
    except (OSError, ValueError, SyntaxError, TypeError, EOFError):
        raise CoalError(f"{path}: not a readable image; save it again as JPEG, PNG, BMP or TIFF") from None
    check_pixels(path, width, height)
    if orientation not in range(1, 9):
        orientation = 1
    return ImageHeader(width, height, orientation, pages, image.format or "")


def _list_tiff_pages(path: Path, tiff: Image.Image) -> tuple[int, ...]:
    """Return the indices of the pages that are neither thumbnails nor transparency masks."""
    indices = []
    for index, page in enumerate(ImageSequence.Iterator(tiff)):
        check_pixels(path, *page.size)
        subfile_type = page.tag_v2.get(_TIFF_SUBFILE_TYPE_TAG, 0)  # type: ignore[attr-defined]
        if not subfile_type & _TIFF_THUMBNAIL_OR_MASK_FLAGS:
            indices.append(index)
    return tuple(indices) or (0,)


def read_image(
    path: Path | str, content: bytes | None = None, *, page: int | None = None, camera_directories: Sequence[Path] = ()
) -> np.ndarray:
    """Read an image file as (H, W, 3) uint8 BGR, with its EXIF orientation applied.

    Args:
        path: the file.
        content: the file's bytes, if already read.
        page: the page index in a multi-page TIFF; the first full-resolution page by default.
        camera_directories: the directories whose 16-bit images determine the camera's bit depth; the file's
            directory by default.
    """
    path = Path(path)
    if page is None:
        page = read_header(path, content).pages[0]
    image = _decode_image(path, content, page)
    bit_depth = 0
    if image.dtype == np.uint16:
        bit_depth = _infer_camera_bit_depth(camera_directories or [path.parent], (image.shape[0], image.shape[1]))
    return convert_to_bgr(image, path, bit_depth)


def load_image(source: ImageLike) -> np.ndarray:
    """Convert an image in any supported form to an array that `Segmenter` accepts.

    Args:
        source: an array, which is returned unchanged; a path, which is read by `read_image`; or a PIL image, whose
            EXIF orientation is applied as it is for a file.

    Returns:
        For a path or a PIL image, (H, W, 3) uint8 BGR. A 16-bit grayscale PIL image is returned as (H, W) uint16.
    """
    if isinstance(source, np.ndarray):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not path.exists():
            raise CoalError(f"{path}: image not found; check the path")
        return read_image(path)
    if isinstance(source, Image.Image):
        return _convert_pil_image(source)
    raise CoalError(f"image: expected a NumPy array, a path or a PIL image, got {type(source).__name__}")


def _convert_pil_image(image: Image.Image) -> np.ndarray:
    check_pixels("image", *image.size)
    image = ImageOps.exif_transpose(image)
    # Pillow's conversion of these modes to RGB would clip the values at 255.
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min(initial=0) < 0 or pixels.max(initial=0) >= 2**16:
            raise CoalError(f"image: PIL mode {image.mode} must hold 8- or 16-bit unsigned integers; convert it")
        return pixels.astype(np.uint16)
    return np.ascontiguousarray(np.asarray(image.convert("RGB"))[..., ::-1])


def _decode_image(path: Path, content: bytes | None, page: int) -> np.ndarray:
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if page:
        # Memory-mapped, so that one page of a large stack costs no more than a single image.
        _, pages = cv2.imdecodemulti(np.memmap(path, np.uint8, "r"), flags, range=(page, page + 1))
        image = pages[0] if pages else None
    else:
        image = cv2.imdecode(np.frombuffer(content or path.read_bytes(), np.uint8), flags)
    if image is None:
        raise CoalError(f"{path}: the image is damaged or truncated; copy it again")
    return image


def _get_explicit_bit_depth() -> int | None:
    """Return the value of $COAL_D2_BITS, if it is set."""
    value = os.environ.get(_BIT_DEPTH_VARIABLE)
    if not value:
        return None
    if value not in map(str, range(8, 17)):
        raise CoalError(f"{_BIT_DEPTH_VARIABLE} must be the camera's bit depth, from 8 to 16, got {value}")
    return int(value)


def _infer_bit_depth(image: np.ndarray) -> int:
    """Return the bit depth of a uint16 image. Industrial cameras store 10 or 12 bits in 16 without metadata."""
    if explicit_bit_depth := _get_explicit_bit_depth():
        return explicit_bit_depth
    max_value = image.max()
    return next(bit_depth for bit_depth in _SENSOR_BIT_DEPTHS if max_value < 2**bit_depth)


def _infer_camera_bit_depth(directories: Sequence[Path], image_size: tuple[int, int]) -> int:
    """Return the highest bit depth among the 16-bit images of this size, so that a dark image is not brightened."""
    if explicit_bit_depth := _get_explicit_bit_depth():
        return explicit_bit_depth
    existing_directories = tuple(directory for directory in directories if directory.is_dir())
    modification_times = tuple(directory.stat().st_mtime_ns for directory in existing_directories)
    return _scan_bit_depth(existing_directories, image_size, modification_times)


@lru_cache(64)
def _scan_bit_depth(directories: tuple[Path, ...], image_size: tuple[int, int], cache_key: tuple[int, ...]) -> int:
    candidates = []
    for path in sorted(path for directory in directories for path in directory.iterdir()):
        if path.suffix.lower() not in _16_BIT_SUFFIXES:
            continue
        with suppress(CoalError):
            header = read_header(path)
            if (header.height, header.width) == image_size:
                candidates += [(path, page) for page in header.pages]

    bit_depth = 0
    stride = 1 + len(candidates) // _MAX_BIT_DEPTH_SAMPLES
    for path, page in candidates[::stride]:
        with suppress(CoalError):
            image = _decode_image(path, None, page)
            if image.dtype == np.uint16:
                bit_depth = max(bit_depth, _infer_bit_depth(image))
        if bit_depth == 16:
            return bit_depth
    if bit_depth:
        logger.info("%s: 16-bit images are read as %d-bit data; COAL_D2_BITS overrides that", directories[0], bit_depth)
    return bit_depth


def convert_to_bgr(image: np.ndarray, source: object = "image", min_bit_depth: int = 0) -> np.ndarray:
    """Convert an array to (H, W, 3) uint8 BGR.

    Args:
        image: a uint8 or uint16 array in grayscale, BGR or BGRA.
        source: the image's name in error messages.
        min_bit_depth: a lower bound on the bit depth that is inferred for a uint16 image.
    """
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or image.size == 0:
        raise CoalError(f"{source}: expected a NumPy array of shape (H, W) or (H, W, 3); see read_image")
    channel_count = 1 if image.ndim == 2 else image.shape[2]
    if channel_count not in (1, 3, 4) or image.dtype not in (np.uint8, np.uint16):
        raise CoalError(
            f"{source}: expected 8- or 16-bit grayscale or BGR, got {image.dtype} with {channel_count} channels"
        )
    check_pixels(source, image.shape[1], image.shape[0])
    if channel_count == 1:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    elif channel_count == 4:
        image = cv2.cvtColor(image, cv2.COLOR_BGRA2BGR)
    if image.dtype == np.uint16:
        bit_depth = max(min_bit_depth, _infer_bit_depth(image))
        image = np.minimum(image >> (bit_depth - 8), 255).astype(np.uint8)
    return image


class BitDepthConverter:
    """Converts a camera's frames to uint8 BGR at the highest bit depth seen so far, so that dark frames stay dark."""

    def __init__(self) -> None:
        self._bit_depths: dict[tuple[int, ...], int] = {}  # keyed by frame shape, which distinguishes cameras

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if not (isinstance(image, np.ndarray) and image.dtype == np.uint16 and image.size):
            return convert_to_bgr(image)
        previous_bit_depth = self._bit_depths.get(image.shape, 0)
        bit_depth = _infer_bit_depth(image)
        if bit_depth > previous_bit_depth:
            self._bit_depths[image.shape] = bit_depth
            if (previous_bit_depth or bit_depth < 16) and _get_explicit_bit_depth() is None:
                logger.warning("16-bit frames are now read as %d-bit data; COAL_D2_BITS overrides that", bit_depth)
        return convert_to_bgr(image, min_bit_depth=previous_bit_depth)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, from 1 to 8, to an (H, W, ...) array in the file's storage order."""
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]


def write_image(path: Path, image: np.ndarray, mark_as_visualization: bool = False) -> None:
    """Write a BGR or grayscale image in the format of the path's suffix, creating its parent directories.

    Args:
        mark_as_visualization: append a marker that decoders ignore, so that input discovery skips the file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    content = cv2.imencode(path.suffix, image)[1].tobytes()
    if mark_as_visualization:
        content += VISUALIZATION_MARKER.encode()
    path.write_bytes(content)


def is_visualization(path: Path) -> bool:
    """Return whether `write_image` marked this file as a visualization."""
    marker = VISUALIZATION_MARKER.encode()
    with suppress(OSError), path.open("rb") as file:
        file.seek(-len(marker), os.SEEK_END)
        return file.read() == marker
    return False
