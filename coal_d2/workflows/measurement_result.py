"""The result of `measure_sizes`, and the files that it is stored in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from coal_d2.belt.sizing.comparison import ComparedSample
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.sieve import SieveAnalysis
from coal_d2.belt.sizing.summary import SUMMARY_FILE
from coal_d2.io.files import write_bytes, write_json
from coal_d2.visualization.plots import Plot, plot_compared_samples
from coal_d2.visualization.size_report import (
    RunMetadata,
    describe_run,
    plot_size_distribution,
    plot_video_trends,
    render_size_report,
)
from coal_d2.visualization.size_tables import Table, build_image_table, build_lump_table, build_summary_tables
from coal_d2.visualization.spreadsheet import write_csv, write_workbook
from coal_d2.visualization.trend import build_trend_table
from coal_d2.workflows.measurement_collector import MeasurementCollector

LUMPS_FILE = "lumps.csv"
IMAGES_FILE = "images.csv"
REPORT_FILE = "report.html"
WORKBOOK_FILE = "report.xlsx"
TREND_FILE = "trend.csv"
CORRECTION_FILE = "correction.json"
_MAX_WORKBOOK_LUMPS = 20_000  # bounds the time and memory that writing the workbook takes


@dataclass(repr=False, eq=False)
class MeasurementResult:
    """The result of `measure_sizes`.

    Attributes:
        summary: the content of summary.json.
        fitted_correction: the correction that was fitted to the sieve analysis, if there was one.
    """

    summary: dict[str, Any]
    fitted_correction: Correction | None
    _collector: MeasurementCollector
    _metadata: RunMetadata
    _sieve_analysis: SieveAnalysis | None = None
    _earlier_samples: Sequence[ComparedSample] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<MeasurementResult: {self.summary['count']} lumps in {self.summary['frames']} frames>"

    @property
    def failures(self) -> list[str]:
        """An error message for each input that could not be measured."""
        return self._collector.failures

    @cached_property
    def lumps(self) -> Table:
        """The columns of lumps.csv by name, which `pandas.DataFrame` accepts."""
        return build_lump_table(self._collector.batch)

    @cached_property
    def images(self) -> Table:
        """The columns of images.csv by name."""
        return build_image_table(self._collector.sources, self.summary["unit"], self._metadata.percentiles)

    @cached_property
    def plots(self) -> dict[str, Plot]:
        """The plots "passing" and "histogram" if there is a complete lump, and "comparison" with `compare`."""
        batch = self._collector.batch
        plots = plot_size_distribution(batch, self.summary, self._sieve_analysis, self.fitted_correction)
        if self._compared_samples:
            plots["comparison"] = plot_compared_samples(self._compared_samples, self.summary["unit"])
        return plots

    @cached_property
    def trend_plots(self) -> dict[str, Plot]:
        """The report's plots over time, by the path of the video."""
        return plot_video_trends(self._collector.trends, self._collector.batch)

    @property
    def _compared_samples(self) -> list[ComparedSample]:
        if self._earlier_samples and self.summary["count_whole"]:
            return [ComparedSample.from_summary("This sample", self.summary), *self._earlier_samples]
        return list(self._earlier_samples)

    def _write_files(self, directory: Path) -> None:
        collector = self._collector
        assert collector.gallery is not None
        if self.fitted_correction is not None:
            self.fitted_correction.write(directory / CORRECTION_FILE)
        write_json(directory / SUMMARY_FILE, self.summary, indent=1)
        trend = self._build_trend()
        for file_name, table in {LUMPS_FILE: self.lumps, IMAGES_FILE: self.images, TREND_FILE: trend}.items():
            if table:
                write_csv(directory / file_name, list(table), zip(*table.values()))

        description = describe_run(collector.batch, collector.sources, self._metadata)
        sheets = build_summary_tables(self.summary, description, self._metadata.sieve_names, self._compared_samples)
        sheets |= {"Images": self.images, "Lumps": self.lumps, "Trend": trend}
        if self.summary["count"] > _MAX_WORKBOOK_LUMPS:
            sheets["Lumps"] = {"note": [f"The {self.summary['count']} lumps are in {LUMPS_FILE}."]}
        write_workbook(directory / WORKBOOK_FILE, {name: table for name, table in sheets.items() if table})

        report = render_size_report(
            collector.batch,
            self.summary,
            metadata=self._metadata,
            description=description,
            image_table=self.images,
            compared_samples=self._compared_samples,
            plots=self.plots,
            trend_plots=self.trend_plots,
            gallery=collector.gallery,
        )
        write_bytes(directory / REPORT_FILE, report)

    def _build_trend(self) -> Table:
        """Return the columns of trend.csv, or none if there is no video."""
        periods = []
        for source, trend in self._collector.trends.items():
            periods += [((source, start_time), statistics) for start_time, statistics in trend.items()]
        gangue_classes = self._collector.batch.gangue_classes
        header, rows = build_trend_table(("source", "time_s"), periods, self.summary["unit"], gangue_classes)
        return dict(zip(header, map(list, zip(*rows))))
