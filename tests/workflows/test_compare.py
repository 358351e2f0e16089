import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSES, make_box_lumps, make_sample, read_json_file, run_command

from coal_d2 import CoalError
from coal_d2.data.dataset import Dataset
from coal_d2.data.reader import read_dataset
from coal_d2.io.images import write_image
from coal_d2.training.config import find_config
from coal_d2.workflows.compare import compare_models, runs
from coal_d2.workflows.compare.curves import compute_mean_curve
from coal_d2.workflows.compare.external_results import ExternalResults
from coal_d2.workflows.compare.folds import make_fold_datasets
from coal_d2.workflows.compare.paper_tables import TABLES, Column
from coal_d2.workflows.compare.tables import write_table


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def write_perfect_results(data_directory, path, **fields):
    annotations = read_json_file(data_directory / "val.json")["annotations"]
    path.write_text(json.dumps([annotation | {"score": 1} | fields for annotation in annotations]))
    return path


def compare_detectors(data_directory, output_directory):
    results_path = write_perfect_results(data_directory, output_directory / "other.json")
    return compare_models(
        ["paper/neck_bifpn"],
        data_directory,
        output_directory,
        iterations=2,
        seeds=2,
        small=True,
        overrides=["SOLVER.IMS_PER_BATCH", 2],
        results_files={"other_tool": results_path},
    )


def compare_semantic_model(data, output_directory, **arguments):
    return compare_models(["paper/dirunet"], data, output_directory, iterations=3, small=True, **arguments)


def get_model_timestamps(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/*/model.safetensors")}


def get_file_names(samples):
    return {sample.path.name for sample in samples}


@pytest.fixture(scope="module")
def comparison_directory(belt_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    compare_detectors(belt_data, directory)
    return directory


@pytest.fixture
def duplicated_dataset(tmp_path):
    """Twelve distinct images. Ten of them appear twice in train and val under unrelated names, and two are test."""
    generator = np.random.default_rng(0)
    splits = {"train": [], "val": [], "test": []}
    for index, letter in enumerate("abcdefghijkl"):
        image = generator.integers(0, 255, (100, 100, 3), np.uint8)
        for split in ["train", "val"] if index < 10 else ["test"]:
            path = tmp_path / f"{letter}{split}.png"
            write_image(path, image)
            splits[split].append(make_sample(make_box_lumps([(0, 0, 9, 9)]), path))
    return Dataset("images", CLASSES, splits)


def test_every_row_names_an_existing_config():
    for rows in TABLES.values():
        for config_file in rows.values():
            assert find_config(config_file).is_file()


def test_finished_runs_are_reused(belt_data, comparison_directory):
    timestamps = get_model_timestamps(comparison_directory)
    tables = compare_detectors(belt_data, comparison_directory)
    assert len(timestamps) == 2
    assert get_model_timestamps(comparison_directory) == timestamps
    assert "±" in tables["configs"]


def test_csv_table_has_trained_and_external_rows(comparison_directory):
    trained_row, external_row = read_csv_rows(comparison_directory / "configs/table.csv")
    assert trained_row["Seeds"] == "2"
    assert float(trained_row["Params (M)"]) > 0
    assert float(trained_row["Latency (ms)"]) > 0
    assert external_row["Model"] == "other_tool"
    assert external_row["AP"] == "100"


def test_seeds_csv_has_one_row_per_run(comparison_directory):
    run_keys = [(row["Model"], row["Seed"]) for row in read_csv_rows(comparison_directory / "configs/seeds.csv")]
    assert run_keys == [("paper/neck_bifpn", "0"), ("paper/neck_bifpn", "1"), ("other_tool", "0")]


def test_latex_table_escapes_row_titles(comparison_directory):
    assert r"other\_tool" in (comparison_directory / "configs/table.tex").read_text()


@pytest.mark.parametrize("file_name", ["loss.png", "metric.png", "predictions.jpg", "heat_maps.jpg"])
def test_plot_is_written(file_name, comparison_directory):
    assert (comparison_directory / "configs" / file_name).is_file()


def test_interrupted_run_resumes_from_its_checkpoint(belt_data, tmp_path, monkeypatch):
    from detectron2.engine import HookBase

    iterations = []

    class InterruptOnce(HookBase):
        def before_step(self):
            iterations.append(self.trainer.iter)
            if iterations == [0, 1, 2]:
                raise KeyboardInterrupt

    train_model = runs.train_model
    monkeypatch.setattr(
        runs, "train_model", lambda *args, **kwargs: train_model(*args, hooks=[InterruptOnce()], **kwargs)
    )
    overrides = ["SOLVER.CHECKPOINT_PERIOD", 1]
    with pytest.raises(KeyboardInterrupt):
        compare_semantic_model(belt_data, tmp_path, overrides=overrides)
    tables = compare_semantic_model(belt_data, tmp_path, overrides=overrides)
    assert iterations == [0, 1, 2, 2]
    assert "mIoU" in tables["configs"]


def test_changed_image_invalidates_the_run(belt_data, tmp_path):
    data_directory = shutil.copytree(belt_data, tmp_path / "data")
    compare_semantic_model(data_directory, tmp_path)
    shutil.copy(data_directory / "train/00001.jpg", data_directory / "train/00000.jpg")
    compare_semantic_model(data_directory, tmp_path)
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_invalid_network_is_rejected_before_any_training(belt_data, tmp_path):
    overrides = ["MODEL.BASELINE.ENCODER", "typo"]
    with pytest.raises(CoalError, match=r"ghost_mask.*typo"):
        compare_models(["paper/dirunet", "ghost_mask"], belt_data, tmp_path, small=True, overrides=overrides)
    assert not (tmp_path / "runs").exists()


def test_external_masks_are_returned_for_their_image(belt_data, tmp_path):
    dataset = read_dataset(belt_data)
    results = ExternalResults(write_perfect_results(belt_data, tmp_path / "masks.json"), dataset, "val")
    actual = results.get_lumps(2)
    expected = dataset.splits["val"][2].to_lumps(dataset.classes)
    assert len(expected) > 0
    assert actual.names == expected.names
    assert actual.boxes.tolist() == expected.boxes.tolist()


def test_external_boxes_yield_no_masks(belt_data, tmp_path):
    path = write_perfect_results(belt_data, tmp_path / "boxes.json", segmentation=None)
    assert len(ExternalResults(path, read_dataset(belt_data), "val").get_lumps(2)) == 0


def test_mean_curve_spans_the_common_iterations():
    assert compute_mean_curve([{0: 0, 10: 10}, {5: 1, 10: 2, 20: 9}]) == ([5, 10], [3, 6])


def test_mean_curve_of_disjoint_histories_is_one_point():
    assert compute_mean_curve([{90: 2}, {100: 4}]) == ([100], [3])


def test_folds_score_every_image_outside_the_test_split_once(duplicated_dataset):
    scored_names = [
        sample.path.name for fold in make_fold_datasets(duplicated_dataset, 3) for sample in fold.splits["test"]
    ]
    expected_names = get_file_names(duplicated_dataset.splits["train"] + duplicated_dataset.splits["val"])
    assert sorted(scored_names) == sorted(expected_names)


def test_folds_never_use_the_test_split(duplicated_dataset):
    test_names = get_file_names(duplicated_dataset.splits["test"])
    for fold in make_fold_datasets(duplicated_dataset, 3):
        assert test_names.isdisjoint(get_file_names(fold))


def test_scored_images_and_their_duplicates_are_not_trained_or_validated_on(duplicated_dataset):
    for fold in make_fold_datasets(duplicated_dataset, 3):
        # Duplicates share the first letter of their file names.
        letters = {split: {name[0] for name in get_file_names(samples)} for split, samples in fold.splits.items()}
        assert letters["val"]
        assert letters["test"].isdisjoint(letters["train"] | letters["val"])


@pytest.mark.parametrize("fold_count", [11, 21])
def test_more_folds_than_image_groups_are_rejected(fold_count, duplicated_dataset):
    with pytest.raises(CoalError, match=f"too few unrelated images .* --folds {fold_count}"):
        make_fold_datasets(duplicated_dataset, fold_count)


def test_fold_statistics_average_seeds_first(tmp_path):
    reports = [[{"segm": {"AP": ap}} for ap in seed_aps] for seed_aps in ([0, 20], [20, 20], [25, 35])]
    markdown = write_table(tmp_path, {"model": reports}, [Column("AP", "segm", "AP")])
    assert "20.0 ± 10.0" in markdown


def test_external_results_cannot_be_cross_validated(belt_data, tmp_path):
    with pytest.raises(CoalError, match="omit --folds"):
        compare_semantic_model(belt_data, tmp_path, folds=2, results_files={"other": Path("other.json")})


def test_command_cross_validates(belt_data, tmp_path):
    arguments = ["--data", belt_data, "--output", tmp_path, "--small", "--iterations", 1, "--folds", 2]
    process = run_command("compare", "paper/dirunet", *arguments)
    reports = [read_json_file(path) for path in tmp_path.glob("runs/*/seed0/result.json")]
    assert "Folds" in process.stdout
    assert [row["Fold"] for row in read_csv_rows(tmp_path / "configs/seeds.csv")] == ["0", "1"]
    assert [report["split"] for report in reports] == ["test", "test"]
    assert sum(report["images"] for report in reports) == len(list(read_dataset(belt_data)))
