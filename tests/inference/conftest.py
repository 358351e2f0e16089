import pytest

from coal_d2.data.reader import read_dataset
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """Labeled images of a simulated layer of lumps."""
    directory = tmp_path_factory.mktemp("layer")
    write_simulated_dataset(Simulation("layer", 320, 256, size_mm=40, seed=5), directory, {"val": 24})
    return read_dataset(directory).splits["val"]
