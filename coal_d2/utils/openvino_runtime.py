"""Access to OpenVINO, for inference and for verifying an export."""

import os
import threading
from typing import Any

# OpenVINO's binding initializes C++ statics on first use, and releases the GIL while it holds their guard. A second
# thread then waits for the guard while holding the GIL, which deadlocks. So first runs are serialized.
FIRST_RUN_LOCK = threading.Lock()


def create_openvino_core() -> Any:
    """Import OpenVINO with its telemetry disabled, and return a new `openvino.Core`."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino.Core()
