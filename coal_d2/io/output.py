"""The one mechanism that decides whether a file may be replaced.

An output directory has a manifest of the files that each command wrote there. A command replaces only those files,
moves its output into place with `os.replace`, and holds a lock while it works.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from coal_d2.io.files import compute_digest, read_json, validate_format_version, write_atomically, write_json
from coal_d2.utils.errors import CoalError
from coal_d2.utils.signals import defer_interrupts

FORMAT_VERSION = 2
LOCK_FILE = ".coal-d2.lock"
MANIFEST_FILE = ".coal-d2.json"
_STAGING_DIRECTORY = ".coal-d2-staging"

# Maps a relative path to its SHA-256 digest, or a claimed glob pattern to None.
FileRecords = dict[str, str | None]


@dataclass(frozen=True)
class OutputDirectory:
    """The files of one command in one directory.

    >>> with OutputDirectory(path, "measure").stage(["summary.json"]) as staging_directory:
    ...     write_json(staging_directory / "summary.json", summary)

    Attributes:
        path: the directory.
        command: the key under which the manifest records the files.
        overwrite: whether protected files may be replaced.
        is_protected: returns True for the relative path of a file that is replaced only with `overwrite`, and that
            outlives later runs. The next run of the command replaces or deletes every other file that it recorded.
    """

    path: Path
    command: str
    overwrite: bool = False
    is_protected: Callable[[str], bool] = lambda name: False

    def validate(self, names: Iterable[str]) -> None:
        """Raise CoalError unless the command may write each of these relative paths. Nothing is modified."""
        records = self._read_records()
        patterns = self.list_claims()
        for name in names:
            path = self.path / name
            for parent in path.parents:
                if parent.is_file():
                    raise CoalError(f"{parent}: is a file, but a directory is required; choose another output")
            if not path.exists(follow_symlinks=False):
                continue
            is_claimed = any(fnmatchcase(name, pattern) for pattern in patterns)
            if not path.is_file() or not (is_claimed or name in records):
                raise _make_conflict_error(path, "was not written by coal-d2")
            if not is_claimed and name in records and records[name] != compute_digest(path):
                raise _make_conflict_error(path, "has been changed since coal-d2 wrote it")
            if self.is_protected(name) and not self.overwrite:
                raise CoalError(f"{path}: already exists; choose another output or add --overwrite")

    @contextmanager
    def stage(self, names: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a staging directory whose files are moved into `path` together if the block succeeds.

        Args:
            names: relative paths to validate before the block runs. All staged files are validated after it.
        """
        self.validate(names)
        should_remove_directory = not self.path.exists()
        staging_directory = self.path / _STAGING_DIRECTORY
        with lock_directory(self.path):
            try:
                shutil.rmtree(staging_directory, ignore_errors=True)  # left behind by a killed process
                staging_directory.mkdir()
                yield staging_directory
                self._commit(staging_directory)
                should_remove_directory = False
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
                if should_remove_directory:
                    with suppress(OSError):
                        (self.path / LOCK_FILE).unlink()
                        self.path.rmdir()

    def find_files(self, patterns: Iterable[str]) -> list[str]:
        """Return the relative paths of the existing files that match these glob patterns."""
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def claim(self, patterns: Iterable[str]) -> None:
        """Record glob patterns for the files that a long-running command, such as training, updates in place."""
        self._write_records(self._read_records() | dict.fromkeys(patterns), self.path)

    def list_claims(self) -> list[str]:
        """Return the glob patterns that `claim` has recorded."""
        return [pattern for pattern, digest in self._read_records().items() if digest is None]

    def _commit(self, staging_directory: Path) -> None:
        new_records: FileRecords = {
            path.relative_to(staging_directory).as_posix(): compute_digest(path)
            for path in staging_directory.rglob("*")
            if path.is_file()
        }
        self.validate(new_records)
        old_records = {name: digest for name, digest in self._read_records().items() if name not in new_records}
        retained_records = {
            name: digest for name, digest in old_records.items() if digest is None or self.is_protected(name)
        }
        self._write_records(retained_records | new_records, staging_directory)
        for directory in {(self.path / name).parent for name in new_records}:
            directory.mkdir(parents=True, exist_ok=True)
        # Only renames and deletions follow, and those succeed on a full disk.
        with defer_interrupts():
            for name in [*new_records, MANIFEST_FILE]:
                (staging_directory / name).replace(self.path / name)
            for name in old_records.keys() - retained_records.keys():
                path = self.path / name
                if path.is_file() and compute_digest(path) == old_records[name]:
                    path.unlink()

    def _read_records(self) -> FileRecords:
        return _read_manifest(self.path).get(self.command, {})

    def _write_records(self, records: FileRecords, target_directory: Path) -> None:
        files = _read_manifest(self.path) | {self.command: records}
        write_json(target_directory / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "files": files})


def validate_output_file(path: Path, command: str, overwrite: bool) -> None:
    """Raise CoalError unless `path` is absent, or `command` wrote it and `overwrite` is set."""
    OutputDirectory(path.parent, command, overwrite, lambda name: True).validate([path.name])


@contextmanager
def stage_file(path: Path, command: str, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, for a command whose output is one file.

    The directory is not locked, so several commands can write different files into it at the same time.
    """
    validate_output_file(path, command, overwrite)
    with write_atomically(path) as temporary_path:
        yield temporary_path
        validate_output_file(path, command, overwrite)
    output = OutputDirectory(path.parent, command)
    output._write_records(output._read_records() | {path.name: compute_digest(path)}, path.parent)


def list_recorded_files(directory: Path, command: str) -> list[Path]:
    """Return the files that the manifest of `directory` records for `command`."""
    records = _read_manifest(directory).get(command, {})
    return [directory / name for name, digest in records.items() if digest is not None]


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it however the process ends."""
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CoalError(f"{directory}: another run is writing there; wait for it, or choose another output") from None
    try:
        yield
    finally:
        lock.release()


def _read_manifest(directory: Path) -> dict[str, FileRecords]:
    """Return the file records of each command, without those that point outside `directory`."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return {}
    manifest = read_json(path)
    try:
        validate_format_version(path, manifest["format_version"], FORMAT_VERSION)
        return {
            command: {name: digest for name, digest in records.items() if {"..", "/"}.isdisjoint(Path(name).parts)}
            for command, records in manifest["files"].items()
        }
    except (KeyError, TypeError, AttributeError):
        raise CoalError(f"{path}: the manifest is damaged; delete it") from None


def _make_conflict_error(path: Path, reason: str) -> CoalError:
    return CoalError(f"{path}: {reason}, and would be replaced; move it away or choose another output")
