import sys

import pytest
from helpers import ROOT, read_json_file, run_command

from coal_d2.data.dataset import merge_classes
from coal_d2.data.reader import read_dataset
from coal_d2.inference.segmenter import Segmenter
from coal_d2.simulation.coco_dataset import write_simulated_dataset
from coal_d2.simulation.simulator import Simulation
from coal_d2.simulation.video import write_video

SIMULATION = Simulation("layer", 256, 192, size_mm=45)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    write_simulated_dataset(SIMULATION, directory, {"train": 3, "val": 2})
    return directory


def run_script(name, *args, **kwargs):
    return run_command(ROOT / "tools" / "bench" / name, *args, command=[sys.executable], **kwargs)


def test_run_names_the_missing_dataset(tmp_path):
    assert "coal-gangue-composite does not exist" in run_script("run.py", "--sets", tmp_path, ok=False).stderr


def test_plant_reports_a_small_size_error(dataset_directory):
    last_line = run_script("plant.py", "sizes", "--data", dataset_directory).stdout.splitlines()[-1]
    d50_error_percent = float(last_line.split("|")[3])
    assert abs(d50_error_percent) < 15


def test_plant_counts_each_true_mask_once(import_tool):
    plant = import_tool("plant")
    counts = plant.count_tracking_outcomes(plant.render_strip("mixed", seed=0, length=1536), 80, segmenter=None)
    assert counts["lumps"] > 5
    assert counts["reported_once"] == counts["lumps"]
    assert counts["correct_picks"] == counts["lumps"]


def test_worker_reports_latency_and_mask_ap(import_tool, dataset_directory):
    timing = import_tool("timing")
    samples = merge_classes(read_dataset(dataset_directory).splits["val"])
    specs = {"rt": timing.PredictorSpec("segmenter", {"model": "rt"})}
    (row,) = timing.compare_predictors(specs, [sample.path for sample in samples], (samples, ("lump",)))
    assert row["median ms"] > 0
    assert row["mask AP"] > 50


def test_stream_timing_counts_every_segmented_frame(import_tool, tmp_path):
    write_video(SIMULATION, tmp_path, range(6), speed=0.5, fps=25)
    row = import_tool("commands").time_stream(Segmenter.load(), tmp_path / "belt.mp4", every_frame=True)
    assert row["frames segmented"] == 6


def test_replicated_split_repeats_images_and_annotations(import_tool, dataset_directory, tmp_path):
    import_tool("commands").replicate_split(dataset_directory, "val", 4, tmp_path)
    source_annotations = read_json_file(dataset_directory / "val.json")["annotations"]
    assert len(list((tmp_path / "train").iterdir())) == 4
    assert len(read_json_file(tmp_path / "train.json")["annotations"]) == 2 * len(source_annotations)


def test_reduced_split_has_only_boxes_on_the_first_images(import_tool, dataset_directory, tmp_path):
    import_tool("new_belts").reduce_train_split(dataset_directory, tmp_path, image_count=2, boxes_only=True)
    annotations = read_json_file(tmp_path / "train.json")["annotations"]
    assert {annotation["image_id"] for annotation in annotations} == {1, 2}
    assert not any(annotation["segmentation"] for annotation in annotations)


def test_shipped_reports_the_mask_ap_of_each_dataset(import_tool, dataset_directory, tmp_path):
    for name in "belt-muck", "belt-sorting", "coal-gangue-composite", "belt-rock":
        (tmp_path / name).symlink_to(dataset_directory)
    rows = list(import_tool("shipped").measure_average_precision(Segmenter.load(), tmp_path))
    assert len(rows) == 4
    assert all(float(values.split(",")[0]) > 50 for _, values in rows)
