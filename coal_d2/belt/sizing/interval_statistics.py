"""Additive statistics of the material that passed during a time interval.

Every metric of a longer period is computed from the sum of its intervals.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.composition import (
    compute_class_percentages,
    get_gangue_percentage,
    is_coal,
    is_gangue,
    sum_by_class,
)
from coal_d2.belt.sizing.curves import PassingCurve
from coal_d2.belt.sizing.summary import build_percentile_fields
from coal_d2.belt.sizing.throughput import estimate_tonnes
from coal_d2.structures.classes import DEFAULT_CLASS_NAME

Quality = Literal["good", "stale", "bad"]

# The histogram's bins are part of the database format.
BIN_COUNT = 168
_BINS_PER_OCTAVE = 12
BIN_EDGES = 2.0 ** (np.arange(BIN_COUNT + 1) / _BINS_PER_OCTAVE - 2)  # from 0.25 to 4096

# A passing curve spreads each bin's mass over four sizes. Its two edges have no weight, and keep quantiles from being
# interpolated into empty bins.
_SUBBIN_FRACTIONS = np.array([0, 1, 1, 1, 1, 0]) / 4
_SUBBIN_POSITIONS = np.array([0, 1, 3, 5, 7, 8]) / 8
_SUBBIN_SIZES = BIN_EDGES[:-1, None] * 2 ** (_SUBBIN_POSITIONS / _BINS_PER_OCTAVE)

# The database column of each scalar field. The column names and their order are a stored format.
SCALAR_COLUMNS = {
    "seconds": "seconds",
    "bad_seconds": "bad_seconds",
    "lump_count": "lumps",
    "oversize_count": "oversize",
    "foreign_count": "foreign",
    "tonnes": "tonnes",
    "distance": "distance",
    "classified_seconds": "judged",
    "load_seconds": "loaded",
    "fines_seconds": "fine",
    "fines_tonnes": "fine_tonnes",
    "min_resolved_size": "finest",
}
_MM_PER_METER = 1000
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, eq=False)
class IntervalStatistics:
    """Lengths are in belt units. Without a scale, the masses have an arbitrary unit and serve only for percentages.

    Attributes:
        seconds: the time during which the camera worked. All other attributes but `bad_seconds` refer to this time.
        bad_seconds: the time during which the camera had a fault.
        distance: the belt's displacement.
        classified_seconds: the time for which there was a surface map.
        load_seconds: `classified_seconds` weighted by the fraction of the belt that was covered by material.
        fines_seconds: `classified_seconds` weighted by the fraction of the belt that was covered by fines.
        fines_tonnes: the mass of the fines, which are smaller than `min_resolved_size`.
        class_tonnes: the mass of the lumps, by class name.
        histogram: (BIN_COUNT,) the mass of the lumps between consecutive BIN_EDGES.
    """

    seconds: float = 0.0
    bad_seconds: float = 0.0
    lump_count: int = 0
    oversize_count: int = 0
    foreign_count: int = 0
    tonnes: float = 0.0
    distance: float = 0.0
    classified_seconds: float = 0.0
    load_seconds: float = 0.0
    fines_seconds: float = 0.0
    fines_tonnes: float = 0.0
    min_resolved_size: float = 0.0
    class_tonnes: Mapping[str, float] = field(default_factory=dict)
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(BIN_COUNT))

    @classmethod
    def from_batch(
        cls,
        batch: Batch,
        seconds: float,
        distance: float,
        belt_width: float,
        *,
        bad_seconds: float = 0.0,
        oversize_count: int = 0,
    ) -> "IntervalStatistics":
        """Reduce the measurements of one interval.

        Args:
            batch: the lumps that passed and the coverage during the interval.
            belt_width: the width of the visible belt, in belt units.
            seconds, distance, bad_seconds, oversize_count: see the attributes.
        """
        coverage = batch.coverage
        fines_area_fraction = coverage.fines_fraction or 0
        tonnes = estimate_tonnes(batch, distance, belt_width)
        curve = batch.compute_curves().get("mass")
        if curve is None:
            fines_mass_fraction = fines_area_fraction
            histogram = np.zeros(BIN_COUNT)
            class_tonnes = {}
        else:
            fines_mass_fraction = curve.fines_weight / curve.total_weight
            tonnes_per_weight = tonnes / curve.total_weight
            sizes = np.clip(curve.sizes, BIN_EDGES[0], BIN_EDGES[-1])
            histogram, _ = np.histogram(sizes, BIN_EDGES, weights=curve.weights * tonnes_per_weight)
            class_tonnes = sum_by_class(batch.complete_lumps, batch.compute_weights()["mass"] * tonnes_per_weight)
        classified_seconds = seconds if coverage.classified_area else 0.0
        load_seconds = classified_seconds * (coverage.load_fraction or 0)
        return cls(
            seconds=seconds,
            bad_seconds=bad_seconds,
            lump_count=len(batch.lumps),
            oversize_count=oversize_count,
            foreign_count=len(batch.foreign_objects),
            tonnes=tonnes,
            distance=distance,
            classified_seconds=classified_seconds,
            load_seconds=load_seconds,
            fines_seconds=load_seconds * fines_area_fraction,
            fines_tonnes=float(tonnes * fines_mass_fraction),
            min_resolved_size=float(batch.corrected_min_resolved_size),
            class_tonnes=class_tonnes,
            histogram=histogram,
        )

    @classmethod
    def merge(cls, intervals: Iterable["IntervalStatistics"]) -> "IntervalStatistics":
        """Return the statistics of several intervals together."""
        intervals = list(intervals)
        scalars = {}
        for name in SCALAR_COLUMNS:
            scalars[name] = sum(getattr(interval, name) for interval in intervals)
        scalars["min_resolved_size"] = max((interval.min_resolved_size for interval in intervals), default=0.0)
        class_tonnes: dict[str, float] = {}
        histogram = np.zeros(BIN_COUNT)
        for interval in intervals:
            histogram += interval.histogram
            for name, tonnes in interval.class_tonnes.items():
                class_tonnes[name] = class_tonnes.get(name, 0) + tonnes
        return cls(**scalars, class_tonnes=class_tonnes, histogram=histogram)

    def compute_curve(self) -> PassingCurve | None:
        """Return the passing curve by mass, or None if no complete lump passed."""
        is_filled = self.histogram > 0
        if not is_filled.any():
            return None
        sizes = _SUBBIN_SIZES[is_filled]
        weights = self.histogram[is_filled, None] * _SUBBIN_FRACTIONS
        return PassingCurve(sizes.ravel(), weights.ravel(), self.fines_tonnes, self.min_resolved_size)

    @property
    def quality(self) -> Quality:
        """It is "bad" if the camera worked for at most half of the time, and "stale" if no material passed."""
        if self.seconds <= self.bad_seconds:
            return "bad"
        return "good" if self.fines_tonnes or self.histogram.any() else "stale"

    def compute_metrics(self, unit: str = "mm", gangue_classes: Sequence[str] = ()) -> dict[str, Any]:
        """Return the metrics under their keys in REST and MQTT messages and in trend.csv.

        The counts and `tonnes` refer to the time during which the camera worked. If the quality is "bad", all other
        metrics are None.

        Args:
            unit: the belt unit. Unless it is "mm", the speed and the masses are None.
            gangue_classes: see `Batch`.
        """
        has_scale = unit == "mm"
        has_rates = has_scale and self.seconds
        class_percentages = self._compute_class_percentages()
        fines_fraction = float(self.fines_tonnes > 0)  # without a curve, all of the mass is fines
        estimates = build_percentile_fields(self.compute_curve(), fines_fraction, self.min_resolved_size, unit)
        estimates |= self._compute_area_percentages()
        estimates["gangue_percent"] = get_gangue_percentage(class_percentages, gangue_classes)
        estimates["speed_m_s"] = self.distance / _MM_PER_METER / self.seconds if has_rates else None
        estimates["tonnes_per_hour"] = _SECONDS_PER_HOUR * self.tonnes / self.seconds if has_rates else None
        quality = self.quality
        if quality == "bad":
            estimates = dict.fromkeys(estimates)
            class_percentages = {}
        return {
            "quality": quality,
            **estimates,
            "seconds": self.seconds,
            "lumps": self.lump_count,
            "oversize": self.oversize_count,
            "foreign": self.foreign_count,
            "tonnes": self.tonnes if has_scale else None,
            "class_percent": class_percentages,
        }

    def _compute_class_percentages(self) -> dict[str, float]:
        class_tonnes = dict(self.class_tonnes)
        if any(map(is_coal, class_tonnes)) and any(map(is_gangue, class_tonnes)):
            # The default class then comes from a time before the model was trained on classes.
            class_tonnes.pop(DEFAULT_CLASS_NAME, None)
        return compute_class_percentages(class_tonnes)

    def _compute_area_percentages(self) -> dict[str, float | None]:
        fines_percent = None
        load_percent = None
        if self.classified_seconds:
            fines_percent = 0.0
            load_percent = 100 * self.load_seconds / self.classified_seconds
        if self.load_seconds:
            fines_percent = 100 * self.fines_seconds / self.load_seconds
        return {"fines_area_percent": fines_percent, "load_area_percent": load_percent}
