import sys

import pytest

from coal_d2.utils import imports
from coal_d2.utils.errors import CoalError
from coal_d2.utils.imports import get_custom_modules, import_custom_modules


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(imports, "_imported_modules", [])
    (tmp_path / "custom_project").mkdir()
    yield
    for name in list(sys.modules):
        if name.startswith("custom_"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("argument", "module_name"),
    [
        ("custom_project.custom_block", "custom_project.custom_block"),
        ("custom_project/custom_block.py", "custom_block"),
    ],
)
def test_module_is_imported_once(argument, module_name, tmp_path, capsys):
    (tmp_path / "custom_project/custom_block.py").write_text("print('registered')")
    import_custom_modules([argument, argument])
    assert capsys.readouterr().out == "registered\n"
    assert get_custom_modules() == (module_name,)


@pytest.mark.parametrize(
    ("argument", "source", "message"),
    [
        ("custom_missing.block", None, "module not found"),
        ("custom_missing.py", None, "file not found"),
        ("custom_block.py", "import custom_dependency", "ModuleNotFoundError: No module named 'custom_dependency'"),
        ("custom_block.py", "raise ValueError('first\\nsecond')", "ValueError: first second"),
        ("custom_block.py", "def", "SyntaxError"),
        ("json.py", "", "another module is named 'json'"),
        ("custom_block.v2.py", "", "not a valid module name"),
    ],
)
def test_import_failure_is_one_line_error(argument, source, message, tmp_path):
    if source is not None:
        (tmp_path / argument).write_text(source)
    with pytest.raises(CoalError, match=f"^--custom-imports {argument}: .*{message}.*$"):
        import_custom_modules([argument])
