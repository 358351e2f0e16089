"""Writes the evaluation results of a training run."""

from pathlib import Path

from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import Report
from coal_d2.evaluation.results_file import to_dataset_ids
from coal_d2.evaluation.tables import format_report
from coal_d2.io.files import write_json

REPORT_FILE = "report.json"


def write_report_files(output_directory: Path, report: Report, results: Results, dataset: Dataset) -> None:
    """Write the report and the results to `inference/`, as COCOEvaluator does, and append the tables to log.txt.

    Args:
        output_directory: the run's directory.
        report: its "split" names the split that was scored, which is val if the key is absent.
        results: the predictions on that split. They are written with the ids of the label file.
        dataset: the dataset that contains the split.
    """
    inference_directory = output_directory / "inference"
    dataset_results = to_dataset_ids(results, dataset, report.get("split", "val"))
    write_json(inference_directory / REPORT_FILE, report, indent=1)
    write_json(inference_directory / "coco_instances_results.json", dataset_results)
    with (output_directory / "log.txt").open("a", encoding="utf-8") as log_file:
        print(format_report(report), file=log_file)
