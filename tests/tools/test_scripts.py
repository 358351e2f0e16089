import sys

import pytest
from helpers import ROOT, run_command

SCRIPTS = sorted(path for path in (ROOT / "tools").rglob("*.py") if '"__main__"' in path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_script_prints_its_usage(script):
    process = run_command(script, "--help", command=[sys.executable])
    assert "usage:" in process.stdout.lower()
