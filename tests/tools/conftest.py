import importlib

import pytest
from helpers import ROOT


@pytest.fixture
def import_tool(monkeypatch):
    """Return a function that imports a script by its name, with its directory on the path as when it is run."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.syspath_prepend(ROOT / "tools" / "bench")
    return importlib.import_module
