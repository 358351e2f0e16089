"""Dataset names and process helpers that the benchmarks share."""

import subprocess
import sys
from pathlib import Path
from typing import Any

type Row = dict[str, Any]  # one row of a printed table, by column heading

BENCH_DIRECTORY = Path(__file__).parent
PEERS_PYTHON = BENCH_DIRECTORY.parent.parent / ".peers/bin/python"

# The subdirectories of --sets, which docs/benchmarks.md describes.
COMPOSITE = "coal-gangue-composite"
COAL_REAL = "coal-real"
MUCK = "belt-muck"
ROCK = "belt-rock"
SORTING = "belt-sorting"
TRAMP = "belt-tramp"


def run_cli(*args: object) -> str:
    """Run `coal-d2` in a new process, as a user does, and return its stdout."""
    command = [sys.executable, "-m", "coal_d2", *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_memory_megabytes(field_name: str) -> float:
    """Return a field of /proc/self/status: VmRSS for the resident memory, or VmHWM for its peak."""
    kilobytes = Path("/proc/self/status").read_text().split(f"{field_name}:")[1].split()[0]
    return int(kilobytes) / 1024
