"""Import of the user's modules that register custom model components."""

import importlib
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from coal_d2.utils.errors import CoalError

_imported_modules: list[str] = []


def import_custom_modules(names: Iterable[str]) -> None:
    """Import each module once, so that its registrations take effect.

    Args:
        names: dotted module names that are installed or importable from the working directory, or paths of
            `.py` files. The working directory, or the file's directory, is appended to `sys.path`.

    Raises:
        CoalError: a module does not exist, or raises an exception when it is imported.
    """
    for name in names:
        if name.endswith(".py"):
            module_name = _make_file_importable(name)
        else:
            _append_search_path(Path.cwd())
            module_name = name
        try:
            importlib.import_module(module_name)
        except Exception as error:
            raise CoalError(f"--custom-imports {name}: {_describe_import_error(module_name, error)}") from error
        if module_name not in _imported_modules:
            _imported_modules.append(module_name)


def get_custom_modules() -> tuple[str, ...]:
    """Return the names of the custom modules imported so far.

    A `multiprocessing` child inherits `sys.path`, so it can pass these names to `import_custom_modules`.
    """
    return tuple(_imported_modules)


def _append_search_path(directory: Path) -> None:
    # Appended and not prepended, so that the user's files cannot shadow a dependency.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _make_file_importable(file_name: str) -> str:
    """Add the directory of a `.py` file to `sys.path`, and return the file's module name."""
    path = Path(file_name).resolve()
    if not path.is_file():
        raise CoalError(f"--custom-imports {file_name}: file not found; check the path")
    if "." in path.stem or path.stem == "__main__":
        raise CoalError(f"--custom-imports {file_name}: '{path.stem}' is not a valid module name; rename the file")
    _append_search_path(path.parent)
    spec = find_spec(path.stem)
    if spec is None or spec.origin is None or Path(spec.origin).resolve() != path:
        raise CoalError(f"--custom-imports {file_name}: another module is named '{path.stem}'; rename the file")
    return path.stem


def _describe_import_error(module_name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        return "module not found; pass a name that is importable from the working directory, or a .py file"
    message = " ".join(str(error).split())
    return f"importing it raised {type(error).__name__}: {message}; fix the module"
