"""Create a conda environment from a specification file, without conda."""

import argparse
import asyncio
import os
import sys
from pathlib import Path


async def create_environment(spec_file: Path, prefix: Path) -> None:
    """Solve the conda dependencies of `spec_file`, and install them into the directory `prefix`."""
    import yaml
    from rattler import VirtualPackage, install, solve

    spec = yaml.safe_load(spec_file.read_text())
    packages = [entry for entry in spec["dependencies"] if isinstance(entry, str)]
    records = await solve(spec["channels"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix.resolve(), show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec_file", type=Path, help="such as environment.yml")
    parser.add_argument("prefix", type=Path, help="the environment's directory")
    args = parser.parse_args()
    asyncio.run(create_environment(args.spec_file, args.prefix))
    os._exit(0)  # rattler's threads can abort the interpreter during shutdown, which would fail the setup


if __name__ == "__main__":
    main()
