"""Size limits that reject input before memory is allocated for it. `source` names the input in error messages."""

from pathlib import Path

from coal_d2.utils.errors import CoalError

MAX_PIXELS = 120_000_000
MAX_INSTANCES_PER_IMAGE = 20_000
MAX_LABEL_FILE_BYTES = 2**30


def check_pixels(source: object, width: int, height: int) -> None:
    """Raise CoalError if an image of this size exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise CoalError(
            f"{source}: {width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels; "
            "split the image into tiles"
        )


def check_instances(source: object, count: int) -> None:
    """Raise CoalError if `count` exceeds MAX_INSTANCES_PER_IMAGE."""
    if count > MAX_INSTANCES_PER_IMAGE:
        raise CoalError(
            f"{source}: {count} instances in one image, over the limit of {MAX_INSTANCES_PER_IMAGE}; "
            "split the image into tiles"
        )


def check_label_file(path: Path) -> None:
    """Raise CoalError if the file exceeds MAX_LABEL_FILE_BYTES."""
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise CoalError(f"{path}: over the limit of {MAX_LABEL_FILE_BYTES // 2**20} MiB per file; split it")
