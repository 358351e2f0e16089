"""The result type of every model and backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from PIL import Image

from coal_d2.io.images import ImageLike, convert_to_bgr, load_image
from coal_d2.structures.masks import CroppedMask, paint_masks
from coal_d2.structures.overlay import draw_lumps
from coal_d2.structures.surface import SurfaceMap
from coal_d2.utils.errors import CoalError


@dataclass(frozen=True, eq=False)
class Lumps:
    """The instances in one image, with each mask cropped to its box.

    >>> lumps = segmenter(image)
    >>> for crop, name in zip(lumps.crops, lumps.names):
    ...     print(name, image[crop.window][crop.mask].mean())
    >>> lumps[lumps.scores > 0.8].draw_overlay(image).save("overlay.jpg")

    Attributes:
        image_size: (height, width).
        boxes: (N, 4) integer XYXY boxes, tight around the masks.
        classes: (N,) indices into `class_names`.
        scores: (N,) confidences in [0, 1].
        masks: N boolean arrays, each the size of its box.
        class_names: the model's classes.
        class_map: (H, W) class indices from a semantic model, in which `len(class_names)` is the belt.
        ground: the probabilities of load and of fines, from a model with a surface head.
        foreign_names: the subset of `class_names` that are foreign objects, such as rods and planks.
    """

    image_size: tuple[int, int]
    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    masks: list[np.ndarray] = field(repr=False)
    class_names: tuple[str, ...] = ()
    class_map: np.ndarray | None = field(default=None, repr=False)
    ground: SurfaceMap | None = field(default=None, repr=False)
    foreign_names: tuple[str, ...] = ()

    @classmethod
    def from_crops(
        cls,
        image_size: tuple[int, int],
        crops: Sequence[CroppedMask],
        classes: Any,
        scores: Any = None,
        class_names: Sequence[str] = (),
    ) -> "Lumps":
        """Build from cropped masks, dropping the empty ones.

        Args:
            image_size: (height, width).
            crops: N masks.
            classes: (N,) indices into `class_names`.
            scores: (N,) confidences, all 1 by default.
            class_names: the names of the classes.
        """
        keep_indices = [index for index, crop in enumerate(crops) if crop.mask.size]
        if scores is None:
            scores = np.ones(len(crops), np.float32)
        return cls(
            image_size=image_size,
            boxes=np.array([crops[index].box for index in keep_indices], np.int32).reshape(-1, 4),
            classes=np.asarray(classes, np.int64)[keep_indices],
            scores=np.asarray(scores, np.float32)[keep_indices],
            masks=[crops[index].mask for index in keep_indices],
            class_names=tuple(class_names),
        )

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, selection: Any) -> "Lumps":
        """Select instances by an integer, a slice, an index array or a boolean array."""
        indices = np.atleast_1d(np.arange(len(self))[selection])
        return replace(
            self,
            boxes=self.boxes[indices],
            classes=self.classes[indices],
            scores=self.scores[indices],
            masks=[self.masks[index] for index in indices],
        )

    def concatenate(self, others: Sequence["Lumps"]) -> "Lumps":
        """Return these instances followed by those of `others`, which must be of the same image and classes."""
        parts = [self, *others]
        return replace(
            self,
            boxes=np.concatenate([part.boxes for part in parts]),
            classes=np.concatenate([part.classes for part in parts]),
            scores=np.concatenate([part.scores for part in parts]),
            masks=[mask for part in parts for mask in part.masks],
        )

    @property
    def crops(self) -> list[CroppedMask]:
        """The masks with their positions. The list is rebuilt on each access."""
        return [CroppedMask(x, y, mask) for (x, y), mask in zip(self.boxes[:, :2].tolist(), self.masks)]

    @property
    def names(self) -> list[str]:
        """The class name of each instance."""
        return [self.class_names[class_id] for class_id in self.classes]

    @property
    def is_foreign(self) -> np.ndarray:
        """(N,) booleans that are True for foreign objects."""
        foreign_class_ids = [self.class_names.index(name) for name in self.foreign_names]
        return np.isin(self.classes, foreign_class_ids)

    @property
    def areas(self) -> np.ndarray:
        """(N,) mask areas in pixels."""
        return np.array([np.count_nonzero(mask) for mask in self.masks], np.int64)

    def paint(self, canvas: np.ndarray, values: Any) -> np.ndarray:
        """Write one of N `values` under each mask of the (H, W, ...) `canvas`, and return the canvas.

        Where masks overlap, the instance with the higher score is on top.
        """
        crops = self.crops
        order = np.argsort(self.scores, kind="stable").tolist()
        return paint_masks(canvas, [crops[index] for index in order], [values[index] for index in order])

    def draw_overlay(self, image: ImageLike) -> Image.Image:
        """Draw the masks, captions and fines on a copy of the image, as `coal-d2 predict` does.

        Args:
            image: the image that was segmented, as a BGR or grayscale array, a path or a PIL image.

        Returns:
            An RGB PIL image, which has `save` and `show` methods and is displayed by a Jupyter notebook.
        """
        bgr_image = convert_to_bgr(load_image(image))
        if bgr_image.shape[:2] != tuple(self.image_size):
            raise CoalError(
                f"image size mismatch: image={bgr_image.shape[:2]}, lumps={self.image_size}; "
                "pass the image that was segmented"
            )
        return Image.fromarray(draw_lumps(bgr_image, self)[..., ::-1])

    def to_instances(self, masks: bool = True) -> Any:
        """Convert to Detectron2's `Instances`.

        Args:
            masks: whether to include `pred_masks`, which takes N x H x W bytes.
        """
        import torch
        from detectron2.structures import Boxes, Instances

        instances = Instances(
            self.image_size,
            pred_boxes=Boxes(torch.tensor(self.boxes, dtype=torch.float32)),
            pred_classes=torch.tensor(self.classes),
            scores=torch.tensor(self.scores),
        )
        if masks:
            full_masks = np.zeros((len(self), *self.image_size), bool)
            for full_mask, crop in zip(full_masks, self.crops):
                full_mask[crop.window] = crop.mask
            instances.pred_masks = torch.from_numpy(full_masks)
        return instances


class LumpPredictor(Protocol):
    """Any callable that maps a BGR image to `Lumps`, such as a `Segmenter` or a plain function."""

    def __call__(self, image: np.ndarray, /) -> Lumps: ...
