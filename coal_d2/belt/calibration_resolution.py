"""Detection of the images that a plain scale, such as `--mm-per-pixel`, is not valid for.

Such a scale names no resolution, so it is taken to be for the most common one. Images of several sizes can also be
crops at one scale, and only their aspect ratios tell those from resized images.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from coal_d2.utils.errors import CoalError

type ImageSize = tuple[int, int]  # (height, width)

_CAMERA_ASPECT_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 10, 16 / 9)
_ASPECT_RATIO_TOLERANCE = 0.01
_LENGTH_TOLERANCE = 0.02


@dataclass
class ResolutionValidator:
    """Compares the size of each image with the one that the scale is for.

    Attributes:
        reference_size: the size that the scale is for. If it is None, the first validated image defines it.
        crop_sizes: the other sizes that were accepted.
    """

    reference_size: ImageSize | None = None
    crop_sizes: set[ImageSize] = field(default_factory=set)

    def select_reference(self, image_sizes: Sequence[ImageSize]) -> None:
        """Take the most common of `image_sizes` as the reference, or the first of several that are equally common."""
        if image_sizes:
            self.reference_size = Counter(image_sizes).most_common(1)[0][0]

    def validate(self, image_size: ImageSize, source: str) -> None:
        """Raise CoalError, naming `source`, if the image is at another resolution than the reference."""
        if self.reference_size is None:
            self.reference_size = image_size
        if _is_resized(image_size, self.reference_size):
            raise CoalError(
                f"{source}: its resolution is {format_image_size(image_size)}, but --mm-per-pixel is taken to be for "
                f"{format_image_size(self.reference_size)}; measure it with its own scale, or add --same-scale if it "
                "is a crop"
            )
        if sorted(image_size) != sorted(self.reference_size):
            self.crop_sizes.add(image_size)


def format_image_size(image_size: ImageSize) -> str:
    """Return a (height, width) as text, such as 640x480."""
    height, width = image_size
    return f"{width}x{height}"


def _is_resized(image_size: ImageSize, reference_size: ImageSize) -> bool:
    # A camera's modes of one width, such as 1280x960 and 1280x720, are crops of each other.
    if math.isclose(max(image_size), max(reference_size), rel_tol=_LENGTH_TOLERANCE):
        return False
    if _has_aspect_ratio(image_size, [max(reference_size) / min(reference_size)]):
        return True
    return all(_has_aspect_ratio(size, _CAMERA_ASPECT_RATIOS) for size in (image_size, reference_size))


def _has_aspect_ratio(image_size: ImageSize, ratios: Sequence[float]) -> bool:
    aspect_ratio = max(image_size) / min(image_size)
    return any(math.isclose(aspect_ratio, ratio, rel_tol=_ASPECT_RATIO_TOLERANCE) for ratio in ratios)
