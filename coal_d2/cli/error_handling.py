"""Logging setup and error reporting for every entry point."""

import errno
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from coal_d2.utils.errors import CoalError
from coal_d2.utils.redaction import RedactingStream

_INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT.value
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _SingleLineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + sanitize_text(record.getMessage())


def sanitize_text(text: object) -> str:
    """Replace non-printable characters with spaces, so that a file or class name cannot control the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(text))


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Configure the process for command-line use, and exit with one line on stderr after a user error."""
    _configure_libraries()
    _configure_streams()
    _configure_logging()
    try:
        yield
    except CoalError as error:
        sys.exit(f"error: {sanitize_text(error)}")
    except BrokenPipeError:
        # Otherwise Python reports the broken pipe again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"error: {_format_os_error(error)}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_STATUS)


def _configure_libraries() -> None:
    # The messages of OpenCV and Pillow would duplicate those of CoalError.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # Detectron2's anchor generator, its model zoo and fvcore trigger these, and a user can do nothing about them.
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    warnings.filterwarnings("ignore", "`torch.jit.script` is not supported")
    # By default torch's OpenMP threads spin-wait for 200 ms. With one other busy process, that makes a training
    # step many times slower.
    os.environ.setdefault("KMP_BLOCKTIME", "200us")


def _configure_streams() -> None:
    redacting_stream = RedactingStream(sys.stderr, sys.argv[1:])
    if redacting_stream.replacements:
        # Never restored, because Python prints the message of SystemExit after every context manager has exited.
        sys.stderr = redacting_stream
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name may be outside the terminal's encoding.


def _configure_logging() -> None:
    logging.raiseExceptions = False  # On a full disk the log file fails too, and the command reports the cause.
    handler = logging.StreamHandler()
    handler.setFormatter(_SingleLineFormatter())
    logger = logging.getLogger("coal_d2")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _format_os_error(error: OSError) -> str:
    message = str(error.strerror or error)
    if error.filename:
        message = f"{sanitize_text(error.filename)}: {message}"
    if error.errno in _DISK_FULL_ERRNOS:
        message += "; files saved earlier are intact. Free some space and run again (training: with --resume)"
    return message
