"""The interface that GraphBackend needs from a library that runs graphs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coal_d2.processing.tiling import allocate_array
from coal_d2.utils.cpu import get_cpu_count
from coal_d2.utils.errors import CoalError


class Engine(ABC):
    """Runs one model's graphs by name.

    Its arrays are NumPy arrays, unless it overrides `to_numpy`, `allocate`, `build_table` and `pool`.
    """

    name: str

    @abstractmethod
    def run(self, graph_name: str, inputs: Any) -> Sequence[Any]:
        """Return the graph's outputs, which are valid until its next run."""

    def copy_for_worker(self, worker_count: int) -> "Engine | None":
        """Return an engine for the same graphs that uses `1 / worker_count` of the cores, or None if unsupported."""
        return None

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def allocate(self, template: Any, shape: tuple[int, ...]) -> Any:
        """Return an uninitialized array with the type and device of `template`."""
        return allocate_array(template, shape)

    def build_table(self, levels: Sequence[Any]) -> Any:
        """Flatten (h, w, C) feature maps into the (cells, C) table that RoiSampler indexes."""
        tables = [level.reshape(-1, level.shape[2]) for level in levels]
        return tables[0] if len(tables) == 1 else np.concatenate(tables)

    def pool(self, table: Any, rows: np.ndarray, weights: np.ndarray) -> Any:
        """Return the (bins, C) weighted sums of table rows, for RoiSampler's (bins, taps) `rows` and `weights`."""
        from scipy.sparse import csr_array  # slow to import, and a semantic model does not need it

        row_pointers = np.arange(0, rows.size + 1, rows.shape[1], dtype=rows.dtype)
        return csr_array((weights.ravel(), rows.ravel(), row_pointers), shape=(len(rows), len(table))) @ table


class CpuEngine(Engine):
    """An engine that reads ONNX files."""

    def __init__(self, graph_paths: Mapping[str, Path], thread_count: int | None) -> None:
        """
        Args:
            graph_paths: the ONNX file of each graph, by name.
            thread_count: None uses all cores.
        """
        self.graph_paths = graph_paths
        self.thread_count = thread_count

    def copy_for_worker(self, worker_count: int) -> Engine:
        thread_count = self.thread_count or get_cpu_count()
        return type(self)(self.graph_paths, max(1, thread_count // worker_count))


def make_unreadable_graph_error(path: Path) -> CoalError:
    return CoalError(f"{path}: missing or damaged; copy the entire bundle, or export it again")
