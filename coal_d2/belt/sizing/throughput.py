"""Estimation of the mass that passed on a moving belt."""

import numpy as np

from coal_d2.belt.sizing.batch import Batch
from coal_d2.belt.sizing.mass import MM3_PER_CM3

# A bed's cross-section divided by the square of its width, between the values for a flat and a troughed belt.
_BED_SECTION_RATIO = 0.1
_BED_PACKING_FRACTION = 0.6  # the solid fraction of a bed's volume
_GRAMS_PER_TONNE = 1e6


def estimate_tonnes(batch: Batch, distance: float, belt_width: float) -> float:
    """Return the mass that passed, interpolated between the two load models by the batch's `bed_fraction`.

    A single layer has the mass of its lumps and fines. Most of a bed is occluded, so its mass follows from its width.

    Args:
        batch: the lumps that passed and the coverage during that time.
        distance: the belt's displacement, in millimeters.
        belt_width: the width of the visible belt, in millimeters.
    """
    coverage = batch.coverage
    mass_model = batch.mass_model
    fines_fraction = coverage.significant_fines_fraction
    if not fines_fraction and not batch.lumps:
        return 0.0

    lump_grams = sum(mass_model.compute_grams(lump.shape, lump.class_name) for lump in batch.lumps)
    lump_volume = sum(mass_model.compute_volume(lump.shape) for lump in batch.lumps)
    grams_per_mm3 = lump_grams / lump_volume if lump_volume else mass_model.fines_density / MM3_PER_CM3
    if not distance and coverage.lump_area and belt_width:
        # Frames that do not overlap give no displacement, so use the length of belt that these lumps would occupy.
        total_lump_area = sum(lump.shape.area for lump in batch.lumps)
        distance = total_lump_area * coverage.belt_area / coverage.lump_area / belt_width

    load_width = belt_width * (coverage.load_fraction or 0)
    fines_height = mass_model.compute_mean_height(batch.min_resolved_size / 2)
    fines_volume = distance * load_width * fines_fraction * fines_height
    layer_grams = lump_grams + fines_volume * grams_per_mm3
    bed_volume = distance * _BED_SECTION_RATIO * load_width**2 * _BED_PACKING_FRACTION
    bed_grams = bed_volume * grams_per_mm3
    grams = float(np.interp(coverage.bed_fraction, (0, 1), (layer_grams, bed_grams)))
    return mass_model.tonnes_factor * grams / _GRAMS_PER_TONNE
