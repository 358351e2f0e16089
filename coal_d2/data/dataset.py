"""The in-memory data set that every annotation format is read into."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from coal_d2.io.images import read_image
from coal_d2.structures import rle
from coal_d2.structures.lumps import Lumps
from coal_d2.structures.rle import Rle
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

UNSPLIT = "all"  # the split name of samples whose paths name no split
_MAX_LOGGED_WARNINGS = 10


@dataclass(frozen=True, slots=True)
class Annotation:
    """One instance, or one region to ignore.

    Attributes:
        class_id: an index into `Dataset.classes`.
        rle: the mask, as compressed COCO RLE.
        xywh: the mask's bounding box, in pixels.
        area: the number of pixels in the mask.
        crowd: COCO's `iscrowd`: the mask is a region to ignore, not an instance.
        polygons: the source polygons as flat (x, y, ...) arrays, so that conversion preserves their vertices.
        ignore: the crowd region has no class of its own. It is repeated for every class and counted for none.
        is_box: only a box is labeled, and the mask fills it. For an oriented box, `xywh` bounds the mask.
    """

    class_id: int
    rle: Rle
    xywh: list[float]
    area: int
    crowd: bool = False
    polygons: list[np.ndarray] | None = None
    ignore: bool = False
    is_box: bool = False

    @classmethod
    def from_rle(
        cls, class_id: int, mask: Rle, crowd: bool = False, polygons: list[np.ndarray] | None = None
    ) -> "Annotation":
        """Build an annotation whose box and area are computed from `mask`, or whose box bounds `polygons`."""
        if polygons:
            # As in COCO, the box of a polygon has subpixel precision.
            height, width = mask["size"]
            vertices = np.clip(np.concatenate(polygons).reshape(-1, 2), 0, (width, height))
            top_left = vertices.min(axis=0)
            box_size = vertices.max(axis=0) - top_left
            xywh = [*top_left.tolist(), *box_size.tolist()]
        else:
            xywh = rle.get_box(mask)
        return cls(class_id, mask, xywh, rle.get_area(mask), crowd, polygons)


@dataclass(frozen=True, slots=True)
class Sample:
    """An image and its annotations, both with the EXIF orientation applied.

    Attributes:
        image_id: the image's id in its COCO file, if it has one.
        content: the encoded image, if it is embedded in its label file and `path` does not exist.
        surface: masks by surface label (see `structures.surface`). If there is any, all other pixels are LOAD.
    """

    path: Path
    width: int
    height: int
    annotations: list[Annotation]
    image_id: int | str | None = None
    content: bytes | None = None
    surface: dict[int, Rle] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        """(height, width)."""
        return self.height, self.width

    @property
    def instances(self) -> list[Annotation]:
        """The annotations that are not crowd regions."""
        return [annotation for annotation in self.annotations if not annotation.crowd]

    @property
    def has_boxes(self) -> bool:
        """Whether any instance is labeled by a box only."""
        return any(annotation.is_box for annotation in self.annotations)

    def read_image(self) -> np.ndarray:
        """Return the (H, W, 3) BGR image."""
        return read_image(self.path, self.content)

    def to_lumps(self, class_names: tuple[str, ...] = ()) -> Lumps:
        """Return the instances as `Lumps`, without the crowd regions."""
        instances = self.instances
        crops = [rle.decode(annotation.rle) for annotation in instances]
        class_ids = [annotation.class_id for annotation in instances]
        return Lumps.from_crops(self.size, crops, class_ids, None, class_names)


@dataclass(frozen=True)
class Problem:
    """A defect in a data set.

    Attributes:
        severity: "error", which stops training, or "warning", which does not.
        location: the file, followed by the annotation if the problem concerns one.
        message: the cause and the fix.
    """

    severity: str
    location: str
    message: str

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"

    def to_dict(self) -> dict[str, str]:
        """Return the fields under the keys that `data check --json` prints."""
        return {"severity": self.severity, "where": self.location, "message": self.message}


class Problems(list[Problem]):
    """The problems of a data set, in the order of their detection."""

    def add_error(self, location: object, message: str) -> None:
        self.append(Problem("error", str(location), message))

    def add_warning(self, location: object, message: str) -> None:
        self.append(Problem("warning", str(location), message))

    def add_exception(self, error: CoalError) -> None:
        """Add an error from an exception whose text has the form "location: message"."""
        location, _, message = str(error).partition(": ")
        self.add_error(location, message)

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self if problem.severity == "error"]

    def raise_errors(self) -> None:
        """Raise CoalError with the first error, if there is one."""
        errors = self.errors
        if len(errors) > 1:
            raise CoalError(f"{errors[0]} (and {len(errors) - 1} more: `coal-d2 data check` lists them)")
        if errors:
            raise CoalError(str(errors[0]))

    def report(self) -> None:
        """Raise the first error, or log the warnings. Every command that reads labels calls this."""
        self.raise_errors()
        for problem in self[:_MAX_LOGGED_WARNINGS]:
            logger.warning("%s", problem)
        if len(self) > _MAX_LOGGED_WARNINGS:
            logger.warning("%d more warnings: `coal-d2 data check` lists them", len(self) - _MAX_LOGGED_WARNINGS)


@dataclass
class Dataset:
    """Class names and samples by split. Iteration yields the samples of all splits.

    Attributes:
        source: the path or name of the data set, for messages.
        classes: the names of the classes that have annotations.
        splits: the samples by split name: "train", "val", "test" or `UNSPLIT`.
        problems: what the reader detected. `validation.check_dataset` detects more.
        category_ids: for each split whose label files number their classes, the name of each id, used or not.
    """

    source: str
    classes: tuple[str, ...]
    splits: dict[str, list[Sample]]
    problems: Problems = field(default_factory=Problems)
    category_ids: dict[str, dict[str, str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Sample]:
        for samples in self.splits.values():
            yield from samples

    def count_instances(self, split: str | None = None) -> dict[str, int]:
        """Return the number of annotations by class name, in `split` or by default in all splits."""
        counts = dict.fromkeys(self.classes, 0)
        samples = self if split is None else self.splits[split]
        for sample in samples:
            for annotation in sample.annotations:
                if not annotation.ignore:
                    counts[self.classes[annotation.class_id]] += 1
        return counts


def compute_lump_sizes(samples: list[Sample]) -> np.ndarray:
    """Return the (N,) square roots of the box areas of all instances, in pixels."""
    return np.sqrt([annotation.xywh[2] * annotation.xywh[3] for sample in samples for annotation in sample.instances])


def merge_classes(samples: Sequence[Sample], class_id: int = 0) -> list[Sample]:
    """Return copies of `samples` in which every annotation has `class_id`."""
    merged_samples = []
    for sample in samples:
        annotations = [replace(annotation, class_id=class_id) for annotation in sample.annotations]
        merged_samples.append(replace(sample, annotations=annotations))
    return merged_samples


def has_one_class_per_image(samples: Sequence[Sample]) -> bool:
    """Return True if no image contains two classes, as when each class was recorded in a separate run."""
    return all(len({annotation.class_id for annotation in sample.instances}) <= 1 for sample in samples)
