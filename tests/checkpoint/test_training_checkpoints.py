import errno
import math
from pathlib import Path

import pytest
from toy_training import LinearLossModel, make_trainer

from coal_d2 import CoalError
from coal_d2.checkpoint.training_checkpoints import Checkpointer, list_checkpoints, read_last_checkpoint


@pytest.fixture
def checkpointer(tmp_path):
    """A checkpointer that has saved after 1, 2 and 3 iterations."""
    trainer = make_trainer()
    checkpointer = Checkpointer(tmp_path, trainer.model, LinearLossModel(), trainer, ["coal"])
    for iteration_count in (1, 2, 3):
        checkpointer.save(iteration_count)
    return checkpointer


def test_only_the_newest_checkpoints_remain(checkpointer, tmp_path):
    assert [path.name for path in list_checkpoints(tmp_path)] == ["model_0000002.pth", "model_0000003.pth"]
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000003.pth"


def test_truncated_checkpoint_falls_back_to_the_previous_one(checkpointer, tmp_path, caplog):
    path = tmp_path / "model_0000003.pth"
    path.write_bytes(path.read_bytes()[:500])
    assert read_last_checkpoint(tmp_path)["iteration_count"] == 2
    assert "falling back" in caplog.text


def test_diverged_weights_are_not_saved(checkpointer, tmp_path):
    checkpointer.model.weight.data.fill_(math.nan)
    checkpointer.save(4)
    assert read_last_checkpoint(tmp_path)["iteration_count"] == 3


def test_full_disk_leaves_the_directory_unchanged(checkpointer, tmp_path, monkeypatch):
    def write_partially(path, content):
        with path.open("wb") as stream:
            stream.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    paths = sorted(tmp_path.iterdir())
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space"):
        checkpointer.save(3)
    assert sorted(tmp_path.iterdir()) == paths
    assert read_last_checkpoint(tmp_path)["iteration_count"] == 3


def test_checkpoint_of_other_classes_is_rejected(checkpointer, tmp_path):
    with pytest.raises(CoalError, match="was trained on wood"):
        checkpointer.restore(read_last_checkpoint(tmp_path) | {"classes": ["wood"]})


def test_periodic_checkpoints_are_archived_up_to_a_limit(tmp_path):
    trainer = make_trainer()
    checkpointer = Checkpointer(
        tmp_path, trainer.model, trainer.model, trainer, ["coal"], archive_period=3, max_archived=2
    )
    for iteration_count in range(12):
        checkpointer.save(iteration_count)
    assert [int(path.stem[-2:]) for path in list_checkpoints(tmp_path)] == [6, 9, 10, 11]
