"""The material on the belt: the number, sizes, rock types and packing of its lumps."""

from dataclasses import dataclass, replace

import numpy as np

from coal_d2.simulation.materials import Material, sample_coal, sample_gangue, sample_other_rock
from coal_d2.simulation.noise import sample_log_uniform
from coal_d2.utils.errors import CoalError

_PAPER_PRESETS = ("coal", "gangue", "mixed", "overlapping")  # the four cases of the MFCCM paper
PRESETS = ("paper", *_PAPER_PRESETS, "layer", "heap", "run-of-mine", "fines", "empty", "varied")

_MIN_LUMP_SIZE = 4  # pixels
_AREA_PER_SQUARED_SIZE = 1.05  # a lump's mean projected area over its squared sieve size


@dataclass(frozen=True)
class Load:
    """The parameters of the material in a scene. Lengths are in pixels.

    Attributes:
        size, uniformity: the Rosin-Rammler parameters xc and n, by mass.
        coverage: the lumps' total area over the belt's area. Above 1, the lumps must form a heap.
        max_overlap: the fraction of a lump that may lie on other lumps.
        gangue_fraction: the probability that a lump is gangue rather than coal.
        roundness: from 0 for angular lumps to 1 for rounded ones.
        base_material: if set, every lump is a small variation of it, rather than coal or gangue.
        has_mixed_rock_types: whether most lumps have a rock type of their own.
        matches_belt_color: whether the lumps have the belt's color.
        bed_fraction: the fraction of the loaded lane that is covered with fines.
        grain_size: the size of the coarsest grains of the fines.
        is_graded: whether the load is a deep, well-mixed bed of all sizes, in which each size has the same fraction of
            the surface as of the mass. Material finer than `grain_size` is rendered as fines.
        dust_strength: the amount of fines that lies on the lumps, in [0, 1].
        slab_fraction: the fraction of the lumps that are flat.
        lane_width: the fraction of the frame's width that the load occupies.
        is_troughed: whether the belt curves up at its sides.
        is_wet: whether a water film covers the lane.
        mean_foreign_count: the mean number of rods, wires and planks in a scene.
        tilt: the fraction by which the belt is narrower at the top of the frame than at the bottom.
        is_varied: whether the belt and the camera are randomized over the wide ranges used for pretraining.
    """

    size: float
    uniformity: float
    coverage: float
    max_overlap: float = 0.0
    gangue_fraction: float = 0.5
    roundness: float = 0.1
    base_material: Material | None = None
    has_mixed_rock_types: bool = False
    matches_belt_color: bool = False
    bed_fraction: float = 0.0
    grain_size: float = 3.0
    is_graded: bool = False
    dust_strength: float = 0.0
    slab_fraction: float = 0.0
    lane_width: float = 1.0
    is_troughed: bool = False
    is_wet: bool = False
    mean_foreign_count: float = 0.0
    tilt: float = 0.0
    is_varied: bool = False

    @property
    def typical_size(self) -> float:
        """The size of the lumps that dominate the relief, in pixels."""
        return max(self.size, 60) if self.is_graded else self.size

    def sample_material(self, rng: np.random.Generator) -> Material:
        """Return the material of one lump."""
        if self.has_mixed_rock_types and rng.random() < 0.8:
            material = sample_other_rock(rng)
            if rng.random() < 0.25:
                return replace(material, brightness=rng.uniform(0.05, 0.15))
            return material
        if self.base_material is not None:
            brightness = self.base_material.brightness * np.exp(rng.normal(0, 0.15))
            tint = self.base_material.tint * np.exp(rng.normal(0, 0.012, 3))
            return replace(self.base_material, brightness=brightness, tint=tint)
        if rng.random() < self.gangue_fraction:
            return sample_gangue(rng)
        return sample_coal(rng)

    def sample_sizes(self, rng: np.random.Generator, area: float) -> np.ndarray:
        """Return the sieve sizes of the lumps on `area` square pixels of belt, in descending order.

        The finest 2% of the mass is omitted.
        """
        passing_fractions = np.linspace(0.02, 0.995, 512)
        sizes = self.size * (-np.log1p(-passing_fractions)) ** (1 / self.uniformity)
        min_size = self.grain_size if self.is_graded else _MIN_LUMP_SIZE
        sizes = sizes[sizes >= min_size]
        if len(sizes) == 0:
            raise CoalError(f"all lumps would be under {min_size} pixels; raise --size-mm or lower --mm-per-pixel")
        # The sizes are at equal steps of mass, so the number of lumps in a step falls with their size.
        if self.is_graded:
            probabilities = sizes**-2.0
            coverage = self.coverage * (len(sizes) / len(passing_fractions))
        else:
            probabilities = sizes**-3.0
            coverage = self.coverage
        probabilities /= probabilities.sum()
        mean_lump_area = _AREA_PER_SQUARED_SIZE * sizes**2 @ probabilities
        lump_count = rng.poisson(coverage * area / mean_lump_area)
        return np.sort(rng.choice(sizes, lump_count, p=probabilities))[::-1]


_FIXED_LOADS = {
    "coal": Load(size=100, uniformity=5, coverage=0.12, gangue_fraction=0),
    "gangue": Load(size=100, uniformity=5, coverage=0.12, gangue_fraction=1),
    "mixed": Load(size=100, uniformity=5, coverage=0.16),
    "overlapping": Load(size=100, uniformity=5, coverage=0.3, max_overlap=0.35),
    "layer": Load(size=55, uniformity=3.5, coverage=0.25, gangue_fraction=0.3),
    "heap": Load(size=50, uniformity=2.5, coverage=1.3, max_overlap=1, gangue_fraction=0.2, bed_fraction=1),
    "empty": Load(size=100, uniformity=5, coverage=0),
}


def sample_preset_load(preset: str, rng: np.random.Generator) -> Load:
    """Return a load for `preset`, which is one of `PRESETS`."""
    if preset not in PRESETS:
        raise CoalError(f"--preset {preset}: choose one of {', '.join(PRESETS)}")
    if preset == "paper":
        return _FIXED_LOADS[_PAPER_PRESETS[rng.integers(len(_PAPER_PRESETS))]]
    if preset == "varied":
        return _sample_varied_load(rng)
    if preset == "run-of-mine":
        return Load(
            size=28,
            uniformity=0.8,
            coverage=1.15,
            max_overlap=0.15,
            base_material=sample_coal(rng),
            bed_fraction=1,
            grain_size=8,
            is_graded=True,
            slab_fraction=0.15,
            is_troughed=True,
            dust_strength=rng.uniform(0.1, 0.7),
            lane_width=rng.uniform(0.6, 0.8),
        )
    if preset == "fines":
        material = _sample_base_material(rng)
        return replace(_FIXED_LOADS["empty"], base_material=material, bed_fraction=1, grain_size=rng.uniform(3, 8))
    return _FIXED_LOADS[preset]


def _sample_varied_load(rng: np.random.Generator) -> Load:
    """Return a load with every parameter randomized, for pretraining."""
    sampler_probabilities = {
        _sample_sparse_load: 0.22,
        _sample_dusty_load: 0.2,
        _sample_run_of_mine_load: 0.22,
        _sample_muddy_load: 0.14,
        _sample_wet_load: 0.1,
        _sample_heaped_load: 0.02,
        _sample_empty_load: 0.1,
    }
    samplers = list(sampler_probabilities)
    load = samplers[rng.choice(len(samplers), p=list(sampler_probabilities.values()))](rng)
    if rng.random() < 0.12 and not load.is_graded:  # a downsampled frame, as in multiscale inference
        load = replace(
            load,
            size=max(load.size / 3, 16),
            grain_size=max(load.grain_size / 3, 2),
            lane_width=rng.uniform(0.15, 0.6),
        )
    return replace(
        load,
        roundness=rng.random() if rng.random() < 0.3 else rng.uniform(0, 0.3),
        is_troughed=load.lane_width < 1 or rng.random() < 0.35,
        mean_foreign_count=load.mean_foreign_count or _keep_with_probability(rng, 1.5, 0.25),
        tilt=_keep_with_probability(rng, rng.uniform(0.1, 0.45), 0.25),
        slab_fraction=load.slab_fraction or rng.uniform(0, 0.3),
        is_varied=True,
    )


def _keep_with_probability(rng: np.random.Generator, value: float, probability: float) -> float:
    """Return `value` with this probability, and otherwise 0."""
    return value if rng.random() < probability else 0.0


def _sample_base_material(rng: np.random.Generator) -> Material:
    samplers = (sample_coal, sample_gangue, sample_other_rock)
    material = samplers[rng.choice(len(samplers), p=(0.5, 0.2, 0.3))](rng)
    roughness = material.roughness * sample_log_uniform(rng, 0.7, 2)
    gloss = material.gloss * rng.uniform(0.5, 2)
    return replace(material, roughness=roughness, gloss=gloss)


def _sample_sparse_load(rng: np.random.Generator) -> Load:
    """Return the load of a sorting belt."""
    load = Load(
        size=sample_log_uniform(rng, 35, 140),
        uniformity=rng.uniform(3, 6),
        coverage=sample_log_uniform(rng, 0.15, 0.7),
        max_overlap=rng.uniform(0.05, 0.5),
    )
    if rng.random() < 0.3:
        load = replace(load, bed_fraction=sample_log_uniform(rng, 0.01, 0.3), grain_size=rng.uniform(2, 6))
    return replace(load, has_mixed_rock_types=rng.random() < 0.4, matches_belt_color=rng.random() < 0.35)


def _sample_dusty_load(rng: np.random.Generator) -> Load:
    """Return touching lumps on a belt of the same color, where the gaps between lumps resemble lumps."""
    return Load(
        size=sample_log_uniform(rng, 55, 120),
        uniformity=rng.uniform(4, 7),
        coverage=rng.uniform(0.35, 0.75),
        max_overlap=rng.uniform(0.03, 0.2),
        base_material=sample_gangue(rng) if rng.random() < 0.6 else _sample_base_material(rng),
        matches_belt_color=True,
        mean_foreign_count=rng.choice((0.01, 1.5)),
    )


def _sample_run_of_mine_load(rng: np.random.Generator) -> Load:
    """Return either a graded load of all sizes, or large lumps in a bed that may itself be coarse."""
    if rng.random() < 0.4:
        load = Load(
            size=sample_log_uniform(rng, 14, 60),
            uniformity=rng.uniform(0.7, 1.3),
            coverage=rng.uniform(0.5, 1),
            grain_size=8,
            is_graded=True,
        )
    else:
        load = Load(
            size=sample_log_uniform(rng, 60, 150),
            grain_size=sample_log_uniform(rng, 5, 24),
            uniformity=rng.uniform(2.5, 5),
            coverage=rng.uniform(0.25, 0.7),
        )
    return replace(
        load,
        max_overlap=0.25,
        base_material=_sample_base_material(rng),
        matches_belt_color=rng.random() < 0.25,
        bed_fraction=1 if rng.random() < 0.8 else rng.uniform(0.3, 0.9),
        dust_strength=_keep_with_probability(rng, rng.random(), 0.7),
        lane_width=rng.uniform(0.5, 0.9) if rng.random() < 0.45 else 1,
    )


def _sample_muddy_load(rng: np.random.Generator) -> Load:
    material = replace(sample_other_rock(rng), is_wet=rng.random() < 0.7)
    return Load(
        size=sample_log_uniform(rng, 50, 150),
        uniformity=rng.uniform(1.8, 4),
        coverage=rng.uniform(0.35, 0.9),
        max_overlap=0.35,
        base_material=material,
        bed_fraction=1,
        slab_fraction=rng.random(),
        grain_size=rng.uniform(1, 4),
        dust_strength=rng.uniform(0, 0.5),
        lane_width=rng.choice((0.8, 1, 1)),
    )


def _sample_wet_load(rng: np.random.Generator) -> Load:
    material = replace(sample_other_rock(rng), is_wet=rng.random() < 0.8)
    return Load(
        size=sample_log_uniform(rng, 26, 80),
        uniformity=rng.uniform(2, 4),
        coverage=rng.uniform(0.3, 0.8),
        max_overlap=0.25,
        base_material=material,
        is_wet=True,
        slab_fraction=rng.random(),
        lane_width=rng.choice((0.7, 1, 1)),
    )


def _sample_heaped_load(rng: np.random.Generator) -> Load:
    return Load(
        size=sample_log_uniform(rng, 45, 120),
        uniformity=rng.uniform(3, 4.5),
        coverage=1.2,
        max_overlap=0.8,
        base_material=_sample_base_material(rng),
        bed_fraction=1,
    )


def _sample_empty_load(rng: np.random.Generator) -> Load:
    return Load(
        size=50,
        uniformity=3,
        coverage=rng.choice((0, 0.02)),
        lane_width=rng.uniform(0.3, 1.2),
        mean_foreign_count=4,
    )
