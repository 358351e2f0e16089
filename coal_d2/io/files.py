"""Text file reading with one-line errors, and atomic file writing."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml
from platformdirs import user_cache_path

from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_label_file

# In order of preference, because a list of class names or a table's header is plausible in several encodings.
# GB18030, which includes GBK, follows Windows-1252 because it also decodes "µm" as one Chinese character.
_DETECTED_ENCODINGS = ["utf_32", "utf_16", "gb2312", "cp1252", "gb18030", "cp1251"]


def get_cache_directory() -> Path:
    """Return $COAL_D2_CACHE, or the platform's cache directory for this package."""
    return Path(os.environ.get("COAL_D2_CACHE") or user_cache_path("coal_d2"))


def read_text(path: Path) -> str:
    """Read a text file in UTF-8 or one of `_DETECTED_ENCODINGS`, without its byte order mark."""
    check_label_file(path)
    with suppress(UnicodeDecodeError):
        # Detection takes valid UTF-8 with many symbols, such as a password, for a code page.
        return path.read_text(encoding="utf-8-sig")
    matches = charset_normalizer.from_path(path, cp_isolation=_DETECTED_ENCODINGS)
    for encoding in _DETECTED_ENCODINGS:
        if any(encoding in match.could_be_from_charset for match in matches):
            return path.read_text(encoding=encoding)
    raise CoalError(f"{path}: not text in a known encoding; save it again as UTF-8")


def read_json(path: Path) -> Any:
    """Read a JSON file. A syntax error raises CoalError."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CoalError(f"{path}: not valid JSON ({error}); fix it or export it again") from None


def read_yaml(path: Path, loader: type = yaml.SafeLoader) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping. Any other content raises CoalError."""
    try:
        content = yaml.load(read_text(path), loader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise CoalError(f"{path}: not plain YAML ({reason}); fix it") from None
    if not isinstance(content, dict):
        raise CoalError(f"{path}: expected lines of `key: value`")
    return content


def compute_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def validate_format_version(source: object, version: object, max_version: int) -> int:
    """Return `version` as an integer, or raise CoalError naming `source` unless it is in [1, `max_version`]."""
    if str(version) not in map(str, range(1, max_version + 1)):
        raise CoalError(f"{source}: format version {version}, but this coal_d2 reads up to {max_version}; upgrade it")
    return int(str(version))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, that file is flushed to disk and replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically, creating its parent directories."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write a UTF-8 JSON file atomically. NaN and infinity raise ValueError."""
    text = json.dumps(content, ensure_ascii=False, indent=indent, allow_nan=False)
    # The surrogates in a file name that is not UTF-8 become JSON escapes.
    write_bytes(path, text.encode(errors="backslashreplace"))
