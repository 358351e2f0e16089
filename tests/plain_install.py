"""A command line that runs coal-d2 as after a plain `pip install`: without torch, and failing on network access."""

import sys

_SCRIPT = """
import os
import sys
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec


def find_spec_without_torch(name, *args):
    return None if name in ("torch", "detectron2") else find_spec(name, *args)


def exit_on_network_access(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)


PathFinder.find_spec = find_spec_without_torch
sys.addaudithook(exit_on_network_access)

from coal_d2.cli.main import main

main()
"""
WITHOUT_TORCH = [sys.executable, "-c", _SCRIPT]
