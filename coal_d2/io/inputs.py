"""Input discovery. Each file is used once as an image or a video, or is reported as skipped."""

import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import numpy as np

from coal_d2.io.copies import find_generated_images, find_identical_copies
from coal_d2.io.images import is_visualization, read_header, read_image
from coal_d2.io.listing import get_natural_sort_key, is_image, list_visible_files
from coal_d2.utils.errors import CoalError

# FFmpeg would open some files of these two groups as video: a text file, or one tile of a phone's image.
_DOCUMENT_SUFFIXES = (".json", ".txt", ".csv", ".xml", ".yaml", ".yml", ".html", ".md", ".log", ".pdf", ".zip", ".xlsx")
_UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".avif", ".jxl"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),  # camera raw formats
)
_MJPEG_SUFFIXES = (".mjpeg", ".mjpg")
_SINGLE_PAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_SUPPORTED_PIL_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "TIFF", "WEBP", "PPM")
_MAX_LISTED_PATHS = 5


class _FileType(Enum):
    IMAGE = auto()
    VIDEO = auto()
    UNSUPPORTED_IMAGE = auto()
    GENERATED = auto()  # an output of this package
    OTHER = auto()


_MEDIA_TYPES = (_FileType.IMAGE, _FileType.VIDEO)


@dataclass(frozen=True)
class ImageSource:
    """An image file, or one page of a multi-page TIFF.

    Attributes:
        path: the file.
        page: the page index, or None for a file with one page.
        camera_directories: the directories of all the input images, which determine the bit depth of 16-bit files.
    """

    path: Path
    page: int | None = None
    camera_directories: tuple[Path, ...] = field(default=(), compare=False, repr=False)

    def read(self) -> np.ndarray:
        """Return the image as (H, W, 3) uint8 BGR."""
        try:
            return read_image(self.path, page=self.page, camera_directories=self.camera_directories)
        except OSError as error:
            raise CoalError(f"{self.path}: {error.strerror}") from None

    @property
    def file_name(self) -> Path:
        """The file name for a copy of this image."""
        if self.page is None:
            return Path(self.path.name)
        return Path(f"{self.path.stem}_page{self.page + 1}.png")

    def __str__(self) -> str:
        return str(self.path) if self.page is None else f"{self.path}, page {self.page + 1}"


@dataclass
class Inputs:
    """The result of `find_inputs`.

    Attributes:
        images, videos: the inputs to process.
        warnings: messages about files that were skipped deliberately or split into pages.
        failures: messages about files that should have been read but cannot be.
    """

    images: list[ImageSource] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def find_inputs(entries: Iterable[Path | str]) -> Inputs:
    """Expand files, directories and glob patterns into images and videos.

    Outputs of this package, such as overlays, are skipped unless an entry names the file itself. Its copies of
    images, which accompany labels, are skipped if their originals may be among the inputs.

    Raises:
        CoalError: an entry is a URL, or contains neither an image nor a video.
    """
    inputs = Inputs()
    image_pages: list[tuple[Path, int | None]] = []
    skipped_paths: dict[str, list[Path]] = defaultdict(list)
    seen_file_ids = set()
    for entry in map(str, entries):
        if _is_url(entry):
            raise CoalError(f"{entry}: is a URL; pass files here, or use `coal-d2 stream`")
        has_media = False
        for path, is_generated in _expand_entry(Path(entry), inputs.failures):
            try:
                status = path.stat()
                file_id = (status.st_dev, status.st_ino or path.resolve())
            except OSError as error:
                inputs.failures.append(f"{path}: {error.strerror}")
                continue
            file_type = _FileType.GENERATED if is_generated else _classify_file(path, is_explicit=path == Path(entry))
            has_media |= file_type not in (_FileType.GENERATED, _FileType.OTHER)
            match file_type:
                case _FileType.IMAGE | _FileType.VIDEO if file_id in seen_file_ids:
                    skipped_paths["the same file as another, by a link or named twice"].append(path)
                case _FileType.IMAGE:
                    image_pages += [(path, page) for page in _list_pages(path, inputs.warnings)]
                case _FileType.VIDEO:
                    inputs.videos.append(path)
                case _FileType.UNSUPPORTED_IMAGE:
                    inputs.failures.append(f"{path}: unsupported image format; save it as JPEG, PNG or TIFF")
                case _FileType.GENERATED:
                    skipped_paths["written by coal-d2"].append(path)
                case _FileType.OTHER:
                    skipped_paths["neither a photo nor a video"].append(path)
            seen_file_ids.add(file_id)
        if not has_media:
            raise CoalError(f"{entry}: no images or videos found; pass files, a directory or a glob pattern")

    copies = find_identical_copies(path for path, _ in image_pages)
    if copies:
        skipped_paths["coal-d2's copy of another input"] += copies
        image_pages = [(path, page) for path, page in image_pages if path not in copies]
    directories = tuple(dict.fromkeys(path.parent for path, _ in image_pages))
    inputs.images = [ImageSource(path, page, directories) for path, page in image_pages]
    inputs.warnings += [_format_skipped_paths(reason, paths) for reason, paths in skipped_paths.items()]
    return inputs


def _is_url(entry: str) -> bool:
    # A URL that has been through `Path` has lost one of its two slashes.
    return "://" in entry or (":/" in entry and "@" in entry and not Path(entry).exists())


def _format_skipped_paths(reason: str, paths: list[Path]) -> str:
    listing = ", ".join(map(str, paths[:_MAX_LISTED_PATHS]))
    if len(paths) > _MAX_LISTED_PATHS:
        listing += f" and {len(paths) - _MAX_LISTED_PATHS} more"
    return f"Left out as {reason}: {listing}."


def _expand_entry(entry: Path, failures: list[str]) -> Iterator[tuple[Path, bool]]:
    """Yield each file of an entry, and whether this package generated it. Real paths precede symbolic links."""
    if entry.is_file():
        yield entry, False
        return
    paths = _list_matching_files(entry, failures)
    visualizations = {path for path in paths if is_image(path) and is_visualization(path)}
    # Generated images, which include rotated copies and video frames, are inputs only if the entry is within their
    # output directory or has no other media.
    copies = {path for path, directory in find_generated_images(paths).items() if not entry.is_relative_to(directory)}
    other_paths = set(paths) - visualizations - copies
    if copies and not any(_classify_file(path, is_explicit=False) in _MEDIA_TYPES for path in other_paths):
        copies.clear()

    linked_directories = set(filter(_has_symlink_component, {path.parent for path in paths}))
    for path in sorted(paths, key=lambda path: path.parent in linked_directories or path.is_symlink()):
        yield path, path in copies or path in visualizations


def _list_matching_files(entry: Path, failures: list[str]) -> list[Path]:
    """List the files below a directory or matching a glob pattern, without duplicates."""

    def record_failure(error: OSError) -> None:
        failures.append(f"{error.filename}: {error.strerror}")

    if entry.is_dir():
        return list_visible_files(entry, record_failure)
    paths = []
    for match in sorted(map(Path, glob.glob(str(entry), recursive=True)), key=get_natural_sort_key):
        if match.is_dir():
            paths += list_visible_files(match, record_failure)
        else:
            paths.append(match)
    return list(dict.fromkeys(paths))


def _has_symlink_component(path: Path) -> bool:
    return any(component.is_symlink() for component in (path, *path.parents))


def _classify_file(path: Path, is_explicit: bool) -> _FileType:
    """Classify a file by its suffix, or else by its content. `is_explicit` means that an entry names the file."""
    suffix = path.suffix.lower()
    if is_image(path):
        return _FileType.IMAGE
    if suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
        return _FileType.UNSUPPORTED_IMAGE
    if suffix in _DOCUMENT_SUFFIXES or not path.is_file():
        return _FileType.OTHER
    with suppress(CoalError):
        if suffix not in _MJPEG_SUFFIXES and read_header(path).format in _SUPPORTED_PIL_FORMATS:
            return _FileType.IMAGE

    from coal_d2.io.video import VIDEO_SUFFIXES, VideoFile  # FFmpeg is slow to load, and images do not need it.

    try:
        with VideoFile(path) as video:
            return _FileType.GENERATED if video.is_visualization and not is_explicit else _FileType.VIDEO
    except CoalError:
        # The error is reported when the video is read.
        return _FileType.VIDEO if is_explicit or suffix in VIDEO_SUFFIXES else _FileType.OTHER


def _list_pages(path: Path, warnings: list[str]) -> list[int | None]:
    """Return the page indices of a multi-page file, or [None] for any other image."""
    if path.suffix.lower() not in _SINGLE_PAGE_SUFFIXES:
        with suppress(CoalError):  # The error is reported when the image is read.
            pages = read_header(path).pages
            if len(pages) > 1:
                warnings.append(f"{path}: its {len(pages)} pages are taken as photos of different lumps.")
                return list(pages)
    return [None]
