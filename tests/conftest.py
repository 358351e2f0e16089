import os

import pytest
from hypothesis import settings

from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation

# A mirror may set this to decades, on which the hub's HTTP client overflows.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["COAL_D2_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def belt_data(tmp_path_factory):
    """A small simulated COCO data set. Tests copy it before they modify it."""
    directory = tmp_path_factory.mktemp("belt")
    write_simulated_dataset(Simulation("mixed", 256, 192, size_mm=45), directory, {"train": 8, "val": 6})
    return directory


@pytest.fixture(scope="session")
def teacher():
    from coal_d2 import CoalError
    from coal_d2.labeling.sam_predictor import SamPredictor

    try:
        return SamPredictor()
    except CoalError as error:
        if "hf download" not in str(error):
            raise
        pytest.skip(f"SAM 2.1 cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def finetuned_run(belt_data, tmp_path_factory):
    """The output directory of a run of the rt model on coal and gangue."""
    from helpers import train_briefly

    return train_briefly(belt_data, tmp_path_factory.mktemp("finetuned")).output_directory
