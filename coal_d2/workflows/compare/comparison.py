"""Trains every row of the requested tables, and writes each table with its plots."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coal_d2.data.dataset import Dataset
from coal_d2.data.reader import read_dataset
from coal_d2.data.splits import ensure_validation_split
from coal_d2.evaluation.latency import measure_latency
from coal_d2.evaluation.result_ids import IdConventions
from coal_d2.inference.segmenter import Segmenter
from coal_d2.io.output import OutputDirectory
from coal_d2.training.config import is_semantic
from coal_d2.utils.errors import CoalError
from coal_d2.workflows.compare.curves import LOSS_FILE, METRIC_FILE, write_curves
from coal_d2.workflows.compare.external_results import ExternalResults
from coal_d2.workflows.compare.folds import make_fold_datasets
from coal_d2.workflows.compare.paper_tables import INSTANCE_COLUMNS, SEMANTIC_COLUMNS, TABLES
from coal_d2.workflows.compare.runs import RowConfig, Run, train_missing_runs
from coal_d2.workflows.compare.tables import TABLE_FILES, RowReports, write_table
from coal_d2.workflows.compare.visualizations import HEAT_MAPS_FILE, PREDICTIONS_FILE, write_visualizations
from coal_d2.workflows.train.training_data import get_report_split

logger = logging.getLogger(__name__)

_OUTPUT_FILES = (*TABLE_FILES, LOSS_FILE, METRIC_FILE, PREDICTIONS_FILE, HEAT_MAPS_FILE)
_CUSTOM_TABLE_NAME = "configs"


def compare_models(
    rows: Sequence[str],
    data: str | os.PathLike[str] | Dataset,
    output_directory: str | os.PathLike[str],
    *,
    iterations: int | None = None,
    minutes: float | None = None,
    seeds: int = 1,
    folds: int | None = None,
    small: bool = False,
    overrides: Sequence[Any] = (),
    classes: str | None = None,
    results_files: Mapping[str, str | os.PathLike[str]] | None = None,
    image_ids: str | None = None,
    category_ids: str | None = None,
) -> dict[str, str]:
    """Train the runs that are missing, then write each table and its plots, as `coal-d2 compare` does.

    Args:
        rows: names of the papers' tables, and config files. The config files together form the table "configs".
        data: labeled images in any supported format, or a `Dataset`.
        output_directory: receives `runs/` and one subdirectory per table.
        iterations: the length of each run. The default is each config's own schedule.
        minutes: the duration of each run, instead of `iterations`.
        seeds: the number of runs per row and fold.
        folds: if set, cross-validate over this many folds of the images outside the test split. Otherwise rows are
            scored on the test split, or on val if there is none.
        small: scale every row down in the same way, for a CPU.
        overrides: a KEY VALUE list that applies to every row.
        classes: names for YOLO's class numbers or the values in mask images.
        results_files: maps the title of an additional row to another tool's COCO results on the scored split.
        image_ids: what `image_id` means in `results_files`: "labels" or "stems". The default is to infer it.
        category_ids: what `category_id` means in `results_files`: "labels", "from-0" or "from-1".

    Returns:
        The Markdown of each table, by name.
    """
    if seeds < 1:
        raise CoalError(f"--seeds must be at least 1, got {seeds}")
    if folds is not None and results_files:
        raise CoalError("--results has predictions for one split, so it cannot be cross-validated; omit --folds")
    conventions = IdConventions(image_ids, category_ids)
    output_directory = Path(output_directory)
    dataset = data if isinstance(data, Dataset) else read_dataset(Path(data), classes)
    dataset.problems.report()
    datasets = [ensure_validation_split(dataset)] if folds is None else make_fold_datasets(dataset, folds)
    scored_split = get_report_split(datasets[0])

    # Every input is read and every network is built before the first run, so that a typo does not fail hours later.
    tables = _load_tables(rows, [*_build_schedule_overrides(iterations, minutes), *overrides], small)
    external_results = {}
    for title, path in (results_files or {}).items():
        if any(title in row_configs for row_configs in tables.values()):
            raise CoalError(f"--results {title}: a row has that name already; choose another")
        external_results[title] = ExternalResults(Path(path), datasets[0], scored_split, conventions)
    outputs = {name: OutputDirectory(output_directory / name, "compare") for name in tables}
    for output in outputs.values():
        output.validate(_OUTPUT_FILES)
    for row_configs in tables.values():
        for row_config in row_configs.values():
            row_config.validate_network()

    markdown_tables = {}
    for name, row_configs in tables.items():
        runs = {}
        for title, row_config in row_configs.items():
            runs[title] = [train_missing_runs(row_config, fold, seeds, output_directory / "runs") for fold in datasets]
        is_semantic_table = all(is_semantic(row_config.cfg) for row_config in row_configs.values())
        with outputs[name].stage() as staging_directory:
            markdown_tables[name] = _write_table_files(
                staging_directory, runs, external_results, datasets[0], scored_split, is_semantic_table
            )
        scope = f"the {scored_split} split" if folds is None else f"{folds} folds"
        logger.info("The %s table, scored on %s, and its plots are in %s", name, scope, outputs[name].path)
    return markdown_tables


def _build_schedule_overrides(iterations: int | None, minutes: float | None) -> list[Any]:
    overrides: list[Any] = []
    if iterations:
        overrides += ["SOLVER.MAX_ITER", iterations]
    if minutes:
        overrides += ["SOLVER.MINUTES", minutes]
    return overrides


def _load_tables(rows: Sequence[str], overrides: Sequence[Any], small: bool) -> dict[str, dict[str, RowConfig]]:
    """Return the config of each row, by table name and row title."""
    config_files = {name: TABLES[name] for name in rows if name in TABLES}
    if custom_rows := {name.removesuffix(".yaml"): name for name in rows if name not in TABLES}:
        config_files[_CUSTOM_TABLE_NAME] = custom_rows
    tables = {}
    for name, table_rows in config_files.items():
        tables[name] = {title: RowConfig.load(file, overrides, small) for title, file in table_rows.items()}
    return tables


def _write_table_files(
    directory: Path,
    runs: Mapping[str, Sequence[Sequence[Run]]],
    external_results: Mapping[str, ExternalResults],
    dataset: Dataset,
    split: str,
    is_semantic_table: bool,
) -> str:
    """Write one table and its plots, and return its Markdown.

    Args:
        directory: the output directory.
        runs: the runs of each row, indexed by fold and then by seed.
        external_results: the rows of other tools.
        dataset: the dataset of the first fold. The first run of each row is timed and drawn on its `split`.
        split: the split that was scored.
        is_semantic_table: whether the table has pixel metrics instead of instance metrics.
    """
    samples = dataset.splits[split]
    first_run_directories = {title: row_runs[0][0].directory for title, row_runs in runs.items()}
    reports: dict[str, RowReports] = {}
    for title, row_runs in runs.items():
        reports[title] = [[run.report for run in fold_runs] for fold_runs in row_runs]
        # Latency is not cached with the run, so that all rows of a table are timed on one machine.
        segmenter = Segmenter.load(first_run_directories[title], "torch")
        reports[title][0][0]["latency"] = measure_latency(segmenter, samples)
    for title, results in external_results.items():
        reports[title] = [[results.report]]

    all_runs = {title: [run for fold_runs in row_runs for run in fold_runs] for title, row_runs in runs.items()}
    write_curves(directory, all_runs, is_semantic_table)
    write_visualizations(directory, samples, dataset.classes, first_run_directories, external_results)
    return write_table(directory, reports, SEMANTIC_COLUMNS if is_semantic_table else INSTANCE_COLUMNS)
