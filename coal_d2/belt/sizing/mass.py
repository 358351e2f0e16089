"""Estimation of a lump's volume and mass from one top view, and the densities that it uses."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from coal_d2.belt.sizing.shape import Shape
from coal_d2.structures.classes import (
    COAL,
    DEFAULT_CLASS_NAME,
    GANGUE,
    get_material,
    is_class_selected,
    normalize_class_name,
)
from coal_d2.utils.errors import CoalError

DEFAULT_THICKNESS = 0.7
DEFAULT_DENSITIES = {COAL: 1.4, GANGUE: 2.3}
MAX_DENSITY = 23  # t/m3; no material is denser, so a larger value is in another unit
MM3_PER_CM3 = 1000


@dataclass(frozen=True)
class MassModel:
    """Models a lump as an ellipsoid with the projected area of its mask.

    Attributes:
        thickness: the ratio of the ellipsoid's height to the minimum Feret diameter.
        densities: t/m3 (equal to g/cm3), by normalized class name. COAL and GANGUE apply in every language.
        default_density: the density of every other class.
        tonnes_factor: multiplies the estimated throughput, to match a belt scale.
    """

    thickness: float = DEFAULT_THICKNESS
    densities: Mapping[str, float] = field(default_factory=DEFAULT_DENSITIES.copy)
    default_density: float = 2.3
    tonnes_factor: float = 1.0

    @property
    def fines_density(self) -> float:
        """The density of the fines when there is no lump to derive it from."""
        # A user's name for coal follows the default entry.
        coal_densities = [density for name, density in self.densities.items() if get_material(name) == COAL]
        coal_density = coal_densities[-1] if coal_densities else self.default_density
        return self.densities.get(DEFAULT_CLASS_NAME, coal_density)

    def has_density(self, class_name: str) -> bool:
        """Return whether the class or its material is in `densities`."""
        return any(is_class_selected(class_name, name) for name in self.densities)

    def get_density(self, class_name: str) -> float:
        """Return the density of a class or, if it has none, of its material, in t/m3."""
        for key in (normalize_class_name(class_name), get_material(class_name)):
            if key is not None and key in self.densities:
                return self.densities[key]
        return self.default_density

    def compute_mean_height(self, feret_min: float) -> float:
        """Return the ellipsoid's volume divided by its projected area, in the unit of `feret_min`."""
        return 2 / 3 * self.thickness * feret_min

    def compute_volume(self, shape: Shape) -> float:
        """Return the volume in cubic belt units."""
        return shape.area * self.compute_mean_height(shape.feret_min)

    def compute_grams(self, shape: Shape, class_name: str) -> float:
        """Return the mass in grams of a shape that is measured in millimeters."""
        return self.compute_volume(shape) / MM3_PER_CM3 * self.get_density(class_name)


def parse_densities(entries: Iterable[str] | None) -> dict[str, float]:
    """Parse `--density` values of the form CLASS=T_PER_M3, with a decimal point or a decimal comma."""
    densities = {}
    for entry in entries or ():
        class_name, _, value = entry.rpartition("=")
        syntax_error = CoalError(f"--density {entry}: expected CLASS=T_PER_M3, such as coal=1.35")
        if not class_name:
            raise syntax_error
        try:
            densities[class_name] = float(value.replace(",", "."))
        except ValueError:
            raise syntax_error from None
    return densities


def validate_class_name(requested_name: str, class_names: Sequence[str], location: str) -> None:
    """Raise CoalError, with the prefix `location`, unless `requested_name` selects one of `class_names`."""
    if not any(is_class_selected(name, requested_name) for name in class_names):
        raise CoalError(f"{location}: there is no class '{requested_name}'; the classes are {', '.join(class_names)}")


def build_mass_model(
    densities: Mapping[str, float] | None,
    class_names: Sequence[str] | None,
    *,
    thickness: float = DEFAULT_THICKNESS,
    tonnes_factor: float = 1.0,
    option_name: str = "--density",
) -> MassModel:
    """Validate a user's densities, and return a model in which they override the default ones.

    Args:
        densities: t/m3 by class name, in any letter case.
        class_names: the classes that can occur, or None if they are unknown and any name is accepted.
        thickness, tonnes_factor: see `MassModel`.
        option_name: the flag or config key that supplied `densities`, for error messages.
    """
    merged_densities = DEFAULT_DENSITIES.copy()
    for class_name, density in (densities or {}).items():
        location = f"{option_name} {class_name}={density:g}"
        if class_names is not None:
            validate_class_name(class_name, class_names, location)
        if not 0 < density <= MAX_DENSITY:
            raise CoalError(f"{location}: a density must be in (0, {MAX_DENSITY}] t/m3, such as coal=1.35")
        merged_densities[normalize_class_name(class_name)] = density
    if not 0 < thickness < math.inf:
        raise CoalError(f"--thickness must be a finite number above 0, got {thickness}")
    return MassModel(thickness, merged_densities, tonnes_factor=tonnes_factor)
