"""Training checkpoints, which survive a kill at any moment and never run code when they are loaded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.engine import TrainerBase
from torch import nn

from coal_d2.checkpoint.migrations import CHECKPOINT_VERSION, list_legacy_checkpoints, migrate_checkpoint
from coal_d2.checkpoint.model_file import load_state_strict
from coal_d2.checkpoint.weight_files import read_pth, write_pth
from coal_d2.io.files import write_bytes
from coal_d2.io.listing import get_natural_sort_key
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)
CHECKPOINT_PATTERN = f"model_{7 * '[0-9]'}.pth"
LAST_CHECKPOINT_FILE = "last_checkpoint"
_RECENT_CHECKPOINT_COUNT = 2  # so that a damaged one has a predecessor


@dataclass(frozen=True)
class Checkpointer:
    """Save and restore the full state of a run.

    Attributes:
        trainer: its state includes the optimizer and the hooks.
        archive_period: besides the two newest checkpoints, retain those at multiples of this many iterations.
        max_archived: the number of those to retain, or None for all.
    """

    directory: Path
    model: nn.Module
    average_model: nn.Module
    trainer: TrainerBase
    classes: Sequence[str]
    archive_period: int = 0
    max_archived: int | None = None

    def save(self, iteration_count: int) -> None:
        """Write the checkpoint after `iteration_count` iterations, unless the weights have diverged."""
        if not has_finite_weights(self.model):
            return  # the next iteration reports the NaN, and the earlier checkpoints remain
        checkpoint = {
            "format_version": CHECKPOINT_VERSION,
            "iteration_count": iteration_count,
            "classes": list(self.classes),
            "model": self.model.state_dict(),
            "average": self.average_model.state_dict(),
            "trainer": self.trainer.state_dict(),
            "trainable_keys": [name for name, parameter in self.model.named_parameters() if parameter.requires_grad],
        }
        path = self.directory / f"model_{iteration_count:07d}.pth"
        write_pth(path, checkpoint)
        write_bytes(self.directory / LAST_CHECKPOINT_FILE, path.name.encode())
        self._delete_old_checkpoints(iteration_count)

    def _delete_old_checkpoints(self, iteration_count: int) -> None:
        paths = {int(path.stem.removeprefix("model_")): path for path in list_checkpoints(self.directory)}
        counts = [count for count in paths if count <= iteration_count]
        archived_counts = [count for count in counts if self.archive_period and count % self.archive_period == 0]
        if self.max_archived:
            archived_counts = archived_counts[-self.max_archived :]
        for count in counts[:-_RECENT_CHECKPOINT_COUNT]:
            if count not in archived_counts:
                paths[count].unlink()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Load the result of `read_last_checkpoint`."""
        classes = checkpoint["classes"] or self.classes
        if tuple(classes) != tuple(self.classes):
            raise CoalError(f"{self.directory}: was trained on {', '.join(classes)}; resume it with the same data")
        try:
            load_state_strict(self.model, checkpoint["model"], self.directory)
            load_state_strict(self.average_model, checkpoint["average"], self.directory)
            self.trainer.load_state_dict(checkpoint["trainer"])
        except (CoalError, ValueError):
            raise CoalError(
                f"{self.directory}: its checkpoint has another model or optimizer; resume without changing those"
            ) from None


def restore_frozen_layers(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Freeze the same layers as the checkpoint's run. Call this before the optimizer is built.

    A backbone unfreezes the layers that its first `load_state_dict` has no weights for.
    """
    trainable_keys = set(checkpoint["trainable_keys"])
    model_state = model.state_dict()
    frozen_state = {
        key: tensor
        for key, tensor in checkpoint["model"].items()
        if key not in trainable_keys and key in model_state and tensor.shape == model_state[key].shape
    }
    model.load_state_dict(frozen_state, strict=False)


def has_finite_weights(model: nn.Module) -> bool:
    """Return whether no parameter or buffer is NaN or infinite."""
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the numbered checkpoints in `directory`, oldest first."""
    return sorted(directory.glob(CHECKPOINT_PATTERN), key=get_natural_sort_key)


def read_last_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the newest checkpoint that is intact, in the current format, or None if `directory` has none."""
    paths = list_checkpoints(directory) + list_legacy_checkpoints(directory)
    for path in reversed(paths):
        try:
            checkpoint = read_pth(path)
        except CoalError as error:
            logger.warning("%s; falling back to the previous checkpoint", error)
            continue
        logger.info("Resuming from %s", path)
        return migrate_checkpoint(checkpoint, path)
    if paths:
        raise CoalError(f"{directory}: no checkpoint is intact; start a new run with MODEL.WEIGHTS set to its model")
    return None
