"""Validation of the arguments that several workflows share, and their conversion to library objects.

NumPy and OpenCV are imported on first use, so that importing this module stays fast.
"""

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coal_d2.utils.errors import CoalError

if TYPE_CHECKING:
    import numpy as np

    from coal_d2.belt.calibration import Calibration
    from coal_d2.belt.sizing.correction import Correction
    from coal_d2.inference.segmenter import Segmenter

logger = logging.getLogger(__name__)

type PathLike = str | Path
# Image points (x, y), or their text form "x,y x,y x,y".
type PolygonLike = str | Sequence[Sequence[float]] | np.ndarray
# Receives items and their count, if that is known, and yields the same items while it reports progress.
type ProgressWrapper = Callable[[Iterable[Any], int | None], Iterable[Any]]


def skip_progress[Item](items: Iterable[Item], total: int | None) -> Iterable[Item]:
    """The `ProgressWrapper` that reports nothing."""
    return items


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Return one path or several as a list."""
    if isinstance(paths, str | os.PathLike):
        return [paths]
    return list(paths)


def validate_positive(value: float | None, option_name: str) -> None:
    """Raise CoalError unless `value` is None, or finite and above 0."""
    if value is not None and not 0 < value < math.inf:
        raise CoalError(f"{option_name} must be a finite number above 0, got {value}")


def load_segmenter(
    model: PathLike | None,
    backend: str = "auto",
    threshold: float | None = None,
    scale: float | None = None,
    *,
    require_masks: bool = False,
    log_notice: bool = True,
) -> "Segmenter":
    """Load a model for a workflow.

    Args:
        model, backend, threshold, scale: see `Segmenter.load`.
        require_masks: whether to reject a model that predicts only boxes.
        log_notice: whether to log the notice that is stored with the model.
    """
    from coal_d2.inference.segmenter import Segmenter

    segmenter = Segmenter.load(model, backend, threshold=threshold, scale=scale)
    if require_masks:
        segmenter.require_masks(model)
    if log_notice and segmenter.spec.notice:
        logger.info("%s", segmenter.spec.notice)
    return segmenter


def load_calibration(
    *,
    mm_per_pixel: float | None = None,
    camera: PathLike | None = None,
    direction: str | None = None,
    outline: PolygonLike | None = None,
) -> "Calibration":
    """Build a calibration from a scale or a camera file. With neither, lengths stay in pixels.

    Args:
        mm_per_pixel: the size of a pixel on the belt.
        camera: the path of a camera file.
        direction: the belt's direction in the image. It overrides that of the camera file.
        outline: the belt's polygon in the image. It overrides that of the camera file.
    """
    from coal_d2.belt.calibration import Calibration

    if camera is not None and mm_per_pixel is not None:
        raise CoalError("--camera and --mm-per-pixel are mutually exclusive; pass only one")
    if camera is not None:
        calibration = Calibration.read(Path(camera))
    elif mm_per_pixel is not None:
        calibration = Calibration.from_scale(mm_per_pixel)
    else:
        calibration = Calibration()
    if direction:
        calibration = replace(calibration, direction=direction)
    if outline is not None:
        calibration = replace(calibration, roi_polygon=build_roi_polygon(outline))
    return calibration


def load_correction(path: PathLike | None, calibration: "Calibration") -> "Correction":
    """Read a sieve correction file, or return the identity correction if `path` is None."""
    from coal_d2.belt.sizing.correction import Correction

    if path is None:
        return Correction()
    require_millimeters(calibration, "--correction")
    return Correction.read(Path(path))


def require_millimeters(calibration: "Calibration", option_name: str) -> None:
    """Raise CoalError if `calibration` has no scale, which the option `option_name` needs."""
    if calibration.unit != "mm":
        raise CoalError(f"{option_name} requires sizes in millimeters; add --mm-per-pixel or --camera")


def build_roi_polygon(outline: PolygonLike) -> "np.ndarray":
    """Convert an `--outline` value to a (K, 2) float32 array of image points."""
    from coal_d2.belt.calibration import validate_roi_polygon

    coordinates = outline.replace(",", " ").split() if isinstance(outline, str) else outline
    try:
        return validate_roi_polygon(coordinates)
    except ValueError:
        raise CoalError(
            f"--outline {outline}: expected at least 3 points that enclose an area, such as '40,0 600,0 600,480 40,480'"
        ) from None
