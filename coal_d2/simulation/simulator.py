"""The simulator's entry point, which renders images from a preset and a seed."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from coal_d2.data.reader import read_dataset
from coal_d2.simulation.loads import Load, sample_preset_load
from coal_d2.simulation.optics import Camera, Lamp
from coal_d2.simulation.scene import BeltScene, render_scene
from coal_d2.simulation.textures import TextureLibrary
from coal_d2.utils.errors import CoalError
from coal_d2.utils.limits import check_pixels

_MIN_FRAME_SIDE = 32  # pixels


@dataclass(frozen=True)
class Simulation:
    """The parameters of a simulation.

    Attributes:
        preset: one of `loads.PRESETS`.
        width, height: the frame size, in pixels.
        mm_per_pixel: the size of a pixel on the belt.
        size_mm, uniformity: the Rosin-Rammler parameters xc and n. None selects the preset's value.
        seed: determines all output.
        texture_directory: a labeled dataset of real rock to take lumps and textures from.
    """

    preset: str = "paper"
    width: int = 640
    height: int = 480
    mm_per_pixel: float = 1.0
    size_mm: float | None = None
    uniformity: float | None = None
    seed: int = 0
    texture_directory: Path | None = None

    def __post_init__(self) -> None:
        if min(self.width, self.height) < _MIN_FRAME_SIDE:
            raise CoalError(f"--size must be at least {_MIN_FRAME_SIDE} pixels a side, got {self.width}x{self.height}")
        options = {"--mm-per-pixel": self.mm_per_pixel, "--size-mm": self.size_mm, "--uniformity": self.uniformity}
        for option_name, value in options.items():
            if value is not None and not 0 < value < math.inf:
                raise CoalError(f"{option_name} must be a finite number above 0, got {value}")
        if self.seed < 0:
            raise CoalError(f"--seed must be at least 0, got {self.seed}")
        check_pixels("simulate", self.width, self.height)
        if self.size_mm is not None and self.size_mm / self.mm_per_pixel > max(self.width, self.height):
            raise CoalError(f"--size-mm {self.size_mm}: the lumps would be larger than the frame; raise --mm-per-pixel")

    def sample_load(self, rng: np.random.Generator) -> Load:
        """Return a load of the preset, with `size_mm` and `uniformity` applied."""
        load = sample_preset_load(self.preset, rng)
        if self.size_mm is not None:
            load = replace(load, size=self.size_mm / self.mm_per_pixel)
        if self.uniformity is not None:
            load = replace(load, uniformity=self.uniformity)
        return load

    def sample_camera(self, rng: np.random.Generator, load: Load) -> Camera:
        """Return a random camera that is exposed for `load`."""
        has_processing = rng.random() < 0.2 if load.is_varied else load.is_graded
        camera = Camera.sample(rng, load.is_varied, has_processing)
        if load.base_material is None or not load.bed_fraction or load.matches_belt_color:
            return camera
        # Automatic exposure adapts to a full belt, so coal appears as bright as limestone.
        gain = np.float32(rng.uniform(0.3, 0.55) / load.base_material.brightness)
        return replace(camera, exposure=camera.exposure * gain)

    def render_section(
        self, rng: np.random.Generator, load: Load, lamp: Lamp, belt_seed: int, length: int
    ) -> BeltScene:
        """Render `length` rows of belt with no truncated lump, so that sections can be joined. See `render_scene`."""
        shape = (length, self.width)
        return render_scene(rng, load, shape, lamp, belt_seed, keep_inside=True, textures=self._get_textures())

    def render_image(self, index: int, series: int = 0) -> tuple[np.ndarray, BeltScene]:
        """Render one image, which does not depend on which other images are rendered.

        Args:
            index: the image's index within its series.
            series: selects an independent sequence of images, such as that of a split.

        Returns:
            The (H, W, 3) uint8 BGR image and its ground truth.
        """
        rng = np.random.default_rng([self.seed, series, index])
        load = self.sample_load(rng)
        lamp = Lamp.sample(rng)
        belt_seed = int(rng.integers(2**31))
        scene = render_scene(rng, load, (self.height, self.width), lamp, belt_seed, textures=self._get_textures())
        image = self.sample_camera(rng, load).capture(rng, scene.radiance)
        return image, scene

    def build_truth_fields(self, size: float, volume: float) -> dict[str, float]:
        """Convert a lump's true size and volume from pixels to the fields of the output files."""
        return {"size_mm": round(size * self.mm_per_pixel, 2), "volume_mm3": round(volume * self.mm_per_pixel**3, 1)}

    def _get_textures(self) -> TextureLibrary | None:
        if self.texture_directory is None:
            return None
        return _load_texture_library(self.texture_directory)


@cache
def _load_texture_library(directory: Path) -> TextureLibrary:
    dataset = read_dataset(directory)
    dataset.problems.raise_errors()
    return TextureLibrary(directory, ((sample.read_image(), sample.to_lumps()) for sample in dataset))
