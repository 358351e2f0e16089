"""Redaction of the credentials in camera URLs."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

# A URL of a remote resource, or `user:password@host` without a scheme.
_URL_PATTERN = re.compile(r"\b(?!file:|detectron2:)[a-z][a-z0-9+]+://.*|[^\s/=:]+:.+@.+", re.IGNORECASE | re.DOTALL)
_CREDENTIALS_PATTERN = re.compile(r"[^/]*:[^/]+@")


def redact_url(source: str) -> str:
    """Return only the scheme and host of a URL. The path of an existing file is returned unchanged.

    Cameras accept passwords in the user information, in the path and in the query, so all three are removed.
    """
    scheme, separator, remainder = source.partition("://")
    if not separator:
        return source if Path(source).exists() else source.rpartition("@")[2]
    user_info, _, location = remainder.rpartition("@")
    if any(delimiter in user_info for delimiter in "/?#"):
        return f"{scheme}://..."  # The boundary between the password and the host is ambiguous.
    host = re.split(r"[/?#]", location)[0]
    return f"{scheme}://{host}"


class RedactingStream:
    """A wrapper of a text stream that redacts known URLs in everything written to it.

    Args:
        stream: the stream to write to.
        arguments: the command-line arguments, any of which may contain a URL.

    Attributes:
        replacements: maps each sensitive string to its redacted form. It is empty if no argument has a URL.
    """

    def __init__(self, stream: TextIO, arguments: Iterable[str]) -> None:
        self._stream = stream
        urls = [match[0] for argument in arguments if (match := _URL_PATTERN.search(argument))]
        self.replacements: dict[str, str] = {}
        for url in urls:
            # `Path` collapses the double slash, and `repr` adds escapes.
            for variant in (url, str(Path(url))):
                self.replacements[variant] = redact_url(url)
                self.replacements[repr(variant)[1:-1]] = redact_url(url)
        for url in urls:
            if credentials := _CREDENTIALS_PATTERN.search(url):
                self.replacements[credentials[0]] = ""

    def write(self, text: str) -> int:
        for sensitive_text, redacted_text in self.replacements.items():
            text = text.replace(sensitive_text, redacted_text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Click would write to it directly and bypass the redaction.
            raise AttributeError(name)
        return getattr(self._stream, name)
