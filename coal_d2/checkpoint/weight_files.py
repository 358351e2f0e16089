"""Reads .pth and .pkl weight files without executing any code in them."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coal_d2.io.files import write_bytes
from coal_d2.utils.errors import CoalError

# The globals that pickled NumPy arrays and scalars refer to. NumPy 2 renamed `numpy.core` to `numpy._core`.
_ALLOWED_GLOBALS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return super().find_class(module, name)


def write_pth(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` atomically, in the format of `torch.save`."""
    # Serialize in memory: when writing to a file, torch reports a full disk as an unspecific RuntimeError.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    write_bytes(path, buffer.getvalue())


def read_pth(path: Path) -> dict[str, Any]:
    """Read a file that `torch.save` wrote, onto the CPU.

    Raises:
        CoalError: if the file is missing or corrupt, or contains objects other than tensors and plain values.
    """
    try:
        _verify_checksums(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except FileNotFoundError:
        raise CoalError(f"{path}: not found") from None
    except (RuntimeError, EOFError, OSError, ValueError, LookupError, TypeError, pickle.PickleError, zipfile.error):
        raise CoalError(
            f"{path}: truncated, or contains more than tensors and plain values; use another checkpoint"
        ) from None


def _verify_checksums(path: Path) -> None:
    """Verify the CRC of each member of a zip-format file, which `torch.load` does not do."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        corrupt_member = archive.testzip()
    if corrupt_member is not None:
        raise zipfile.BadZipFile(f"CRC mismatch in {corrupt_member}")


def read_pkl(path: Path) -> dict[str, Any]:
    """Read a model zoo file into the layout that Detectron2's checkpointer uses.

    Returns:
        A dict whose "model" maps names to tensors. Its "matching_heuristics" is true if those names are not a
        Detectron2 model's, as in an ImageNet backbone.

    Raises:
        CoalError: if the file is corrupt, or contains objects other than arrays and plain values.
    """
    try:
        with path.open("rb") as file:
            checkpoint = _RestrictedUnpickler(file, encoding="latin1").load()
        if "model" not in checkpoint or "__author__" not in checkpoint:
            blobs = checkpoint.get("blobs", checkpoint)
            checkpoint = {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}
        tensors = {}
        for name, array in checkpoint["model"].items():
            if not name.endswith("_momentum"):
                tensors[name] = torch.tensor(np.asarray(array))
        return checkpoint | {"model": tensors}
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise CoalError(f"{path}: truncated, or contains more than arrays ({error}); use a model zoo file") from None
