"""The lumps and the area coverage of many frames, pooled into one size distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from coal_d2.belt.calibration import Calibration
from coal_d2.belt.sizing.correction import Correction
from coal_d2.belt.sizing.coverage import AreaCoverage, measure_coverage
from coal_d2.belt.sizing.curves import PassingCurve
from coal_d2.belt.sizing.mass import MassModel
from coal_d2.belt.sizing.shape import BORDER_MARGIN, Shape, find_truncated_sides, measure_shape
from coal_d2.structures.lumps import Lumps

BASES = ("mass", "area", "count")  # the quantities by which a distribution can be weighted
_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class MeasuredLump:
    """One lump or foreign object.

    Attributes:
        source: the image or video that contains it.
        weight: the number of lumps that it represents in the statistics, which is 0 if it is truncated.
        time: when it passed, in seconds, if the source is a video.
    """

    source: str
    class_name: str
    score: float
    shape: Shape
    weight: float
    is_foreign: bool = False
    time: float | None = None


def compute_border_weight(box: Sequence[int], image_size: tuple[int, int], axes: Sequence[int] = (0, 1)) -> float:
    """Return the Miles-Lantuejoul weight: the reciprocal of the probability that such a box is not truncated.

    Args:
        box: XYXY, in pixels.
        image_size: (height, width).
        axes: the axes along which truncation is possible, with 0 for x and 1 for y.
    """
    weight = 1.0
    for axis in axes:
        image_extent = image_size[1 - axis]
        box_extent = box[axis + 2] - box[axis]
        position_count = image_extent - 2 * BORDER_MARGIN - box_extent + 1
        weight *= image_extent / max(position_count, 1)
    return weight


@dataclass
class Batch:
    """Accumulates measurements.

    >>> batch = Batch(Calibration.from_scale(0.5))
    >>> batch.add_image(segmenter(image), "belt.jpg", min_size_px=12)
    >>> summarize(batch)["d50_mm"]

    Attributes:
        lumps: every lump, including the truncated ones.
        foreign_objects: these are excluded from all sizes and masses.
        min_resolved_size: the smallest size that every frame resolves, in belt units and uncorrected.
        confusion_counts: the model's validation lumps, by true class and then by predicted class.
        coverage: the sum over all frames.
        gangue_classes: the classes that are gangue, in addition to those with a usual name of it.
    """

    calibration: Calibration = field(default_factory=Calibration)
    mass_model: MassModel = field(default_factory=MassModel)
    correction: Correction = field(default_factory=Correction)
    lumps: list[MeasuredLump] = field(default_factory=list)
    frame_count: int = 0
    foreign_objects: list[MeasuredLump] = field(default_factory=list)
    min_resolved_size: float = 0.0
    confusion_counts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    coverage: AreaCoverage = field(default_factory=AreaCoverage)
    gangue_classes: Sequence[str] = ()

    def add_image(self, lumps: Lumps, source: str = "", min_size_px: float = 0) -> None:
        """Measure the lumps and the coverage of a still image.

        Args:
            lumps: all of its lumps. Those outside the region of interest are dropped.
            source: its name, for the table of lumps and for error messages.
            min_size_px: the smallest size that is resolved, if `lumps` has no surface map to define that.
        """
        lumps = self.calibration.filter_lumps(lumps, source)
        self.record_frame(lumps, min_size_px)
        truncated_flags = find_truncated_sides(lumps).any(1)
        for crop, name, score, is_truncated in zip(lumps.crops, lumps.names, lumps.scores.tolist(), truncated_flags):
            weight = 0.0 if is_truncated else compute_border_weight(crop.box, lumps.image_size)
            shape = measure_shape(crop, self.calibration)
            self.add_lump(MeasuredLump(source, name, score, shape, weight, name in lumps.foreign_names))

    def add_lump(self, lump: MeasuredLump) -> None:
        if lump.is_foreign:
            self.foreign_objects.append(lump)
        else:
            self.lumps.append(lump)

    def create_empty(self) -> "Batch":
        """Return a batch with the same settings and no measurements."""
        return Batch(self.calibration, self.mass_model, self.correction, gangue_classes=self.gangue_classes)

    def extend(self, other: "Batch") -> None:
        """Add the measurements of a batch that has the same settings."""
        self.lumps += other.lumps
        self.foreign_objects += other.foreign_objects
        self.frame_count += other.frame_count
        self.coverage = self.coverage.add(other.coverage)
        self.min_resolved_size = max(self.min_resolved_size, other.min_resolved_size)

    def record_frame(self, lumps: Lumps, min_size_px: float = 0) -> AreaCoverage:
        """Count a frame, and record and return its coverage. `lumps` are those inside the region of interest."""
        self.frame_count += 1
        coverage = measure_coverage(lumps, self.calibration)
        self.record_coverage(coverage, lumps, min_size_px)
        return coverage

    def record_coverage(self, coverage: AreaCoverage, lumps: Lumps, min_size_px: float) -> None:
        """Record the resolution of the frame of `lumps`, and its `coverage`, which is already measured."""
        self.coverage = self.coverage.add(coverage)
        if lumps.ground is not None:
            min_size_px = lumps.ground.min_lump_width
        min_size = min_size_px * self.calibration.compute_center_scale(lumps.image_size)
        self.min_resolved_size = max(self.min_resolved_size, min_size)

    @property
    def complete_lumps(self) -> list[MeasuredLump]:
        """The lumps that the image border does not truncate. Only these enter the distributions."""
        return [lump for lump in self.lumps if lump.weight]

    @property
    def corrected_min_resolved_size(self) -> float:
        return self.correction(self.min_resolved_size)

    @property
    def uncovered_fraction(self) -> float:
        """The fraction of the belt's area that no instance mask covers."""
        return max(0, 1 - self.coverage.lump_area / (self.coverage.belt_area or 1))

    def compute_weights(self) -> dict[str, np.ndarray]:
        """Return the weight of each of `complete_lumps`, for each of BASES.

        In a single layer, the mass weight is the lump's own mass. On top of a bed, a lump represents the material under
        it, and each size has the same fraction of the surface as of the volume (Delesse's principle), so its thickness
        cancels out. The undetected lumps in a bed are mostly small, so their area is distributed by count.
        """
        lumps = self.complete_lumps
        counts = np.array([lump.weight for lump in lumps], float)
        areas = np.array([lump.shape.area for lump in lumps], float)
        undetected_area_ratio = self.coverage.undetected_area_ratio
        if lumps and undetected_area_ratio:
            undetected_area_per_lump = undetected_area_ratio * (counts @ areas) / counts.sum()
            counts = counts * (1 + undetected_area_per_lump / areas)
        masses = np.array([self.mass_model.compute_grams(lump.shape, lump.class_name) for lump in lumps])
        masses /= self._get_sizes() ** self.coverage.bed_fraction
        return {"mass": counts * masses, "area": counts * areas, "count": counts}

    def compute_curves(self, corrected: bool = True) -> dict[str, PassingCurve]:
        """Return the passing curve for each of BASES, or an empty dict if there is no complete lump.

        Args:
            corrected: whether to apply `correction` to the sizes.
        """
        sizes = self._get_sizes()
        if not len(sizes):
            return {}
        weights = self.compute_weights()
        fines_weights = self._compute_fines_weights(sizes, weights)
        curves = {}
        for basis in BASES:
            curve = PassingCurve(sizes, weights[basis], fines_weights[basis], self.min_resolved_size)
            curves[basis] = curve.map_sizes(self.correction) if corrected else curve
        return curves

    def _get_sizes(self) -> np.ndarray:
        return np.array([lump.shape.feret_min for lump in self.complete_lumps])

    def _compute_fines_weights(self, sizes: np.ndarray, weights: dict[str, np.ndarray]) -> dict[str, float]:
        """Weight the fines as lumps of half the minimum resolved size and of the mean density. They have no count."""
        fines_fraction = self.coverage.significant_fines_fraction
        if not fines_fraction:
            return dict.fromkeys(BASES, 0.0)
        fines_area = weights["area"].sum() * fines_fraction / max(1 - fines_fraction, _EPSILON)
        # Mass per area is proportional to size in a single layer, and independent of size in a bed.
        size_exponent = 1 - self.coverage.bed_fraction
        mass_coefficient = weights["mass"].sum() / (weights["area"] @ sizes**size_exponent)
        fines_mass = fines_area * mass_coefficient * (self.min_resolved_size / 2) ** size_exponent
        return {"mass": fines_mass, "area": fines_area, "count": 0.0}
