"""A run's output directory: its file names, its protection by `OutputDirectory`, and its log."""

import logging
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

from detectron2.utils import comm

from coal_d2.checkpoint.migrations import has_run_config, list_unrecorded_patterns
from coal_d2.checkpoint.model_file import CONFIG_FILE, FINAL_WEIGHTS_FILE
from coal_d2.checkpoint.training_checkpoints import CHECKPOINT_PATTERN, LAST_CHECKPOINT_FILE, list_checkpoints
from coal_d2.io.output import LOCK_FILE, MANIFEST_FILE, OutputDirectory, lock_directory
from coal_d2.processing.model_spec import MODEL_FILE
from coal_d2.training.hooks.metric_writer import METRICS_FILE
from coal_d2.utils.errors import CoalError
from coal_d2.utils.signals import defer_interrupts

logger = logging.getLogger(__name__)
LOG_FILE = "log.txt"
NARROW_RUN_DIRECTORY = "narrow"
_REPLACEMENT_DIRECTORY = "replacement"

_TRAINING_PATTERNS = (
    CONFIG_FILE,
    METRICS_FILE,
    MODEL_FILE,
    FINAL_WEIGHTS_FILE,
    LAST_CHECKPOINT_FILE,
    CHECKPOINT_PATTERN,
    "events.out.tfevents.*",
)
_EVALUATION_PATTERNS = (
    "inference/report.json",
    "inference/coco_instances_results.json",
    "inference/pr_curve.png",
    "inference/confusion_matrix.png",
    "inference/training_curves.png",
)
_RUN_PATTERNS = (*_TRAINING_PATTERNS, *_EVALUATION_PATTERNS)
_NARROW_RUN_PATTERNS = tuple(f"{NARROW_RUN_DIRECTORY}/{pattern}" for pattern in (*_RUN_PATTERNS, LOG_FILE))


@dataclass(frozen=True)
class RunDirectory:
    """The directory in which a run trains.

    Attributes:
        output_path: the directory that the user named.
        path: `output_path`, or with `overwrite` a subdirectory whose files replace the earlier run's when the new
            run has finished.
        is_resumed: whether `path` has a run to continue.
    """

    output_path: Path
    path: Path
    is_resumed: bool

    @classmethod
    def select(cls, output_path: Path, resume: bool, overwrite: bool) -> "RunDirectory":
        """Choose where to train. Raises CoalError if the run would replace a file that it may not replace."""
        has_earlier_run = _has_run(output_path)
        replacement_path = output_path / _REPLACEMENT_DIRECTORY
        if resume and has_run_config(replacement_path):
            return cls(output_path, replacement_path, is_resumed=True)
        if not has_earlier_run:
            return cls(output_path, output_path, is_resumed=False)
        if not (resume or overwrite):
            raise CoalError(f"{output_path}: has an earlier run; add --resume or --overwrite, or choose another output")
        if _has_run(replacement_path) and resume:  # a LazyConfig run, which has no config.yaml
            return cls(output_path, replacement_path, is_resumed=True)
        if resume:
            has_model = (output_path / MODEL_FILE).exists()
            if has_model and not list_checkpoints(output_path):
                raise CoalError(f"{output_path}: has a model but no checkpoint to resume; choose another output")
            return cls(output_path, output_path, is_resumed=True)
        return cls(output_path, replacement_path, is_resumed=False)

    @contextmanager
    def open(self, has_narrow_run: bool = False, earlier_records: Sequence[logging.LogRecord] = ()) -> Iterator[None]:
        """Lock the directory, claim the run's files, and copy the log to log.txt.

        Args:
            has_narrow_run: whether the run also writes the subdirectory NARROW_RUN_DIRECTORY.
            earlier_records: the result of `capture_log`, which log.txt begins with.
        """
        with ExitStack() as stack:
            comm.synchronize()  # every process has read the directory before it changes
            if comm.is_main_process():
                stack.enter_context(lock_directory(self.output_path))
                self._claim_files(has_narrow_run)
            comm.synchronize()
            with log_to_file(self.path, earlier_records):
                if self.path != self.output_path:
                    logger.info("The earlier run remains until this one, in %s, has finished", self.path)
                yield
            if comm.is_main_process() and self.path != self.output_path:
                self._replace_earlier_run()

    def _claim_files(self, has_narrow_run: bool) -> None:
        narrow_patterns = _NARROW_RUN_PATTERNS if has_narrow_run else ()
        if not self.is_resumed:
            if self.path == self.output_path and _has_run(self.path):
                raise CoalError(f"{self.path}: another run has started there; choose another output")
            for directory in (self.output_path, self.path):
                _validate_files(directory, narrow_patterns)
            _delete_run_files(self.path)
        OutputDirectory(self.path, "train").claim((*_RUN_PATTERNS, *narrow_patterns))

    def _replace_earlier_run(self) -> None:
        replacement = OutputDirectory(self.path, "train")
        names = replacement.find_files((*replacement.list_claims(), LOG_FILE))
        OutputDirectory(self.output_path, "train").claim(replacement.list_claims())
        with defer_interrupts():
            _delete_run_files(self.output_path)
            for name in names:
                (self.output_path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).replace(self.output_path / name)
        other_files = [path for path in self.path.rglob("*") if path.is_file()]
        if all(path.name in (LOCK_FILE, MANIFEST_FILE) for path in other_files):
            shutil.rmtree(self.path)


@contextmanager
def open_for_evaluation(directory: Path) -> Iterator[None]:
    """Claim only the evaluation results in `directory`, and copy the log to log.txt."""
    if comm.is_main_process():
        _validate_files(directory, _EVALUATION_PATTERNS)
        OutputDirectory(directory, "train").claim(_EVALUATION_PATTERNS)
    with log_to_file(directory):
        yield


@contextmanager
def capture_log() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that receives the records which are logged before log.txt may be written."""
    handler = BufferingHandler(capacity=sys.maxsize)
    package_logger = logging.getLogger("coal_d2")
    package_logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        package_logger.removeHandler(handler)


@contextmanager
def log_to_file(directory: Path, earlier_records: Sequence[logging.LogRecord] = ()) -> Iterator[None]:
    """Append the main process's log to log.txt in `directory`. The other processes log only errors."""
    package_logger = logging.getLogger("coal_d2")
    with ExitStack() as stack:
        stack.callback(package_logger.setLevel, package_logger.level)
        package_logger.setLevel(logging.INFO if comm.is_main_process() else logging.ERROR)
        if comm.is_main_process():
            handler = logging.FileHandler(directory / LOG_FILE, encoding="utf-8", errors="backslashreplace")
            handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%m/%d %H:%M:%S"))
            for record in earlier_records:
                handler.handle(record)
            package_logger.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(package_logger.removeHandler, handler)
        yield


def _has_run(directory: Path) -> bool:
    """Return whether `directory` has a run's files. Raises CoalError if they are someone else's."""
    _validate_files(directory, _RUN_PATTERNS)
    output = OutputDirectory(directory, "train")
    config_path = directory / CONFIG_FILE
    # The manifest is hidden, so its claims can outlive their run and match the files of another trainer.
    if CONFIG_FILE in output.list_claims() and config_path.exists() and not has_run_config(directory):
        raise CoalError(f"{config_path}: was not written by coal-d2, and would be replaced; choose another output")
    return bool(output.find_files(_TRAINING_PATTERNS))


def _validate_files(directory: Path, patterns: tuple[str, ...]) -> None:
    if directory.is_file():
        raise CoalError(f"{directory}: is a file, but a directory is required; choose another output")
    output = OutputDirectory(directory, "train")
    names = set(output.find_files(patterns))
    if CONFIG_FILE not in output.list_claims():
        names -= set(output.find_files(list_unrecorded_patterns(directory)))
    output.validate(sorted(names))


def _delete_run_files(directory: Path) -> None:
    output = OutputDirectory(directory, "train")
    # The config goes last, so that a kill leaves a directory that is still known to be a run's.
    for name in reversed(output.find_files(dict.fromkeys((*_RUN_PATTERNS, *output.list_claims())))):
        (directory / name).unlink()
