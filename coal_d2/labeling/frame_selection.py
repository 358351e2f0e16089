"""Select a diverse set of sharp frames from images and videos."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from coal_d2.io.inputs import ImageSource, Inputs
from coal_d2.io.video import VideoFile
from coal_d2.processing.preprocessing import resize_image
from coal_d2.utils.errors import CoalError

_MAX_CANDIDATES_PER_VIDEO = 1000  # a longer video is subsampled uniformly
_SHARPNESS_IMAGE_SIZE = 640  # the longer side at which sharpness is measured
_THUMBNAIL_SIZE = 24
_MIN_RELATIVE_SHARPNESS = 0.7  # as a fraction of the median
_MAX_DUPLICATE_DISTANCE = 1  # the RMS difference between thumbnails, in gray levels


@dataclass(frozen=True)
class FrameReference:
    """An image, or the frame `frame_index` of a video file."""

    source: ImageSource | Path
    frame_index: int | None = None

    @property
    def file_name(self) -> Path:
        """The name of a copy of the frame."""
        if isinstance(self.source, ImageSource):
            return self.source.file_name
        return Path(f"{self.source.stem}_frame{self.frame_index:06d}.jpg")


class _Candidate(NamedTuple):
    frame: FrameReference
    sharpness: float
    thumbnail: np.ndarray


def select_frames(
    inputs: Inputs,
    max_count: int,
    progress: Callable[[Iterable[Any], int | None], Iterable[Any]] | None = None,
) -> list[FrameReference]:
    """Return at most `max_count` frames, in input order. If there are only images and no more than that, return all.

    Args:
        inputs: the images and videos. Those that cannot be read are added to `inputs.failures`.
        max_count: the maximum number of frames.
        progress: wraps the iteration over the inputs, and receives their count.
    """
    sources: list[ImageSource | Path] = [*inputs.images, *inputs.videos]
    candidates = []
    for source in progress(sources, len(sources)) if progress else sources:
        try:
            if isinstance(source, ImageSource):
                candidates.append(_describe_frame(FrameReference(source), source.read()))
            else:
                candidates += _describe_video(source, inputs)
        except CoalError as error:
            inputs.failures.append(str(error))
    if len(candidates) > max_count or inputs.videos:
        candidates = [candidates[index] for index in sorted(_sample_farthest_frames(candidates, max_count))]
    return [candidate.frame for candidate in candidates]


def read_frames(frames: Iterable[FrameReference]) -> Iterator[tuple[FrameReference, np.ndarray]]:
    """Yield each frame with its BGR image. `frames` must be in input order, so that each video is decoded once."""
    for source, source_frames in groupby(frames, lambda frame: frame.source):
        if isinstance(source, ImageSource):
            for frame in source_frames:
                yield frame, source.read()
            continue
        pending_frames = {frame.frame_index: frame for frame in source_frames}
        with VideoFile(source) as video:
            for frame_index, video_frame in enumerate(video):
                if frame_index in pending_frames and video_frame.image is not None:
                    yield pending_frames.pop(frame_index), video_frame.image
                if not pending_frames:
                    break


def _describe_video(path: Path, inputs: Inputs) -> list[_Candidate]:
    """Return candidates at a uniform stride, and add the decoder's warnings to `inputs.warnings`."""
    candidates: list[_Candidate] = []
    stride = 1
    with VideoFile(path) as video:
        for frame_index, video_frame in enumerate(video):
            if frame_index % stride == 0 and video_frame.image is not None:
                candidates.append(_describe_frame(FrameReference(path, frame_index), video_frame.image))
            if len(candidates) > _MAX_CANDIDATES_PER_VIDEO:
                candidates = candidates[::2]
                stride *= 2
    inputs.warnings += video.warnings
    return candidates


def _describe_frame(frame: FrameReference, image: np.ndarray) -> _Candidate:
    downsampled = resize_image(image, min(1, _SHARPNESS_IMAGE_SIZE / max(image.shape)))
    gray = cv2.cvtColor(downsampled, cv2.COLOR_BGR2GRAY).astype(np.float32)
    # Sharpness is the ratio of fine to coarse detail, so that a full belt does not score higher than a sparse one.
    blurred = cv2.blur(gray, (3, 3))
    fine_detail = cv2.norm(gray, blurred)
    coarse_detail = cv2.norm(blurred, cv2.blur(blurred, (7, 7)))
    thumbnail = cv2.resize(gray, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    return _Candidate(frame, fine_detail / (coarse_detail + 1), thumbnail.ravel())


def _sample_farthest_frames(candidates: list[_Candidate], max_count: int) -> list[int]:
    """Return indices by farthest point sampling, weighted by sharpness. Blurred frames and duplicates are excluded."""
    if not candidates:
        return []
    thumbnails = np.array([candidate.thumbnail for candidate in candidates])
    sharpness = np.array([candidate.sharpness for candidate in candidates])
    # An empty belt shows only noise, which measures as sharp, so the reference is taken from the more active half.
    activity = np.abs(thumbnails - np.median(thumbnails, axis=0)).mean(axis=1)
    reference_sharpness = np.median(sharpness[activity >= np.median(activity)])
    is_sharp = sharpness >= _MIN_RELATIVE_SHARPNESS * reference_sharpness
    weights = np.minimum(sharpness / max(reference_sharpness, 1e-6), 1) ** 2 * is_sharp

    selected_indices = [int((weights * activity).argmax())]
    min_distances = np.full(len(candidates), np.inf)
    while len(selected_indices) < max_count:
        distances = np.sqrt(np.square(thumbnails - thumbnails[selected_indices[-1]]).mean(axis=1))
        min_distances = np.minimum(min_distances, distances)
        scores = weights * min_distances * (min_distances > _MAX_DUPLICATE_DISTANCE)
        if scores.max() <= 0:
            break
        selected_indices.append(int(scores.argmax()))
    return selected_indices
