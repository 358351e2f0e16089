"""A cache of the bundles that are exported when a model file is first used.

A bundle's key covers everything that determines its graphs: the model file, this package's modeling and export code,
and the source of each user module that defines part of the network.
"""

import hashlib
import logging
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from coal_d2 import __version__
from coal_d2.checkpoint.bundle_manifest import MANIFEST_FILE
from coal_d2.io.files import compute_digest, get_cache_directory
from coal_d2.utils.errors import require_detectron2

logger = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_EXPORT_PACKAGES = ("checkpoint", "export", "modeling", "processing")
_MODULE_LIST_FILE = "custom_modules.txt"
_KEY_LENGTH = 32


def get_cached_bundle(model_path: Path, required: bool) -> Path | None:
    """Return the bundle of a model file, exporting it on a cache miss.

    Args:
        model_path: a .safetensors or .pth file.
        required: if False, a model that cannot be exported, or an unwritable cache, logs a warning and returns None.
    """
    entry_directory = get_cache_directory() / f"{__version__}-{_compute_key(_list_source_files(model_path))}"
    bundle_directory = _find_bundle(entry_directory)
    if bundle_directory is not None:
        return bundle_directory

    require_detectron2(f"{model_path}: opening this, unlike a bundle from `coal-d2 export`,")
    from coal_d2.export.graphs import NotExportableError

    try:
        return _export_into_cache(model_path, entry_directory)
    except NotExportableError as error:
        if required:
            raise
        logger.warning("%s (falling back to it now, which is slower)", error)
    except OSError:
        if required:
            raise
        logger.warning(
            "%s cannot be written, so the slower torch backend is used; set COAL_D2_CACHE", entry_directory.parent
        )
    return None


def _list_source_files(model_path: Path) -> list[Path]:
    paths = [model_path]
    config_path = model_path.with_name("config.yaml")
    if model_path.suffix == ".pth" and config_path.is_file():  # a training checkpoint relies on it
        paths.append(config_path)
    for package in _EXPORT_PACKAGES:
        paths += sorted((_PACKAGE_DIRECTORY / package).rglob("*.py"))
    return paths


def _compute_key(paths: Iterable[Path]) -> str:
    digests = "".join(compute_digest(path) for path in paths)
    return hashlib.sha256(digests.encode()).hexdigest()[:_KEY_LENGTH]


def _compute_module_key(module_names: Iterable[str]) -> str | None:
    """Return a key of the modules' source files, or None if one is not imported or has no file."""
    paths = []
    for name in module_names:
        file_name = getattr(sys.modules.get(name), "__file__", None)
        if file_name is None or not Path(file_name).is_file():
            return None
        paths.append(Path(file_name))
    return _compute_key(paths)


def _find_bundle(entry_directory: Path) -> Path | None:
    """Return the bundle of this cache entry that was exported with the custom modules as they are now."""
    for manifest_path in entry_directory.glob(f"*/{MANIFEST_FILE}"):
        bundle_directory = manifest_path.parent
        module_list_path = bundle_directory / _MODULE_LIST_FILE
        if not module_list_path.is_file():
            continue
        if bundle_directory.name == _compute_module_key(module_list_path.read_text().split()):
            return bundle_directory
    return None


def _export_into_cache(model_path: Path, entry_directory: Path) -> Path:
    from coal_d2.checkpoint.model_file import load_models
    from coal_d2.export.bundle import write_bundle
    from coal_d2.export.custom_modules import find_custom_modules
    from coal_d2.export.graphs import NotExportableError

    models = load_models(model_path)
    module_names = find_custom_modules(models)
    module_key = _compute_module_key(module_names)
    if module_key is None:  # as in a notebook
        raise NotExportableError(
            f"{model_path}: part of its network has no source file, so its export cannot be cached; use --backend torch"
        )
    bundle_directory = entry_directory / module_key
    entry_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry_directory.parent) as temporary_directory:
        staged_bundle = Path(temporary_directory, "bundle")
        write_bundle(models, model_path, staged_bundle)
        (staged_bundle / _MODULE_LIST_FILE).write_text("\n".join(module_names))
        entry_directory.mkdir(exist_ok=True)
        with suppress(OSError):  # another process finished the same export first
            staged_bundle.rename(bundle_directory)
    return bundle_directory
