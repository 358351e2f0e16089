"""Frames that are saved from a camera on request, as training data."""

import hashlib
import re
import tempfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from coal_d2.io.files import write_bytes

MAX_SAVED_FRAMES = 500  # per camera


def make_file_stem(camera_name: str) -> str:
    """Return a portable file name stem: the name's ASCII letters and digits, and a hash that keeps it unique."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", camera_name).strip("-") or "camera"
    digest = hashlib.sha256(camera_name.encode()).hexdigest()
    return f"{slug}-{digest[:6]}"


class SavedFrames:
    """One camera's directory of JPEG frames, each named by its UTC time."""

    def __init__(self, data_directory: Path, camera_name: str) -> None:
        self.directory = data_directory / "frames" / make_file_stem(camera_name)

    def list_paths(self) -> list[Path]:
        return sorted(self.directory.glob("2*.jpg"))  # the year's first digit excludes partially written files

    def add(self, jpeg: bytes) -> None:
        """Save a frame, unless there are MAX_SAVED_FRAMES already."""
        if len(self.list_paths()) < MAX_SAVED_FRAMES:
            write_bytes(self.directory / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jpg", jpeg)

    def create_archive(self) -> IO[bytes]:
        """Return a temporary ZIP file of all frames, which the caller must close."""
        file = tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        with zipfile.ZipFile(file, "w") as archive:
            for path in self.list_paths():
                archive.write(path, path.name)
        file.seek(0)
        return file
