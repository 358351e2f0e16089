"""Write the report and the plots with which a run ends."""

import logging
from pathlib import Path

from coal_d2.data.dataset import Dataset
from coal_d2.evaluation.coco import Results
from coal_d2.evaluation.evaluate import Report, get_report_classes, ignore_instances_outside_roi
from coal_d2.evaluation.report_files import write_report_files
from coal_d2.processing.preprocessing import Preprocessing
from coal_d2.training.hooks.metric_writer import METRICS_FILE
from coal_d2.visualization.evaluation_plots import write_evaluation_plots
from coal_d2.visualization.training_curves import write_training_curves

logger = logging.getLogger(__name__)


def write_final_report(
    directory: Path, dataset: Dataset, report: Report, results: Results, preprocessing: Preprocessing | None = None
) -> None:
    """Write the report, the COCO results and the plots into `directory`/inference.

    Args:
        preprocessing: the model's. The plots ignore the instances outside its belt ROI, as the report does.
    """
    samples = ignore_instances_outside_roi(dataset.splits[report["split"]], preprocessing or Preprocessing())
    logger.info("The report is on the %s split, which has %d images", report["split"], len(samples))
    write_report_files(directory, report, results, dataset)
    write_evaluation_plots(directory / "inference", samples, get_report_classes(report), results, report)
    if (directory / METRICS_FILE).exists():
        write_training_curves(directory / METRICS_FILE, directory / "inference" / "training_curves.png")
